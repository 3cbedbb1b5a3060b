#!/bin/bash
# Installs openshell on a runner of GitHub Actions, starts its daemon, and sets the variables by which `run` confines later steps.
# Later steps find the program only if all of this has worked, so after a failure none of them runs unconfined.
set -euo pipefail

fail() {
	echo "::error::openshell: $1"
	exit 1
}

[[ $INPUT_MODE == enforce || $INPUT_MODE == learn ]] || fail "mode must be enforce or learn"
[[ $INPUT_FAIL_ON_DENIAL == true || $INPUT_FAIL_ON_DENIAL == false ]] || fail "fail-on-denial must be true or false"
[[ -f $INPUT_POLICY || $INPUT_MODE == learn ]] || fail "the policy file is missing; check the repository out first, or start with mode: learn"
[[ $(uname) == Linux ]] || fail "it needs a Linux runner"

folder=$RUNNER_TEMP/openshell
openshell=$folder/bin/openshell
mkdir -p "$folder/bin" "$folder/learnt"
if [[ -n $INPUT_BINARY ]]; then
	install "$INPUT_BINARY" "$openshell"
else
	CGO_ENABLED=0 GOTOOLCHAIN=auto go -C "$GITHUB_ACTION_PATH" build -buildvcs=false -o "$openshell" .
fi

# sudo would drop the daemon's settings.
settings_here=$(IFS=,; echo "${!OPENSHELL_*}")
as_root=(sudo --non-interactive ${settings_here:+"--preserve-env=$settings_here"})
((EUID != 0)) || as_root=()
"${as_root[@]}" "$openshell" up --detach --metrics "${OPENSHELL_METRICS:-off}" || fail "the daemon did not start, so nothing can be confined"
"$openshell" doctor || fail "this runner cannot confine a step"

# Each job has a sandbox of its own, so that on a lasting runner it finds nothing of an earlier job.
name=job-$GITHUB_RUN_ID-$SRANDOM
settings=("OPENSHELL_NAME=$name" OPENSHELL_STEP_SUMMARY=true)
if [[ -f $INPUT_POLICY ]]; then
	"$openshell" policy lint "$INPUT_POLICY" || fail "the policy has errors"
	# All steps get the policy as it is now, whatever one of them checks out or writes later.
	cp "$INPUT_POLICY" "$folder/policy.yaml"
	(cd "$(dirname "$INPUT_POLICY")" && "$openshell" policy trust --yes "$folder/policy.yaml")
	settings+=("OPENSHELL_SANDBOX_POLICY=$folder/policy.yaml")
fi
if [[ $INPUT_MODE == learn ]]; then
	echo "::warning::openshell: this job is learning, and is not confined"
	settings+=(OPENSHELL_LEARN=true)
else
	settings+=(OPENSHELL_LOCKED=true "OPENSHELL_FAIL_ON_DENIAL=$INPUT_FAIL_ON_DENIAL")
fi
"$openshell" run --name "$name" --quiet -- true || fail "a trial run has failed"

printf '%s\n' "${settings[@]}" >>"$GITHUB_ENV"
echo "$folder/bin" >>"$GITHUB_PATH"
