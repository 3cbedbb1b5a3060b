package e2e

import (
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
)

func TestTheDaemonTellsSystemdWhenItIsReadyAndStops(t *testing.T) {
	l := newBareLab(t)
	manager := must(net.ListenPacket("unixgram", l.directory+"/notify"))
	defer manager.Close()
	hears := func(want string) {
		message := make([]byte, 100)
		check(manager.SetDeadline(time.Now().Add(kerneltest.Timeout)))
		n, _, err := manager.ReadFrom(message)
		l.expect(string(message[:n]) == want, "got %q and %v, want %s", message[:n], err, want)
	}
	daemon := l.background(l.with("NOTIFY_SOCKET="+l.directory+"/notify").command(t.Context(), daemonProgram, "up", "--metrics", "off"))
	hears("READY=1")
	status := l.status()
	l.expect(status.Gateway.Running && status.Agent.Running, "it was ready with %+v", status)
	l.run("env").succeeds().omits("NOTIFY_SOCKET")
	check(daemon.Process.Signal(unix.SIGTERM))
	hears("STOPPING=1")
	l.expect(daemon.Wait() == nil, "it stopped with %v", daemon.ProcessState)
	l.leavesNothing()
}

func TestARunStartsNoDaemonBesideAnEnabledUnit(t *testing.T) {
	const wanted = "/etc/systemd/system/multi-user.target.wants/"
	l := newBareLab(t)
	check(os.MkdirAll(wanted, 0o755))
	check(os.Symlink("/usr/lib/systemd/system/openshell-agent.service", wanted+"openshell-agent.service"))
	defer os.Remove(wanted + "openshell-agent.service")
	l.with("OPENSHELL_HOME=").run("true").exits(125).says("systemctl start openshell-agent.service")
	l.run("true").succeeds()
}
