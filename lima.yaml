# A Linux machine for macOS. In the checkout:
#   limactl start --name openshell --mount "$PWD:w" lima.yaml
#   limactl shell openshell make demo
minimumLimaVersion: 2.0.0

# The image alone: Lima's usual templates also share the whole home folder.
base:
  - template:_images/debian-13

cpus: 2
memory: 6GiB

containerd:
  system: false
  user: false

# Each target of the Makefile installs the rest of what it needs.
provision:
  - mode: system
    script: |
      #!/bin/bash
      set -euo pipefail
      if ! command -v make >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq make
      fi
