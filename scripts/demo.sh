#!/bin/bash
# Shows the loop, as root, in an instance of its own and against a server on loopback.
set -euo pipefail

program=$(realpath "$1")
folder=$(mktemp -d)
chmod 755 "$folder"
unset SUDO_UID
export OPENSHELL_HOME=$folder/home OPENSHELL_METRICS=off XDG_CONFIG_HOME=$folder
mkdir "$folder/demo"
cd "$folder/demo"
echo "Hello from the host." >index.html

coproc python3 -u -m http.server --bind 127.0.0.1 0 2>/dev/null
server=$COPROC_PID
trap 'kill $server; "$program" down >/dev/null; rm -rf "$folder"' EXIT
read -r _ _ _ _ _ port _ <&"${COPROC[0]}"

show() {
	printf '\n# %s\n$ openshell %s\n' "$1" "${*:2}"
	"$program" "${@:2}" </dev/null
}
refused() { if show "$@"; then echo "The sandbox let that through." >&2 && exit 1; fi; }

fetch=(run -- curl -sS "localhost:$port")
refused "A new sandbox reaches nothing." "${fetch[@]}"
show "The refusal has become a proposal." rule get
chunk=$("$program" rule get | awk 'NR == 2 { print $1 }')
show "Approve it." rule approve --chunk-id "$chunk"
show "Now curl gets through." "${fetch[@]}"
show "The policy has written itself." policy export
show "Revoke the grant." rule reject --chunk-id "$chunk"
refused "And curl is refused again." "${fetch[@]}"
