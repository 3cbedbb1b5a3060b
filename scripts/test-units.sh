#!/bin/bash
# Boots systemd in QEMU, installs the deb of dist/, and uses each unit as docs/guide/operations.md says.
set -Eeuo pipefail

if [[ ${1-} != inside ]]; then
	exec scripts/boot.sh 6.12 "
		rm -rf /.dockerenv /var/lib/man-db/auto-update /usr/lib/tmpfiles.d/tmp.conf /etc/systemd/system/* && : >/etc/fstab
		printf '%s\n' [Unit] SuccessAction=poweroff-immediate FailureAction=poweroff-immediate [Service] StandardOutput=tty \
			'WorkingDirectory=$PWD' 'ExecStart=$PWD/scripts/test-units.sh inside' >/etc/systemd/system/test.service
		exec /lib/systemd/systemd --unit=test.service --show-status=no"
fi

trap 'journalctl --no-pager --lines 40 --unit "openshell*" --unit caller' ERR
eventually() { for _ in {1..120}; do "$@" && return; sleep 1; done; false; }
fetch=(curl -sSfo /dev/null http://localhost:8000/)
refused() { ! "$@"; }
set -x

dpkg --install dist/*_amd64.deb
mkdir /srv/test && cd /srv/test
systemd-run --unit web --property WorkingDirectory=/srv/test python3 -m http.server --bind 127.0.0.1 8000
eventually "${fetch[@]}"

: Both in one. A command outlives a restart.
systemctl enable --now openshell
refused openshell run -- "${fetch[@]}"
openshell rule approve-all
openshell run -- bash -c "touch started; until [ -e restarted ]; do sleep 1; done; ${fetch[*]}" &
eventually test -e started
systemctl restart openshell
touch restarted
wait $!

: An attached slice confines its unit across a restart.
echo "while sleep 1; do ${fetch[*]} && touch reached || touch failed; done" >caller.sh
systemd-run --unit caller --slice confined --property WorkingDirectory=/srv/test bash caller.sh
eventually test -e reached
openshell sandbox attach --name caller --unit confined.slice
systemctl daemon-reload
systemctl restart caller
rm -f failed && eventually test -e failed
eventually openshell rule approve-all caller
rm -f reached && eventually test -e reached
openshell sandbox detach caller
systemctl stop caller
systemctl disable --now openshell
[[ $(systemctl show --value --property Result openshell) == success ]]

: The two halves, over TLS.
openshell gateway cert server localhost --authority ca --out /etc/openshell/gateway
chown -R openshell-gateway: /etc/openshell/gateway
sed -i 's/^#OPENSHELL_LISTEN/OPENSHELL_LISTEN/' /etc/openshell/gateway.env
systemctl enable --now openshell-gateway
admin=(openshell --home /var/lib/openshell-gateway)
"${admin[@]}" gateway token create runners --role agent --sandbox 'ci-*' >/etc/openshell/token
cp ca/ca.crt /etc/openshell
sed -i 's/^#OPEN/OPEN/; s/gateway.example.com/localhost/' /etc/openshell/agent.env
systemctl enable --now openshell-agent
refused openshell run --name ci-1 -- "${fetch[@]}"
refused openshell rule approve-all ci-1
"${admin[@]}" rule approve-all ci-1
openshell run --name ci-1 -- "${fetch[@]}"

dpkg --remove openshell
refused systemctl is-active openshell-agent openshell-gateway
refused compgen -G '/sys/fs/cgroup/openshell-*'
echo PASSED
