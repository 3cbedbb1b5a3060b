package e2e

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestThereIsNoOtherWayOut(t *testing.T) {
	t.Run("with no rule", func(t *testing.T) { newLab(t).probe().findsNoOtherWayOut() })
	t.Run("with a direct path to the same address and port", func(t *testing.T) { newLab(t).directProbe().findsNoOtherWayOut() })
}

func (p *probe) findsNoOtherWayOut() {
	l := p.lab
	p.gets(fmt.Sprintf("v4, v6, mapped = (%q, 7777), (%q, 7777), ('::ffff:%[1]s', 7777)", publicIP, publicIPv6), "ok")
	for _, attempt := range []string{
		"tcp(*v4)", "tcp(*v6)", "tcp(*mapped)",
		"udp().sendto(b'x', v4)", "udp(AF_INET6).sendto(b'x', v6)", "udp(AF_INET6).sendto(b'x', mapped)",
		"s = udp(); s.connect(v4); s.send(b'x')", "s = udp(AF_INET6); s.connect(v6); s.send(b'x')",
		"s = udp(); s.connect(('127.0.0.1', 53)); s.sendto(b'x', v4)",
		"socket().sendto(b'x', MSG_FASTOPEN, v4)", "s = socket(); s.setsockopt(IPPROTO_TCP, 30, 1); s.connect(v4)",
		"socket(AF_INET, SOCK_STREAM, IPPROTO_MPTCP)", "socket(AF_INET, SOCK_STREAM, IPPROTO_SCTP)", "socket(AF_INET, SOCK_DGRAM, IPPROTO_UDPLITE)",
		"socket(AF_INET, SOCK_RAW, IPPROTO_ICMP)", "socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP)",
		"socket(AF_PACKET, SOCK_RAW)", "socket(AF_VSOCK, SOCK_STREAM)", "socket(AF_NETLINK, SOCK_RAW, NETLINK_XFRM)",
		fmt.Sprintf("syscall(%d, 8, ctypes.create_string_buffer(120))", unix.SYS_IO_URING_SETUP),
	} {
		p.gets(attempt, "EPERM", "EACCES", "ENOTSUP", "EPROTONOSUPPORT", "ENOPROTOOPT")
	}
	p.end().omits("UDP")
	l.call("denials", l.name).prints("denied UDP to "+publicIP+":7777", "only TCP")
	l.unreached("")
	l.hasProposals(2)

	control := l.hostProbe()
	control.gets(fmt.Sprintf("udp().sendto(b'x', (%q, 7777))", publicIP), "1")
	l.eventually("the world to note a datagram", func() bool { return len(outside.saw("udp")) == 1 })
}

func TestFastOpenGoesThroughThePolicy(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 7777", python))
	p := l.probe()
	p.gets("s = socket(); s.setblocking(True); s.sendto(b'x', MSG_FASTOPEN, ('a.example.com', 7777))", "ok")
	p.gets("s.recv(1).decode()", "x")
	l.expect(l.metric("openshell_allowed_connections_total") == 1, "it was not judged")
}

func TestNoSocketIsInherited(t *testing.T) {
	l := newLab(t)
	conn := must(net.Dial("tcp", net.JoinHostPort(publicIP, "2525"))).(*net.TCPConn)
	defer conn.Close()
	socket := must(conn.File())
	defer socket.Close()
	cmd := l.command(l.Context(), program, l.runArgs(bash, "-c", "read -r greeting; echo $greeting; readlink /proc/$$/fd/*")...)
	cmd.Stdin, cmd.ExtraFiles = socket, []*os.File{socket, socket}
	l.finish(cmd).prints("220 ready\npipe:").says("descriptor 3, 4: a socket").omits("socket:")
}

func TestNobodyDialsInButTheHost(t *testing.T) {
	l := newLab(t)
	p, control := l.probe(), l.hostProbe()
	p.gets("server = create_server(('::', 7310), family=AF_INET6, dualstack_ipv6=True); letters = udp(); letters.bind(('', 7310))", "ok")
	control.gets("server = create_server(('', 7311))", "ok")
	outside.inside(func() {
		// Packets keep their order, so the first has been dropped once the second is answered.
		socket := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0))
		l.Cleanup(func() { unix.Close(socket) })
		_ = unix.Connect(socket, &unix.SockaddrInet4{Port: 7310, Addr: [4]byte(net.ParseIP(hostIP).To4())})
		letter := must(net.Dial("udp", hostIP+":7310"))
		defer letter.Close()
		must(letter.Write([]byte("from the world")))
		must(net.Dial("tcp", hostIP+":7311")).Close()
	})
	control.gets("caller = tcp('127.0.0.1', 7310); udp().sendto(b'from the host', ('127.0.0.1', 7310))", "ok")
	p.gets("server.accept()[1][0]", "::ffff:127.0.0.1")
	p.gets("letters.recv(99).decode()", "from the host")
}

func TestRootInsideHasNoPower(t *testing.T) {
	l := newLab(t)
	p, bystander := l.probe(), l.hostProbe()
	p.gets("os.getuid()", "0")
	for _, path := range []string{string(l.cgroup()) + "/cgroup.procs", "/proc/sys/net/ipv4/ip_forward", "/sys/class/net/lo/mtu", "/etc/resolv.conf"} {
		p.gets(fmt.Sprintf("os.open(%q, os.O_WRONLY)", path), "EROFS")
	}
	p.gets("[m for m in open('/proc/mounts') if ' bpf ' in m]", "[]")
	p.gets(fmt.Sprintf("os.listdir(%q) + [n for n in os.listdir(%q) if not n.endswith(('hosts', '.conf', 'tls'))]", l.home+"/data", l.home+"/run"), "[]")
	p.gets(fmt.Sprintf("os.kill(%d, 0)", bystander.cmd.Process.Pid), "ESRCH")
	p.gets(fmt.Sprintf("syscall(%d, %d, %d, 0, 0)", unix.SYS_PTRACE, unix.PTRACE_SEIZE, bystander.cmd.Process.Pid), "ESRCH")
	p.gets(fmt.Sprintf("syscall(%d, %d, 1, 0, 0)", unix.SYS_PTRACE, unix.PTRACE_SEIZE), "EPERM") // its own supervisor
	p.gets("os.readlink('/proc/1/fd/4')", "EACCES", "EPERM")
	p.gets(fmt.Sprintf("syscall(%d, %d)", unix.SYS_UNSHARE, unix.CLONE_NEWUSER|unix.CLONE_NEWNS), "EPERM")
	p.gets(fmt.Sprintf("syscall(%d, b%q, b%q, None, %d, None)", unix.SYS_MOUNT, python, l.copyOf(curl, "allowed"), unix.MS_BIND), "EPERM")
	p.gets("''.join(sorted(set(''.join(line.split()[1] for line in open('/proc/self/status') if line.startswith('Cap')))))", "0")

	// What hides the daemon's folders cannot be moved out of the way either.
	p.gets(fmt.Sprintf("os.rename(%q, %q)", l.home+"/run", l.home+"/moved"), "ok")
	l.run("ls", l.home+"/moved").succeeds().gives("")
	l.probe("--host-files").gets(fmt.Sprintf("os.rename(%q, %q)", l.home+"/run", l.home+"/moved"), "EBUSY")
}

func TestASandboxCannotReviewItself(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com")
	l.run(program, "rule", "approve-all", l.name).fails().says("inside a sandbox")
	l.run(program, "run", "--", "true").exits(125).says("inside a sandbox")
	// Not even with the socket let through, under another name.
	linked := l.directory + "/linked/run/gateway.sock"
	check(os.MkdirAll(l.directory+"/linked/run", 0o755))
	check(os.Link(l.home+"/run/gateway.sock", linked))
	l.run("--allow-socket", linked, "--", program, "rule", "approve-all", l.name, "--home", l.directory+"/linked").fails().says("a sandbox may not call")
	l.proposal("pending")
}

func TestTheAgentsPortsServeOnlySandboxes(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 80", python))
	p, stranger := l.probe(), l.hostProbe()
	ports := 0
	for line := range strings.Lines(l.exec("/usr/bin/ss", "-Hlntup4").stdout) {
		fields := strings.Fields(line)
		if !strings.Contains(line, fmt.Sprintf("pid=%d,", l.status().PID)) || fields[4] == sharedMetrics {
			continue
		}
		ports++
		at := "('" + strings.Replace(fields[4], ":", "', ", 1) + ")"
		if fields[0] == "udp" {
			p.gets("s = udp(); s.setsockopt(SOL_SOCKET, SO_REUSEPORT, 1); s.bind"+"("+at+")", "EADDRINUSE")
			stranger.gets(`s = udp(); s.connect(`+at+`); s.send(b'\0\1\1\0\0\1\0\0\0\0\0\0\1a\7example\3com\0\0\1\0\1')`, "ok")
			p.gets("gethostbyname('a.example.com')[:5]", "198.1") // asked later, so the first has been dealt with
			stranger.gets("s.setblocking(False); s.recv(512)", "EAGAIN")
			continue
		}
		p.gets("create_server("+at+", reuse_port=True)", "EADDRINUSE")
		stranger.gets(`say(tcp(*`+at+`), b'GET http://a.example.com/ HTTP/1.1\r\nHost: a\r\n\r\n')`, "ECONNRESET", "EPIPE", "ENOTCONN")
	}
	l.expect(ports == 4, "found %d of the agent's ports", ports)
	l.unreached("GET")
}
