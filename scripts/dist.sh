#!/bin/bash
# Writes a tarball, a deb and an rpm for each architecture to dist/: dist.sh amd64 arm64
set -euo pipefail
umask 022

tree=.build/dist
SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
export SOURCE_DATE_EPOCH ARCH VERSION
rm -rf dist $tree
mkdir dist
go run ./packaging/manual $tree
gzip -9n $tree/share/man/man1/*
install -Dm644 -t $tree/lib/systemd/system packaging/systemd/*.service
install -Dm644 packaging/systemd/sysusers.conf $tree/lib/sysusers.d/openshell.conf
install -Dm644 -t $tree/share/openshell packaging/monitoring/{alerts.yaml,dashboard.json} packaging/etc/*
install -Dm644 -t $tree/share/doc/openshell README.md
for part in guide reference internals; do
	install -Dm644 -t "$tree/share/doc/openshell/docs/$part" "docs/$part"/*.md
done

for ARCH; do
	CGO_ENABLED=0 GOARCH=$ARCH go build -trimpath -buildvcs=true -ldflags=-s -o $tree/bin/openshell .
	VERSION=$(go version -m $tree/bin/openshell | awk '$1 == "mod" { print substr($3, 2) }')
	tar -C $tree --sort=name --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" -czf "dist/openshell_${VERSION}_linux_$ARCH.tar.gz" bin lib share
	for format in deb rpm; do
		"${NFPM:-nfpm}" package --config packaging/nfpm.yaml --packager $format --target dist
	done
done
(cd dist && sha256sum openshell* >SHA256SUMS)
