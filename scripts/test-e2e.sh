#!/bin/bash
# Runs the end-to-end tests in some labs side by side, since most of their time is spent waiting: test-e2e.sh 3
# Each lab has its own namespaces. Needs root, and .build/e2e.test.
set -euo pipefail

labs=$1
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT
cd e2e

# All labs would share the cgroup of the default instance, so the files that use it go to the first.
declare -a tests
next=0
for file in *_test.go; do
	while read -r name; do
		lab=$((next++ % labs))
		! grep -q '"OPENSHELL_HOME=")' "$file" || lab=0
		tests[lab]+="|$name"
	done < <(grep -oP '^func \KTest\w+(?=\(t )' "$file")
done

declare -a pids
for lab in "${!tests[@]}"; do
	../.build/e2e.test -test.timeout 20m -test.run "^(${tests[lab]#|})\$" >"$logs/$lab" 2>&1 &
	pids[lab]=$!
done
status=0
for lab in "${!pids[@]}"; do
	wait "${pids[lab]}" || status=1
	sed "s/^/e2e, lab $lab: /" "$logs/$lab"
done
exit $status
