#!/bin/bash
# Installs the last commit with `go install` from a local git URL, and runs the README's loop with the result.
set -euo pipefail

module=$(go list -m)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
git init -q --bare -b main "$folder/repository"
git -C "$folder/repository" fetch -q --update-shallow "$PWD" HEAD:main
commit=$(git rev-parse HEAD)
(
	cd "$folder"
	export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$folder/repository.insteadOf GIT_CONFIG_VALUE_0=https://$module
	GIT_ALLOW_PROTOCOL=file GOPRIVATE=$module GONOPROXY=$module CGO_ENABLED=0 GOBIN=$folder go install "$module@$commit"
)
E2E_PROGRAM=$folder/openshell E2E_DAEMON='' go test -race -count=1 -exec "${AS_ROOT:-env}" -run TestTheReadmesLoop ./e2e
