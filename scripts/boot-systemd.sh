#!/bin/bash
# Boots systemd in QEMU once for each stage, and runs a script there with the stage as its argument:
#   boot-systemd.sh scripts/test-units.sh first second
# A stage has the files that the earlier ones have written. Each ends as at a loss of power.
set -euo pipefail

script=$1
mkdir -p .build
DISK=$(mktemp .build/disk.XXXXXX)
export DISK
trap 'rm "$DISK"' EXIT
truncate --size 4G "$DISK"
/sbin/mkfs.ext4 -q "$DISK"

# AppArmor is off, because Docker would want its tools.
for stage in "${@:2}"; do
	scripts/boot.sh 6.12 "
		if [ ! -e /etc/systemd/system/test.service ]; then
			rm -rf /.dockerenv /var/lib/man-db/auto-update /usr/lib/tmpfiles.d/tmp.conf /etc/systemd/system/* && : >/etc/fstab
			ln -s /dev/null /etc/systemd/system/getty.target
		fi
		printf '%s\n' [Unit] Wants=multi-user.target After=multi-user.target OnSuccess=off.service OnFailure=off.service \
			[Service] StandardOutput=tty 'WorkingDirectory=$PWD' 'ExecStart=$PWD/$script $stage' >/etc/systemd/system/test.service
		printf '%s\n' [Service] 'ExecStart=/bin/busybox poweroff -f -n' >/etc/systemd/system/off.service
		sync
		exec /lib/systemd/systemd --unit=test.service --show-status=no" apparmor=0 | sed -u "s/^/$stage: /"
done
