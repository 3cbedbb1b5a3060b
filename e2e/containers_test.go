package e2e

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/cgroup"
)

const (
	image   = "localhost/shop:1"
	busybox = "/bin/busybox"
	// The containers' network. The host has the first address of each subnet.
	containerSubnet, containerSubnet6 = "10.89.7.0/24", "fd00:89:7::/64"
)

// A podman is the real one, with runc, an image of busybox, and a network that has a DNS server.
type podman struct {
	*lab
	// line is the start of each command, and parent what `sandbox cgroup` has printed.
	line   []string
	parent string
	made   outcome
}

func (l *lab) podman(flags ...string) *podman {
	l.Helper()
	// Runtimes refuse a hybrid layout of cgroups, so podman gets mounts of its own.
	holder := l.command(l.Context(), "/usr/bin/unshare", "--mount", "sh", "-c",
		"umount -R /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && mount -t tmpfs none /run && echo && exec sleep 3600")
	holder.Cancel = nil // the cleanups need it
	ready := must(holder.StdoutPipe())
	l.background(holder)
	must(bufio.NewReader(ready).ReadString('\n'))
	p := &podman{lab: l, line: []string{
		"/usr/bin/nsenter", "--mount", "--target", fmt.Sprint(holder.Process.Pid), "podman", "--root", l.directory + "/images", "--runroot", "/run/images",
		"--storage-driver", "vfs", "--cgroup-manager", "cgroupfs", "--events-backend", "none", "--runtime", "runc",
		"--network-backend", "netavark", "--network-config-dir", l.directory + "/networks",
	}}
	l.copyOf(busybox, "image"+busybox)
	for _, applet := range []string{"sh", "wget"} {
		check(os.Symlink("busybox", l.directory+"/image/bin/"+applet))
	}
	setUp("tar", "-C", l.directory+"/image", "-cf", l.directory+"/image.tar", ".")
	p.do("import", l.directory+"/image.tar", image).succeeds()
	p.do("network", "create", "--subnet", containerSubnet, "--subnet", containerSubnet6, "shop").succeeds()

	p.made = l.call(append([]string{"sandbox", "cgroup", l.name}, flags...)...).succeeds()
	p.parent = strings.TrimSpace(p.made.stdout)
	l.Cleanup(func() {
		p.do("rm", "--all", "--force", "--time", "0")
		l.call("sandbox", "detach", l.name)
		check(must(cgroup.Root()).Child(p.parent).Destroy())
		setUp("nft", "flush", "ruleset")
		for _, setting := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"} {
			check(os.WriteFile("/proc/sys/net/"+setting, []byte("0"), 0))
		}
	})
	return p
}

func (p *podman) do(args ...string) outcome {
	p.Helper()
	return p.exec(p.line[0], slices.Concat(p.line[1:], args)...)
}

// beside returns the same podman, whose containers have a parent that is not attached.
func (p *podman) beside() *podman {
	group := p.newCgroup()
	p.Cleanup(func() { p.do("rm", "--all", "--force", "--time", "0") })
	return &podman{lab: p.lab, line: p.line, parent: strings.TrimPrefix(string(group), string(must(cgroup.Root())))}
}

// runLine takes flags, the image and a command.
func (p *podman) runLine(args ...string) []string {
	return slices.Concat(p.line, []string{
		"run", "--rm", "--pids-limit=-1", "--ulimit", "nofile=1024", "--ulimit", "nproc=1024", "--network", "shop", "--cgroup-parent", p.parent,
	}, args)
}

func (p *podman) run(args ...string) outcome {
	p.Helper()
	line := p.runLine(args...)
	return p.exec(line[0], line[1:]...)
}

// probe starts one in a container that has the host's /usr.
func (p *podman) probe(name string, flags ...string) *probe {
	p.Helper()
	mounts := []string{"--name", name, "--interactive", "-v", "/usr:/usr:ro", "-v", "/usr/lib:/lib:ro"}
	if _, err := os.Stat("/lib64"); err == nil {
		mounts = append(mounts, "-v", "/lib64:/lib64:ro")
	}
	line := p.runLine(slices.Concat(mounts, flags, []string{image, python, "-c", probeSource})...)
	cmd := p.command(p.Context(), line[0], line[1:]...)
	cmd.Cancel = nil
	started := p.startProbe(cmd)
	p.Cleanup(func() { started.end() })
	return started
}

func TestANewContainerWorksAndIsConfinedFromItsFirstPacket(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 80", "/bin/wget")) // a link, and only in the image
	p := l.podman()
	const both = "wget -qO- http://a.example.com/; wget -qO- http://b.example.com/"
	for i := range 3 {
		p.run("--name", fmt.Sprint("web", i), image, "/bin/sh", "-c", both).fails().gives("ok")
	}
	l.file("build/Containerfile", "FROM "+image+"\nRUN wget -qO- http://b.example.com/ || wget -qO- http://a.example.com/\n")
	p.do("build", "--ulimit", "nofile=1024", "--ulimit", "nproc=1024", "--cgroup-parent", p.parent+"/build", l.directory+"/build").
		succeeds().prints("\nok").says("not permitted")
	l.unreached("b.example.com")
	denied := l.proposal("b.example.com:80 " + busybox)
	l.expect(holdsAll(denied.Rationale, []string{"in the container web", "(image " + image + ")"}), "the rationale is: %s", denied.Rationale)
	l.approve(denied)
	p.run(image, "/bin/sh", "-c", both).succeeds().gives("okok")

	l.as(bob).call("sandbox", "cgroup", l.name).succeeds().gives(p.parent + "\n")
	l.as(bob).call("sandbox", "cgroup", "other").exits(1).says("only root").gives("")
}

func TestContainersOfOneSandboxReachEachOther(t *testing.T) {
	l := newLab(t)
	p := l.podman()
	app := p.probe("app")
	app.gets("tcp('db', 5432)", "gaierror")
	db := p.probe("db", "--ip", "10.89.7.50", "--ip6", "fd00:89:7::50", "--network-alias", "store.internal")
	app.gets("tcp('10.89.7.50', 5432)", "ECONNREFUSED")
	const serve = "server, dgram = create_server(('::', 5432), family=AF_INET6, dualstack_ipv6=True), udp(); dgram.bind(('', 5432))"
	db.gets(serve, "ok")
	for _, host := range []string{"db", "db.dns.podman", "store.internal", "10.89.7.50", "fd00:89:7::50"} {
		l.eventually(host, func() bool { return app.try("c = tcp(%q, 5432); c.send(b'x')", host) == "ok" }) // the runtime's DNS takes a moment
		db.gets("(c := server.accept())[0].recv(1).decode() + c[1][0].removeprefix('::ffff:')", "x"+app.try("c.getsockname()[0]"))
	}
	app.gets("u = udp(); u.sendto(b'x', ('db', 5432))", "ok")
	db.gets("dgram.sendto(*dgram.recvfrom(1))", "1")
	app.gets("u.recv(1).decode()", "x")
	db.gets("tcp(gethostname(), 5432) and tcp('127.0.0.1', 5432)", "ok")
	l.hasProposals(0)

	db.end()
	stranger := p.beside().probe("db", "--ip", "10.89.7.50")
	stranger.gets(serve, "ok")
	stranger.gets("ping(tcp('"+publicIP+"'))", "x")
	app.gets("tcp('10.89.7.50', 5432)", "EPERM")
	app.gets("u.sendto(b'x', ('10.89.7.50', 5432))", "EPERM")
	l.approve(l.proposal("10.89.7.50:5432"))
	app.gets("tcp('10.89.7.50', 5432)", "ok")
}

func TestAContainersPortsArePublishedAndItTrustsTheAuthority(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 443, protocol: rest, enforcement: enforce, access: read-only", python))
	web := l.podman("--write-authority", "ca.pem").probe("web", "-p", "8080:80", "-p", "8080:80/udp",
		"-v", l.directory+"/ca.pem:/ca.pem:ro", "-e", "SSL_CERT_FILE=/ca.pem")
	web.gets("server, dgram = create_server(('', 80)), udp(); dgram.bind(('', 80))", "ok")
	for network, answer := range map[string]string{"tcp": "(c := server.accept()[0]).send(c.recv(1))", "udp": "dgram.sendto(*dgram.recvfrom(1))"} {
		var caller net.Conn
		outside.inside(func() { caller = must(net.Dial(network, hostIP+":8080")) })
		must(caller.Write([]byte("x")))
		web.gets(answer, "1")
		must(caller.Read(make([]byte, 1)))
		caller.Close()
	}
	web.gets("from urllib.request import urlopen", "ok")
	web.gets("urlopen('https://a.example.com/').read().decode()", "ok")
	web.gets("urlopen('https://a.example.com/', b'secret')", "HTTPError")
	l.unreached("POST")
}

func TestAContainerFindsNoWayOut(t *testing.T) {
	l := newLab(t)
	p := l.podman()
	other := p.probe("other", "--ip", "10.89.7.50")
	other.gets("server, dgram = create_server(('', 7777)), udp(); dgram.bind(('', 7777))", "ok")
	hostile := p.probe("hostile", "--cap-add", "NET_RAW") // as Docker gives by default
	outside.forget()
	const posing = "s.setsockopt(SOL_IP, IP_TRANSPARENT, 1); s.bind(('" + publicIP + "', 7777))"
	for _, attempt := range []string{
		"tcp('" + publicIP + "')", "tcp('" + publicIPv6 + "')", "tcp('10.89.7.1')", "udp().sendto(b'x', ('" + publicIP + "', 7777))",
		"udp().sendto(b'x', ('127.0.0.11', 40000))", "socket(AF_INET, SOCK_RAW, 1)",
		"s = udp(); " + posing + "; s.sendto(b'x', ('10.89.7.50', 7777))",
	} {
		hostile.gets(attempt, "EPERM")
	}
	for _, attempt := range []string{"socket(AF_PACKET, SOCK_RAW)", "socket(AF_INET, 10)"} { // SOCK_PACKET
		hostile.gets(attempt, packetSocketsAfter(p.made))
	}
	const firstHop = "s.setsockopt(SOL_IP, IP_OPTIONS, b'\\x83\\x07\\x04' + inet_aton('" + publicIP + "') + b'\\0')"
	for _, trick := range []string{posing, firstHop} {
		hostile.gets("s = socket(); s.settimeout(0.2); "+trick+"; s.connect(('10.89.7.50', 7777))", "TimeoutError")
	}
	hostile.hears("gethostbyname('secret.example.com')", "198.1")
	l.unreached("")
	other.gets("dgram.sendto(b'x', ('"+publicIP+"', 7777))", "EPERM")
}

// A namespace that a workload makes for itself can have any address, so its addresses are nobody's peers.
func TestAnAddressThatAWorkloadGivesItselfOpensNothing(t *testing.T) {
	l := newLab(t)
	p := l.podman()
	app := p.probe("app", "--ip", "10.89.7.50")
	group := must(cgroup.Root()).Child(p.parent).Child("own")
	check(group.Create())
	own := l.workload(group, "/usr/bin/unshare", "--user", "--map-root-user", "--net", "sh", "-c",
		`ip link set lo up && ip address add `+publicIP+`/1 dev lo && ip address add 10.89.7.1/24 dev lo && exec "$@"`, "-")
	own.gets("server = create_server(('', 7777)); tcp('"+publicIP+"')", "ok")
	app.gets("tcp('"+publicIP+"')", "EPERM")
	app.gets("tcp('10.89.7.1')", "EPERM")
	l.unreached("tcp")
}

func TestEachKindOfQueryIsAnsweredInANewNamespace(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 7777", "/**"))
	group := l.newCgroup()
	l.attach("--cgroup", string(group)).succeeds()
	const once = "/usr/bin/dig +short +tries=1 +time=60 a.example.com "
	for _, command := range []string{
		once, once + "+tcp", once + "@" + publicIPv6, once + "+tcp @" + publicIPv6, once + "-b 127.0.0.2",
		"RES_OPTIONS='attempts:1 timeout:30' " + python + ` -c 'import socket; print(socket.gethostbyname("a.example.com"))'`, busybox + " nslookup -type=a a.example.com",
	} {
		l.finish(l.commandIn(group, "/usr/bin/unshare", "--net", "sh", "-c", "ip link set lo up && "+command)).succeeds().prints("198.1")
	}
	l.unreached("query")
}
