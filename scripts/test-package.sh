#!/bin/bash
# Installs the deb of dist/ over throwaway copies of the system's folders, and runs the README's loop with it. Needs root.
set -euo pipefail

if [[ ${1-} != inside ]]; then
	layers=$(mktemp -d)
	trap 'rmdir "$layers"' EXIT
	unshare --mount "$0" inside "$layers"
	exit
fi
mount -t tmpfs layers "$2"
for folder in /usr /etc /var; do
	mkdir -p "$2$folder"/{upper,work}
	mount -t overlay -o "lowerdir=$folder,upperdir=$2$folder/upper,workdir=$2$folder/work" overlay $folder
done
mount -t tmpfs -o mode=755 run /run # or the package's scripts would reach this machine's systemd and daemon
rm -f /etc/dpkg/dpkg.cfg.d/*        # container images leave man pages out
set -x

dpkg --install dist/*.deb
getent group openshell
[[ $(stat -c %a /etc/openshell/gateway.env) == 600 ]]
complaints=$(systemd-analyze verify /usr/lib/systemd/system/openshell*.service 2>&1)
[[ -z $complaints ]]
man openshell-rule-approve | grep -F 'approve [NAME] (ID'
bash -c '. /usr/share/bash-completion/completions/openshell && complete -p openshell'
(cd e2e && E2E_PROGRAM=/usr/bin/openshell E2E_DAEMON='' ../.build/e2e.test -test.v -test.run TestTheReadmesLoop) | grep -- '--- PASS'

# The other two hold the same files.
mkdir "$2/tar"
tar -C "$2/tar" -xzf dist/*.tar.gz
(cd "$2/tar" && find . -type f -printf '%P\n') | sort >"$2/files"
xargs -I{} cmp "$2/tar/{}" /usr/{} <"$2/files"
rpm --query --list --package dist/*.rpm | sed -n 's|^/usr/||p' | sort | diff - "$2/files"

dpkg --purge openshell
[[ ! -e /usr/bin/openshell && ! -e /etc/openshell ]]
