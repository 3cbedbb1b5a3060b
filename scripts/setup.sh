#!/bin/bash
# Installs what some tasks need and the machine lacks: setup.sh build|demo|test|agents|bench|packages|lint|generate|kernels|docker...
set -euo pipefail

has_go() { [[ $(cd / && go env GOVERSION 2>/dev/null) =~ ^go1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 21)); }

# Each need is PACKAGE:FILE, where the file may be a pattern or a command.
needs_of() {
	case $1 in
	build) has_go || echo golang-go:go ca-certificates:/etc/ssl/certs/ca-certificates.crt git:git ;;
	demo) echo curl:/usr/bin/curl python3:/usr/bin/python3 ;;
	test)
		needs_of demo
		echo gcc:gcc libc6-dev:/usr/include/stdlib.h git:/usr/bin/git sudo:/usr/bin/sudo tmux:/usr/bin/tmux iproute2:/usr/bin/ss \
			bind9-dnsutils:/usr/bin/dig nscd:/usr/sbin/nscd openssh-client:/usr/bin/ssh openssh-server:/usr/sbin/sshd \
			nftables:/usr/sbin/nft bubblewrap:bwrap sqlite3:sqlite3 python3-pip:/usr/bin/pip3 prometheus:/usr/bin/prometheus nodejs:node npm:npm e2fsprogs:/usr/sbin/mkfs.ext4 default-jdk-headless:javac openssl:openssl gh:/usr/bin/gh python3-botocore:/usr/lib/python3/dist-packages/botocore wget:/usr/bin/wget 'postgresql:/usr/lib/postgresql/*/bin/initdb' \
			podman:podman runc:/usr/sbin/runc netavark:/usr/lib/podman/netavark aardvark-dns:/usr/lib/podman/aardvark-dns \
			iptables:/usr/sbin/iptables busybox-static:/bin/busybox
		;;
	agents) echo bubblewrap:bwrap socat:socat ;;
	bench) echo squid:/usr/sbin/squid tinyproxy-bin:/usr/bin/tinyproxy bubblewrap:bwrap npm:npm ;;
	packages) echo systemd:/usr/bin/systemd-analyze man-db:/usr/bin/man rpm:/usr/bin/rpm ;;
	docker) echo docker-compose:/usr/bin/docker-compose ;;
	lint) echo ruby:ruby shellcheck:shellcheck ;;
	generate) echo clang-19:clang-19 llvm-19:llvm-strip-19 libbpf-dev:/usr/include/bpf/bpf_helpers.h ;;
	kernels) echo qemu-system-x86:qemu-system-x86_64 busybox-static:/bin/busybox cpio:cpio kmod:/bin/kmod xz-utils:xz ;;
	*) echo "setup.sh: unknown task $1" >&2 && return 1 ;;
	esac
}

set -f
missing=()
for task; do
	needs=$(needs_of "$task")
	for need in $needs; do
		command -v "${need#*:}" >/dev/null || compgen -G "${need#*:}" >/dev/null || missing+=("${need%%:*}")
	done
done

if ((${#missing[@]})); then
	command -v apt-get >/dev/null || { echo "Install what Debian calls: ${missing[*]}" >&2 && exit 1; }
	echo "Installing ${missing[*]}" >&2
	as_root=(env DEBIAN_FRONTEND=noninteractive)
	((EUID == 0)) || as_root=(sudo "${as_root[@]}")
	# The tests start servers of their own, so the packages' services are left stopped.
	policy=/usr/sbin/policy-rc.d
	if [[ ! -e $policy ]]; then
		printf '#!/bin/sh\nexit 101\n' | "${as_root[@]}" install /dev/stdin $policy
		trap '"${as_root[@]}" rm $policy' EXIT
	fi
	"${as_root[@]}" apt-get update -qq
	"${as_root[@]}" apt-get install -qq --no-install-recommends "${missing[@]}" >&2
	declare -A units=([openssh-server]=ssh [nscd]=nscd [postgresql]=postgresql [squid]=squid [prometheus]=prometheus)
	for package in "${missing[@]}"; do
		if [[ -v units[$package] && -d /run/systemd/system ]]; then
			"${as_root[@]}" systemctl disable --quiet "${units[$package]}"
		fi
	done
fi

# From 1.21 on, Go fetches the version that go.mod names.
has_go || { echo "Go 1.21 or later is needed, and this system's packages have none." >&2 && exit 1; }
