# shellcheck shell=bash
# What the tests under boot-systemd.sh share. They run only in the guest, which has no network device.

allowed=198.51.100.20 denied=198.51.100.21

eventually() { for _ in {1..180}; do "$@" && return; sleep 1; done; false; }
refused() { ! "$@"; }

# Makes a unit that serves /srv/test on both addresses, in a namespace of its own, and counts the packets for the denied one.
install_world() {
	mkdir -p /srv/test
	cat >/srv/test/world.sh <<-WORLD
		ip netns add world
		ip link add near type veth peer name far netns world
		ip address add 198.51.100.1/24 dev near && ip link set near up
		ip -n world address add $allowed/24 dev far && ip -n world address add $denied/24 dev far && ip -n world link set far up
		ip netns exec world nft 'add table ip w; add chain ip w input { type filter hook input priority 0; }; add rule ip w input ip daddr $denied counter'
		ip netns exec world busybox httpd -p 8000 -h /srv/test
	WORLD
	printf '%s\n' '[Service]' Type=forking 'ExecStart=/bin/bash -e /srv/test/world.sh' '[Install]' WantedBy=multi-user.target >/etc/systemd/system/world.service
	systemctl enable --now world
	echo hello >/srv/test/index.html
	echo OPENSHELL_PUBLIC_CIDRS=198.51.100.0/24 >>/etc/openshell/openshell.env
}

denied_saw_nothing() { ip netns exec world nft list table ip w | grep 'counter packets 0 '; }

# Writes a policy file that lets a program reach a host.
write_policy() { # file, host, program
	echo "{version: 1, network_policies: {web: {endpoints: [{host: $2, port: 8000}], binaries: [{path: $3}]}}}" >"$1"
}
