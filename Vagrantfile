# A Linux machine for people on other systems:
#   vagrant up && vagrant ssh -c 'cd /vagrant && make demo && make test'
Vagrant.configure("2") do |config|
  config.vm.box = "bento/debian-13"
  config.vm.hostname = "openshell"
  config.vm.synced_folder ".", "/vagrant"

  %w[virtualbox libvirt parallels vmware_desktop].each do |name|
    config.vm.provider name do |machine|
      machine.cpus = 2
      machine.memory = 6144
    end
  end

  config.vm.provision "shell", inline: "bash /vagrant/scripts/provision.sh"
end
