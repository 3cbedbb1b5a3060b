# scripts/dist.sh fills .build/dist, and sets the variables.
name: openshell
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: The openshell maintainers
homepage: https://github.com/openshell/openshell
description: |
  Default-deny network sandbox that writes its own policy
  Each connection that no rule allows is refused, and becomes a proposed rule
  for that host, port and program. It needs Linux 6.1 with cgroup v2 and BTF.
contents:
  - { src: .build/dist/bin/openshell, dst: /usr/bin/openshell }
  - { src: .build/dist/lib/**, dst: /usr/lib }
  - { src: .build/dist/share/**, dst: /usr/share }
  # Debian's zsh does not look in site-functions.
  - { src: .build/dist/share/zsh/site-functions/_openshell, dst: /usr/share/zsh/vendor-completions/_openshell, packager: deb }
  - { dst: /etc/openshell, type: dir }
  - { src: packaging/etc/*, dst: /etc/openshell, type: config|noreplace, file_info: { mode: 0600 } }
scripts:
  postinstall: packaging/after-install.sh
  preremove: packaging/before-remove.sh
