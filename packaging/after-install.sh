#!/bin/sh
# It starts and restarts nothing: only the operator knows which unit a host needs, and when its runs can wait.
set -e
if command -v systemd-sysusers >/dev/null; then
	systemd-sysusers openshell.conf
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload
fi
