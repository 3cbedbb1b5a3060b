#!/bin/bash
# Boots systemd in QEMU with Debian's Docker, and confines `docker run`, `docker build` and Compose under each cgroup driver.
# It also tries podman's systemd driver, which the lab cannot, having no systemd.
set -Eeuo pipefail

engine=$PWD/.build/docker
if (($# == 0)); then
	if [[ ! -d $engine ]]; then # unpacked, and not installed, so that nothing starts on this machine
		rm -rf "$engine.new" && mkdir -p "$engine.new"
		(cd "$engine.new" && apt-get download -qq docker.io containerd && for deb in *.deb; do dpkg-deb -x "$deb" . && rm "$deb"; done)
		mv "$engine.new" "$engine"
	fi
	exec scripts/boot-systemd.sh scripts/test-docker.sh installed rebooted
fi

trap 'journalctl --no-pager --boot --lines 20 --unit openshell --unit docker' ERR
# shellcheck source=scripts/guest.sh
source scripts/guest.sh
export PATH=/usr/sbin:/usr/bin COMPOSE_HTTP_TIMEOUT=600
both="wget -qO- http://denied.example.com:8000/ || wget -qO- http://$denied:8000/ || wget -qO- http://allowed.example.com:8000/"

configure() { # driver, default parent
	echo "{\"storage-driver\": \"vfs\", \"exec-opts\": [\"native.cgroupdriver=$1\"], \"cgroup-parent\": \"$2\"}" >/etc/docker/daemon.json
	systemctl restart docker
}

runs_and_builds() { # driver
	parent=$(openshell sandbox cgroup my-shop --policy shop.yaml --driver "$1")
	if [[ $1 == cgroupfs ]]; then
		: The BuildKit of this Docker takes only the default parent, and only under this driver.
		configure cgroupfs "$parent"
		tar -C image -c . | docker import - shop
		DOCKER_BUILDKIT=1 docker build --progress plain --no-cache build 2>&1 | grep 'hello$'
	fi
	configure "$1" ''
	[[ $(openshell sandbox cgroup my-shop) == "$parent" ]]
	docker run --rm --name once --cgroup-parent "$parent" shop sh -c "$both" | grep -x hello
	DOCKER_BUILDKIT=0 docker build --no-cache --cgroup-parent "$parent" build | grep 'hello$'
	denied_saw_nothing
}

# With no --no-hosts, podman would copy the test's names from /etc/hosts, and the container would look none up.
podman_runs_and_builds() {
	local podman=(podman --storage-driver vfs --cgroup-manager systemd --runtime runc)
	tar -C image -c . | "${podman[@]}" import - shop
	"${podman[@]}" run --rm --no-hosts --cgroup-parent "$parent" shop sh -c "$both" | grep -x hello
	"${podman[@]}" build --no-cache --no-hosts --cgroup-parent "$parent:build:1" build | grep 'hello$'
	denied_saw_nothing
}

installed() {
	dpkg --install dist/*_amd64.deb
	install_world
	cp --archive --symbolic-link "$engine"/usr/{bin,sbin} /usr
	cp "$engine"/lib/systemd/system/* /lib/systemd/system
	groupadd --force docker
	printf '%s\n' "$allowed allowed.example.com" "$denied denied.example.com" >>/etc/hosts
	echo "nameserver $denied" >/etc/resolv.conf # so that it also sees each query that Docker passes on
	mkdir -p /etc/docker /etc/systemd/system/docker.service.d
	printf '%s\n' '[Unit]' After=world.service StartLimitIntervalSec=0 '[Service]' TimeoutStartSec=600 >/etc/systemd/system/docker.service.d/test.conf
	systemctl enable --now openshell
	systemctl enable docker
	cd /srv/test
	write_policy shop.yaml allowed.example.com /bin/wget
	mkdir -p image/bin build && cp /bin/busybox image/bin
	for applet in sh wget httpd ls; do ln -s busybox image/bin/$applet; done

	printf '%s\n' 'FROM shop' "RUN $both" >build/Dockerfile
	runs_and_builds cgroupfs
	runs_and_builds systemd
	refused docker run --rm --name once --cgroup-parent "$parent" shop wget -qO- http://other.example.com/
	openshell rule get my-shop -o json | grep 'container once (image shop)'

	podman_runs_and_builds

	: Services of Compose reach each other by name, and a port is published.
	cat >compose.yaml <<-COMPOSE
		services:
		  db: {image: shop, cgroup_parent: $parent, command: httpd -f -p 80 -h /www, volumes: [".:/www"], ports: ["8080:80"]}
		  app: {image: shop, cgroup_parent: $parent}
	COMPOSE
	docker-compose up --detach db
	eventually curl -sSf http://198.51.100.1:8080/
	docker-compose run --rm -T app sh -ec "wget -qO- http://db/; wget -qO- http://test_db_1.test_default/; $both" | grep -c hello | grep -x 3
	: "Docker's resolver would pass any name on, also at its own port."
	# shellcheck disable=SC2016
	docker-compose run --rm -T app sh -c 'port=$(busybox awk "/0B00007F/ { print substr(\$2, 10) }" /proc/net/udp)
		busybox nslookup -port=$((0x$port)) secret.example.com 127.0.0.11 2>&1; true' | grep 'not permitted'
	denied_saw_nothing

	docker run --detach --name always --restart always --cgroup-parent "$parent" -v /srv/test:/out shop \
		sh -c "($both) >>/out/fetched; httpd -f"
	eventually grep hello fetched
	rm fetched
	sync
}

rebooted() {
	eventually grep hello /srv/test/fetched
	denied_saw_nothing
	: Outside the parent, the server does see a container.
	docker run --rm shop wget -qO- http://$denied:8000/
	refused denied_saw_nothing
}

set -x
"$1"
set +x
echo PASSED
