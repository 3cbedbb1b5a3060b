package e2e

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/cgroup"
)

func (l *lab) newCgroup() cgroup.Group { return l.newCgroupEnding("") }

func (l *lab) newCgroupEnding(suffix string) cgroup.Group {
	group := must(cgroup.Root()).Child("e2e_" + rand.Text() + suffix)
	check(group.Child("inner").Create())
	l.Cleanup(func() { check(group.Destroy()) })
	return group
}

func (l *lab) commandIn(group cgroup.Group, command ...string) *exec.Cmd {
	folder := must(group.Open())
	l.Cleanup(func() { folder.Close() })
	cmd := l.command(l.Context(), command[0], command[1:]...)
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(folder.Fd())
	return cmd
}

// workload is a probe that something else has started.
func (l *lab) workload(group cgroup.Group, wrapper ...string) *probe {
	l.Helper()
	return l.startProbe(l.commandIn(group, append(wrapper, python, "-c", probeSource)...))
}

func (l *lab) attach(flags ...string) outcome {
	l.Helper()
	l.detachAtEnd()
	return l.call(append([]string{"sandbox", "attach", "--name", l.name}, flags...)...)
}

// packetSocketsAfter returns what becomes of one: it is refused, unless attaching has warned that this kernel cannot.
// The kernels of `make test-kernels` all can.
func packetSocketsAfter(attached outcome) string {
	if strings.Contains(attached.stderr, "--cap-drop NET_RAW") && os.Getenv("E2E_KERNEL") == "" {
		return "ok"
	}
	return "EPERM"
}

// detachAtEnd lets the test's cgroups be removed.
func (l *lab) detachAtEnd() {
	root := *l
	root.user = nil
	l.Cleanup(func() {
		if root.home == sharedHome {
			root.call("sandbox", "detach", root.name)
		} else {
			root.call("down", "--detach")
		}
	})
}

func TestAttachingKeepsAServiceServingAndJudgesItsNewConnections(t *testing.T) {
	l := newLab(t)
	group := l.newCgroup()
	p := l.workload(group.Child("inner"))
	p.gets("old, server, dgram = tcp('old.example.com'), create_server(('', 7100)), udp(); dgram.bind(('', 7100))", "ok")
	attached := l.attach("--cgroup", string(group)).succeeds().says("open already", "guards of `run`")
	p.gets("socket(AF_PACKET, SOCK_RAW)", packetSocketsAfter(attached))
	l.call("status").prints(string(group))
	outside.forget()

	for _, attempt := range []string{"tcp('a.example.com')", "tcp('" + publicIPv6 + "')", "udp().sendto(b'x', ('" + publicIP + "', 7777))", "dgram.sendto(b'x', ('" + publicIP + "', 7777))", "socket(AF_INET, SOCK_RAW, 1)"} {
		p.gets(attempt, "EPERM")
	}
	l.unreached("")
	p.gets("ping(old)", "x")
	for network, answer := range map[string]string{"tcp": "(c := server.accept()[0]).send(c.recv(1))", "udp": "dgram.sendto(*dgram.recvfrom(1))"} {
		var caller net.Conn
		outside.inside(func() { caller = must(net.Dial(network, hostIP+":7100")) })
		must(caller.Write([]byte("x")))
		p.gets(answer, "1")
		must(caller.Read(make([]byte, 1)))
		caller.Close()
	}
	p.gets("tcp('127.0.0.1', 7100)", "ok")
	p.hears("subprocess.run(['"+program+"', 'rule', 'approve-all', '"+l.name+"'], capture_output=True, text=True).stderr.strip()", "a sandbox may not call the daemon")

	granted := l.proposal("a.example.com:7777 " + python)
	l.approve(granted)
	p.gets("ping(live := tcp('a.example.com'))", "x")
	l.reject(granted)
	p.gets("live.recv(1)", "ECONNRESET")

	l.as(bob).call("sandbox", "detach", l.name).exits(1).says("only root")
	l.call("sandbox", "detach", l.name).succeeds().prints(string(group))
	p.gets("ping(tcp('b.example.com'))", "x")
	l.call("sandbox", "detach", l.name).exits(1).says("no such cgroup")
}

func TestAnAttachedNamespaceOutlastsItsAgent(t *testing.T) {
	l := newBareLab(t)
	l.serve("gateway")
	agent := l.serve("agent")
	l.changeSystemFile("/etc/resolv.conf", "nameserver "+resolverIP+"\nsearch shop.svc.cluster.local\noptions ndots:5\n")
	outside.point("a.example.com.shop.svc.cluster.local")
	outside.answerFor(300)
	service := must(net.Listen("tcp", "127.0.0.1:7101"))
	defer service.Close()
	p := l.workload(l.newCgroup(), "/usr/bin/unshare", "--net", "sh", "-c", `ip link set lo up && exec "$@"`, "-")
	l.attach("--pid", fmt.Sprint(p.cmd.Process.Pid), "--learn").succeeds().prints("NOT CONFINED")
	p.gets("ping(tcp('a.example.com'))", "x")
	l.approve(l.proposal("a.example.com:7777"))
	l.attach("--pid", fmt.Sprint(p.cmd.Process.Pid)).succeeds().omits("NOT CONFINED")
	p.gets("tcp('b.example.com')", "EPERM")
	p.gets("tcp('127.0.0.1', 7101)", "ECONNREFUSED")
	p.gets("own = create_server(('127.0.0.1', 7101)); tcp('127.0.0.1', 7101)", "ok")

	kill(agent)
	p.gets("tcp('"+publicIP+"')", "EPERM")
	l.serve("agent")
	p.gets("ping(tcp('a.example.com')) + ping(tcp('a.example.com'))", "xx")
	l.proposal(publicIP + ":7777")
	l.as(bob).call("down").exits(1).says("only root")
	l.call("down", "--detach").succeeds().says("detached")
	p.gets("tcp('"+publicIP+"')", "ENETUNREACH")
	l.leavesNothing()
}

func TestAWorkloadWhoseSandboxIsDeletedStaysClosed(t *testing.T) {
	l := newLab(t)
	group := l.newCgroup()
	p := l.workload(group)
	l.attach("--cgroup", string(group), "--learn").succeeds()
	l.call("sandbox", "delete", l.name).succeeds()
	l.eventually("the seal", func() bool { return p.try("tcp('%s')", publicIP) == "EPERM" })
	l.call("status").prints("denied everything")
	l.call("sandbox", "detach", l.name).succeeds()
	p.gets("ping(tcp('"+publicIP+"'))", "x")
}

func TestWhatCannotBeAttached(t *testing.T) {
	l := newBareLab(t)
	ofDaemon, group := l.newCgroup(), l.newCgroup()
	l.finish(l.commandIn(ofDaemon.Child("inner"), program, "up", "--detach")).succeeds()
	l.Cleanup(func() { l.call("down") })
	l.attach("--cgroup", string(ofDaemon)).exits(1).says("holds the agent")
	l.finish(l.commandIn(group.Child("inner"), program, "sandbox", "attach", "--cgroup", string(group))).exits(1).says("holds this command")
	l.attach("--cgroup", l.directory).exits(1).says("not the folder of a cgroup")
	l.attach("--cgroup", "no/such").exits(1).says("not the folder of a cgroup")
	l.attach("--cgroup", string(group.Child("typo"))).exits(1).says("not the folder of a cgroup")
	l.attach("--cgroup", string(l.newCgroupEnding(".service"))).exits(1).says("in no slice", "Slice=system.slice", "sandbox cgroup NAME")
	l.as(bob).attach("--cgroup", string(group)).exits(1).says("only root")
	l.call("sandbox", "list").says("no sandbox yet")

	l.attach("--cgroup", string(group.Child("inner")), "--write-authority", "ca.pem").succeeds()
	l.expect(strings.Contains(string(must(os.ReadFile(l.directory+"/ca.pem"))), "CERTIFICATE"), "no authority was written")
	l.beside().attach("--cgroup", string(group)).exits(1).says("inner is attached already")
}
