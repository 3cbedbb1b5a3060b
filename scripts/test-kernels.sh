#!/bin/bash
# Boots Debian's kernels in QEMU, with no network, and runs the kernel and containment tests on each:
#   test-kernels.sh 6.1 6.12
# The guest sees this machine's files, read-only. RUN picks other end-to-end tests.
set -euo pipefail

build=$PWD/.build/kernels
mkdir -p "$build"
CGO_ENABLED=0 go test -c -o "$build/" ./bpf ./e2e
containment=$(grep -hoP '^func \KTest\w+' e2e/{attach,direct,escape,files,grants}_test.go | paste -sd'|')
RUN=${RUN:-"^($containment|TestDenyProposeApproveConnect|TestANewAgentTakesOver)\$"}

fetch_kernel() { # series, folder
	local package
	package=$(apt-cache search --names-only "^linux-image-${1//./\\.}\.[0-9]+(-[0-9]+|\+deb[0-9]+)-amd64\$" | cut -d' ' -f1 | sort -V | tail -1)
	[[ $package ]] || { echo "apt has no kernel $1; Debian 12 has both 6.1 and 6.12" >&2 && return 1; }
	rm -rf "$2.new" && mkdir "$2.new"
	(cd "$2.new" && apt-get download -qq "$package" && dpkg-deb -x ./*.deb . && rm ./*.deb)
	[[ -e $2.new/lib ]] || ln -s usr/lib "$2.new/lib"
	/sbin/depmod -b "$2.new" "$(basename "$2.new"/lib/modules/*)"
	mv "$2.new" "$2"
}

make_initrd() { # kernel folder
	local root=$1/initrd number=100 module
	rm -rf "$root" && mkdir -p "$root"/{bin,modules,host}
	cp /bin/busybox "$root/bin/"
	for module in $(/sbin/modprobe -d "$1" -S "$(basename "$1"/lib/modules/*)" --show-depends -a virtio_pci 9pnet_virtio 9p veth overlay tcp_diag |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
		number=$((number + 1))
		xz -dcf "$module" >"$root/modules/$number.ko"
	done
	cat >"$root/init" <<-INIT
		#!/bin/busybox sh
		/bin/busybox --install /bin
		for module in /modules/*; do insmod \$module; done
		mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
		mount -t proc proc /host/proc
		mount -t sysfs sysfs /host/sys
		mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
		mount -t devtmpfs dev /host/dev
		mkdir /host/dev/pts && mount -t devpts devpts /host/dev/pts
		ln -s /proc/self/fd /host/dev/fd
		mkdir /tests && cp '/host$build'/*.test '/host$PWD/openshell' /tests
		mount -t tmpfs tmp /host/tmp && mv /tests/* /host/tmp
		exec switch_root /host /bin/sh -c '
			export PATH=/usr/sbin:/usr/bin:/sbin:/bin CI=true E2E_PROGRAM=/tmp/openshell
			cd /tmp && uname -r && ./openshell doctor && ./bpf.test -test.v && ./e2e.test -test.v -test.run "\$0" && echo KERNEL TESTS PASSED
			/bin/busybox poweroff -f' '$RUN'
	INIT
	chmod +x "$root/init"
	(cd "$root" && find . | cpio --quiet -o -H newc) >"$1/initrd.img"
}

failed=()
for series; do
	kernel=$build/$series
	[[ -d $kernel ]] || fetch_kernel "$series" "$kernel"
	make_initrd "$kernel"
	timeout 3600 qemu-system-x86_64 -accel tcg -cpu qemu64 -smp 2 -m 3G -nographic -no-reboot -nic none \
		-kernel "$kernel"/boot/vmlinuz-* -initrd "$kernel/initrd.img" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
		-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
		sed -u 's/[\r\x1b]//g' | tee "$kernel/log" | grep --line-buffered -v '^=== ' || true
	grep -q '^KERNEL TESTS PASSED' "$kernel/log" || failed+=("$series")
done
((${#failed[@]} == 0)) || { echo "The tests failed on: ${failed[*]}" >&2 && exit 1; }
echo "The tests passed on: $*"
