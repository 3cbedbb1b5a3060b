#!/bin/bash
# Boots systemd in QEMU, installs the deb of dist/, and uses each unit as docs/guide/operations.md says.
# It also attaches a service that connects at once, and restarts, kills, upgrades under and reboots it.
set -Eeuo pipefail

(($#)) || exec scripts/boot-systemd.sh scripts/test-units.sh installed rebooted without_daemon

trap 'journalctl --no-pager --boot --lines 40 --unit "openshell*" --unit "shop*" --unit world' ERR
# shellcheck source=scripts/guest.sh
source scripts/guest.sh
deb=$(echo "$PWD"/dist/*_amd64.deb)
fetch=(curl -sSfo /dev/null http://localhost:8000/)

# The service tries the denied address first and without end. It notes at each start whether the allowed one answers.
install_service() { # name, slice
	cat >/srv/test/shop.sh <<-SHOP
		exec 2>/dev/null
		echo >/dev/tcp/$denied/8000
		if echo >/dev/tcp/$allowed/8000; then echo reached; else echo cut; fi >"/run/\$1.new"
		mv "/run/\$1.new" "/run/\$1"
		while sleep 0.2; do echo >/dev/tcp/$denied/8000; done
	SHOP
	printf '%s\n' '[Unit]' After=world.service StartLimitIntervalSec=0 '[Service]' "Slice=$2" Restart=always "ExecStart=/bin/bash /srv/test/shop.sh $1" \
		'[Install]' WantedBy=multi-user.target >"/etc/systemd/system/$1.service"
	systemctl enable "$1"
}

# Checks how each service has fared at its last start.
services_have() { # reached or cut
	for service in shop shop2; do
		eventually test -e /run/$service
		[[ $(</run/$service) == "$1" ]]
		rm /run/$service
	done
	denied_saw_nothing
}

installed() {
	dpkg --install "$deb"
	install_world
	cd /srv/test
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

	: One service is attached before its first start, and one is put into a parent.
	write_policy shop.yaml $allowed /usr/bin/bash
	install_service shop system.slice
	install_service shop2 "$(openshell sandbox cgroup shop-2 --policy shop.yaml)"
	sync
	openshell sandbox attach --unit shop --policy shop.yaml
	refused openshell sandbox attach --unit systemd-journald
	systemctl start shop shop2
	services_have reached
	bash -c 'echo $$ >/sys/fs/cgroup/system.slice/shop.service/cgroup.procs &&
		python3 -c "import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)" 2>&1 || true' | grep PermissionError

	: They are restarted, killed, and stopped with their slice.
	for _ in 1 2 3; do
		systemctl restart shop shop2
		services_have reached
	done
	systemctl kill --signal KILL shop shop2
	services_have reached
	systemctl stop shop openshell_shop_2.slice
	systemctl daemon-reexec
	systemctl start shop shop2
	services_have reached

	: The daemon is killed and upgraded. Meanwhile they start closed.
	systemctl kill --signal KILL openshell
	systemctl stop openshell
	systemctl restart shop shop2
	services_have cut
	dpkg --install "$deb"
	mv /run/openshell/bpf/???????????????? /run/openshell/bpf/0000000000000000 # as if from another build
	systemctl start openshell
	refused test -e /run/openshell/bpf/0000000000000000
	systemctl restart shop shop2
	services_have reached
	sync
}

rebooted() {
	services_have reached
	[[ $(openshell status | grep -c '; in force') == 2 ]]
	openshell rule get shop | grep $denied
	systemctl disable openshell
	sync
}

without_daemon() {
	refused systemctl is-active shop shop2
	refused systemctl start shop
	refused systemctl start shop2
	denied_saw_nothing
	systemctl start openshell shop shop2
	services_have reached

	: Once it is detached, the server does see it.
	openshell sandbox detach shop
	refused test -e /etc/systemd/system/shop.service.d
	eventually refused denied_saw_nothing
	systemctl disable --now shop shop2 openshell
	[[ $(systemctl show --value --property Result openshell) == success ]]

	cd /srv/test
	systemd-run --unit web --property WorkingDirectory=/srv/test python3 -m http.server --bind 127.0.0.1 8000
	eventually "${fetch[@]}"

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

	: Removing the package detaches what is left.
	dpkg --remove openshell
	refused systemctl is-active openshell-agent openshell-gateway
	refused compgen -G '/sys/fs/cgroup/openshell*'
	refused compgen -G '/etc/systemd/system/openshell_*'
}

set -x
"$1"
set +x
echo PASSED
