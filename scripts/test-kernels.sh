#!/bin/bash
# Runs the kernel and containment tests on some of Debian's kernels: test-kernels.sh 6.1 6.12
# Each kernel boots twice, and BOOTS picks among these:
#   debian  as Debian ships it, for all of those tests
#   ubuntu  with no BPF security module and no scopes in Landlock, as Ubuntu's 6.8, for the tests of files and sockets
# RUN picks other end-to-end tests.
set -euo pipefail

tests_in() { grep -hoP '^func \KTest\w+' "$@" | paste -sd'|'; }

boot() { # series, kind
	local parameters='' wrapper='' kernel_tests=. tests
	tests=$(tests_in e2e/{files,mounts,nested}*_test.go)
	case $2 in
	debian)
		tests+="|$(tests_in e2e/{allowed,attach,caller,containers,differential,direct,escape,grants,services,spare,terminal,upgrade,wrapper}_test.go)"
		tests+='|TestDenyProposeApproveConnect|TestANewAgentTakesOver|TestASandboxPastItsShareOfRoutesStillConnectsAndRevokes'
		;;
	ubuntu)
		parameters=lsm=landlock,lockdown,yama,integrity,apparmor
		wrapper=./without-landlock-scopes.py
		kernel_tests=Abstract
		;;
	*) echo "BOOTS has $2, which is neither debian nor ubuntu" >&2 && return 1 ;;
	esac
	scripts/boot.sh "$1" "
		export CI=true E2E_KERNEL=$1 E2E_PROGRAM=/tmp/openshell
		mount -t tmpfs tmp /mnt && cp openshell scripts/without-landlock-scopes.py .build/kernels/*.test /mnt &&
			mount --bind /mnt /tmp && mount -t tmpfs data /var/lib && cd /tmp && uname -r && $wrapper ./openshell doctor &&
			./bpf.test -test.v -test.run '$kernel_tests' && $wrapper ./e2e.test -test.v -test.run '${RUN:-^($tests)\$}' && echo PASSED" \
		"$parameters" | sed -u "s/^/$1 $2: /"
}

boot_each_way() { # series
	local kind status=0
	for kind in ${BOOTS:-debian ubuntu}; do
		boot "$1" "$kind" || { echo "The tests failed on $1, booted as $kind" >&2 && status=1; }
	done
	return $status
}

mkdir -p .build/kernels
CGO_ENABLED=0 go test -c -o .build/kernels/ ./bpf ./e2e

declare -A guests
for series; do
	boot_each_way "$series" &
	guests[$series]=$!
done
failed=()
for series; do
	wait "${guests[$series]}" || failed+=("$series")
done
((${#failed[@]} == 0)) || { echo "The tests failed on: ${failed[*]}" >&2 && exit 1; }
echo "The tests passed on: $*"
