#!/bin/bash
# Prepares a Debian or Ubuntu machine, as root, so that `make demo` and `make test` work at once.
set -euo pipefail

command -v make >/dev/null || { apt-get update -qq && apt-get install -qq make; }
"$(dirname "$0")/setup.sh" build demo test
