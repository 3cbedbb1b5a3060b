#!/bin/bash
# Runs the kernel and containment tests on some of Debian's kernels: test-kernels.sh 6.1 6.12
# RUN picks other end-to-end tests.
set -euo pipefail

mkdir -p .build/kernels
CGO_ENABLED=0 go test -c -o .build/kernels/ ./bpf ./e2e
containment=$(grep -hoP '^func \KTest\w+' e2e/{allowed,attach,caller,differential,direct,escape,files,grants,mounts,terminal,upgrade,wrapper}_test.go | paste -sd'|')
RUN=${RUN:-"^($containment|TestDenyProposeApproveConnect|TestANewAgentTakesOver|TestASandboxPastItsShareOfRoutesStillConnectsAndRevokes)\$"}

declare -A guests
for series; do
	scripts/boot.sh "$series" "
		export CI=true E2E_PROGRAM=/tmp/openshell
		mount -t tmpfs tmp /mnt && cp openshell .build/kernels/*.test /mnt && mount --bind /mnt /tmp && cd /tmp &&
			uname -r && ./openshell doctor && ./bpf.test -test.v && ./e2e.test -test.v -test.run '$RUN' && echo PASSED" \
		> >(sed -u "s/^/$series: /") &
	guests[$series]=$!
done
failed=()
for series; do
	wait "${guests[$series]}" || failed+=("$series")
done
((${#failed[@]} == 0)) || { echo "The tests failed on: ${failed[*]}" >&2 && exit 1; }
echo "The tests passed on: $*"
