# A Linux machine for people on other systems, with VirtualBox on amd64. For macOS, see lima.yaml.
#   vagrant up && vagrant ssh -c 'cd /vagrant && make demo'
Vagrant.configure("2") do |config|
  # Straight from Ubuntu, so that no box registry is needed.
  config.vm.box = "openshell-ubuntu-22.04"
  config.vm.box_url = "https://cloud-images.ubuntu.com/jammy/current/jammy-server-cloudimg-amd64-vagrant.box"
  config.vm.hostname = "openshell"
  config.vm.synced_folder ".", "/vagrant"

  config.vm.provider "virtualbox" do |machine|
    machine.cpus = 2
    machine.memory = 6144
  end

  # The box's own kernel and Go are too old. The new kernel needs a reboot.
  config.vm.provision "shell", reboot: true, inline: <<~SHELL
    set -eu
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq linux-generic-hwe-22.04 golang-1.23-go
    ln -sf /usr/lib/go-1.23/bin/go /usr/local/bin/go
    bash /vagrant/scripts/provision.sh
  SHELL
end
