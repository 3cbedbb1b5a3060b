#!/bin/sh
set -e
# dpkg says "remove", and rpm counts the versions that stay. Anything else is an upgrade.
case $1 in remove | 0) ;; *) exit 0 ;; esac
if [ -d /run/systemd/system ]; then
	systemctl disable --now openshell.service openshell-agent.service openshell-gateway.service
fi
# Pinned hooks would go on refusing, and drop-ins would keep their units from starting, with no program left to remove them.
/usr/bin/openshell down --detach --home= || echo "openshell: its hooks may stay until the next boot" >&2
