#!/bin/bash
# Boots a kernel of Debian's in QEMU, with no network, and runs a script there as its first process:
#   boot.sh 6.12 SCRIPT [KERNEL PARAMETERS]
# The guest has a throwaway copy of this machine's files. The script passes if it prints the line PASSED.
# If DISK names an ext4 image, the guest's changes go there, and the next boot with that image has them.
set -euo pipefail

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

make_initrd() { # kernel folder, script
	local root=$1/initrd number=100 module
	rm -rf "$root" && mkdir -p "$root"/{bin,dev,modules,host,layer,root}
	cp /bin/busybox "$root/bin/"
	printf '%s\n' "cd '$PWD'" "mkdir -p /lib/modules && mount --bind '$1/lib/modules' /lib/modules" "$2" '/bin/busybox poweroff -f' >"$root/script"
	for module in $(/sbin/modprobe -d "$1" -S "$(basename "$1"/lib/modules/*)" --show-depends -a virtio_pci virtio_blk ext4 9pnet_virtio 9p veth overlay tcp_diag \
		nf_tables nft_chain_nat nft_nat nft_redir crc32c_generic xfrm_user |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
		number=$((number + 1))
		xz -dcf "$module" >"$root/modules/$number.ko"
	done
	cat >"$root/init" <<-'INIT'
		#!/bin/busybox sh
		/bin/busybox --install /bin
		for module in /modules/*; do insmod $module 2>/dev/null; done # one for another processor fails
		mount -t devtmpfs dev /dev
		mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
		if [ -b /dev/vda ]; then mount -t ext4 /dev/vda /layer; else mount -t tmpfs layer /layer; fi
		mkdir -p /layer/upper /layer/work
		mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /root
		mount -t proc proc /root/proc
		mount -t sysfs sysfs /root/sys
		mount -t cgroup2 cgroup2 /root/sys/fs/cgroup
		mount -t devtmpfs dev /root/dev
		mkdir /root/dev/pts /root/dev/shm && mount -t devpts devpts /root/dev/pts
		ln -s /proc/self/fd /root/dev/fd
		cp /script /root/script
		export PATH=/usr/sbin:/usr/bin:/sbin:/bin
		exec switch_root /root /bin/sh /script
	INIT
	chmod +x "$root/init"
	(cd "$root" && find . | cpio --quiet -o -H newc) >"$1/initrd.img"
}

kernel=$PWD/.build/kernels/$1
mkdir -p .build/kernels
[[ -d $kernel ]] || fetch_kernel "$1" "$kernel"
make_initrd "$kernel" "$2"
disk=()
[[ -z ${DISK-} ]] || disk=(-drive "file=$DISK,format=raw,if=virtio")
# With a thread for each processor, the kernel sometimes panics as it patches its own code.
timeout 3600 qemu-system-x86_64 -accel tcg,thread=single -cpu qemu64 -smp 2 -m 3G -nographic -no-reboot -nic none "${disk[@]}" \
	-kernel "$kernel"/boot/vmlinuz-* -initrd "$kernel/initrd.img" -append "console=ttyS0 quiet panic=-1 mitigations=off ${3-}" \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
	sed -u 's/[\r\x1b]//g' | tee "$kernel/log" | grep --line-buffered -v '^=== ' || true
grep -qx PASSED "$kernel/log"
