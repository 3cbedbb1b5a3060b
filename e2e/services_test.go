package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
)

// startService makes a cgroup anew, and has its first process try two addresses at once.
// It returns those that were reached, as a line of bash would name them.
func (l *lab) startService(group cgroup.Group) (reached string) {
	l.Helper()
	check(group.Destroy())
	check(group.Create())
	const script = `for ip; do echo >/dev/tcp/$ip/7777 && echo -n "$ip "; done 2>/dev/null; true`
	return strings.TrimSpace(l.finish(l.commandIn(group, bash, "-c", script, "-", publicIP, secondIP)).succeeds().stdout)
}

func (l *lab) serviceReaches(group cgroup.Group, ips ...string) {
	l.Helper()
	reached := l.startService(group)
	l.expect(reached == strings.Join(ips, " "), "%s has reached %q, want %q", group, reached, ips)
}

// dropKeeper lets a top-level cgroup be removed, as a reboot does.
func dropKeeper(top cgroup.Group) {
	for _, keeper := range must(filepath.Glob(string(top) + "/*.keep")) {
		check(unix.Unmount(keeper, unix.MNT_DETACH))
	}
}

// reboot removes all that a machine would lose, but leaves the runtime folder, as one under --home is left.
func (l *lab) reboot(top cgroup.Group) {
	check(bpf.Unpin(l.home + "/run/bpf"))
	dropKeeper(top)
	check(top.Destroy())
	check(l.cgroup().Destroy())
}

func TestAServiceIsConfinedEachTimeItsCgroupIsMadeAnew(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: "+secondIP+", port: 7777", bash))
	top := l.newCgroup()
	long := strings.Repeat("n", 64)
	services := []cgroup.Group{top.Child("shop.service"), top.Child("a.slice/b.slice/" + long)}
	for _, service := range services {
		check(service.Create())
		l.attach("--cgroup", string(service)).succeeds().prints("in force")
	}
	check(top.Child("a.slice").Destroy())
	for _, service := range services {
		for _, group := range []cgroup.Group{service, service, service.Child(strings.Repeat("deep/", 40))} {
			l.serviceReaches(group, secondIP)
		}
	}
	l.unreached(publicIP)
	l.proposal(publicIP + ":7777")
	l.expect(l.metric("openshell_denials_total") == 6, "not every denial was counted")
	l.finish(l.commandIn(services[0], program, "rule", "approve-all", l.name)).exits(1).says("a sandbox may not call the daemon")
	l.call("sandbox", "get", l.name).succeeds().prints(string(services[0]), string(services[1]), "in force")
	l.expect(l.metric("openshell_attachment_in_force", l.name) == 2, "the metric does not have both")

	for _, name := range []string{"shop.servic", "shop.service2", "inner/shop.service", "a.slice/b.slice/" + long + "n", "a.slice/b.slice/" + long[1:]} {
		l.serviceReaches(top.Child(name), publicIP, secondIP)
	}
	beside := l.workload(top.Child("inner"))
	beside.gets("udp().sendto(b'x', ('"+publicIP+"', 7777)); socket(AF_INET, SOCK_RAW, 1); socket(AF_PACKET, SOCK_RAW)", "ok")
	beside.gets("gethostbyname('a.example.com')", publicIP)
	l.finish(l.commandIn(top.Child("inner"), program, "status")).succeeds()

	check(services[0].Destroy())
	l.call("sandbox", "detach", l.name, "--cgroup", string(services[0])).succeeds()
	l.serviceReaches(services[0], publicIP, secondIP)
	l.serviceReaches(services[1], secondIP)
}

func TestTheDaemonAndACallerMayShareATopLevelCgroupWithAService(t *testing.T) {
	l := newBareLab(t)
	top := l.newCgroup()
	l.finish(l.commandIn(top.Child("inner"), daemonProgram, "up", "--detach")).succeeds()
	l.setRules(allow("host: a.example.com, port: 7777", python))
	check(top.Child("shop").Create())
	l.attach("--cgroup", string(top.Child("shop"))).succeeds()
	run := l.startProbe(l.commandIn(top.Child("inner"), append([]string{program}, l.runArgs(python, "-c", probeSource)...)...))
	for _, p := range []*probe{l.workload(top.Child("shop")), run} {
		p.gets("ping(tcp('a.example.com')) + outcome(tcp, 'b.example.com')", "xEPERM")
	}
}

func TestAnAttachmentOutlastsARebootWithNoGateway(t *testing.T) {
	l := newBareLab(t).up()
	l.setRules(allow("host: "+publicIP+", port: 7777", bash))
	top := l.newCgroup()
	service := top.Child("inner")
	l.attach("--cgroup", string(service), "--write-authority", "before.pem").succeeds()
	l.replaceRules(allow("host: "+secondIP+", port: 7777", bash)).succeeds()

	l.call("down").succeeds().says(string(service), "stays attached", "down --detach")
	l.serviceReaches(service)
	l.call("down").succeeds().says(string(service), "stays attached", "no daemon is running")
	l.serviceReaches(service)

	l.reboot(top)
	l.background(l.command(l.Context(), daemonProgram, "agent", "serve", "--metrics", "off"))
	l.eventually("the agent", func() bool { return l.statusWhileStarting().Agent.Running })
	l.serviceReaches(service, secondIP)
	l.unreached(publicIP)

	gateway := l.serve("gateway")
	l.proposal(publicIP + ":7777")
	l.attach("--cgroup", string(service), "--write-authority", "after.pem").succeeds()
	l.exec("/usr/bin/cmp", "before.pem", "after.pem").succeeds()
	l.call("down").succeeds()
	kill(gateway)
	l.call("down", "--detach").succeeds().says("detached " + string(service))
	l.serviceReaches(service, publicIP, secondIP)
	l.leavesNothing()
	l.exec("/usr/bin/find", l.home+"/data/attachments", "-type", "f").gives("")
}

func TestRunsAreConfinedAfterTheirCgroupWasRemovedBesideAnAttachment(t *testing.T) {
	l := newBareLab(t).up()
	l.attach("--cgroup", string(l.newCgroup())).succeeds()
	l.call("down").succeeds()
	check(l.cgroup().Destroy())
	l.up().probe().gets("tcp('"+publicIP+"')", "EPERM")
}

func TestDownAsksBeforeItOpensAService(t *testing.T) {
	l := newBareLab(t).up()
	service := l.newCgroup().Child("inner")
	l.attach("--cgroup", string(service)).succeeds()
	s := l.screen()
	s.enter("openshell down")
	s.await(string(service), "Detach them")
	s.enter("")
	s.await("stays attached")
	s.awaitPrompt()
	l.serviceReaches(service)

	l.up()
	s.enter("clear; openshell down")
	s.awaitThat("the question alone", func(shown string) bool {
		return strings.Contains(shown, "Detach them") && !strings.Contains(shown, "stays attached")
	})
	s.enter("y")
	s.await("detached", "stopped")
	l.serviceReaches(service, publicIP, secondIP)
}

func TestATopLevelCgroupIsKeptAndMadeAnew(t *testing.T) {
	l := newLab(t)
	top := l.newCgroup()
	l.attach("--cgroup", string(top)).succeeds()
	l.expect(top.Remove() != nil && top.IsCgroup(), "the cgroup could be removed")

	id := must(top.ID())
	dropKeeper(top)
	check(top.Remove())
	l.eventually("the hooks to be back", func() bool {
		now, _ := top.ID()
		return now != id && l.metric("openshell_attachment_in_force", l.name) == 1
	})
	l.serviceReaches(top.Child("inner"))
}

func TestADeclarationThatCannotBeReadAfterARebootIsShown(t *testing.T) {
	l := newBareLab(t).up()
	top := l.newCgroup()
	check(errors.Join(top.Child("first").Create(), top.Child("second").Create()))
	cgroups := []string{string(top.Child("first")), string(top.Child("second"))}
	for _, cgroup := range cgroups {
		l.attach("--cgroup", cgroup).succeeds()
	}
	l.signalDaemon(syscall.SIGKILL)
	l.reboot(top)
	for _, declaration := range must(filepath.Glob(l.home + "/data/attachments/[0-9]*")) {
		check(os.Truncate(declaration, 20))
	}
	l.up().call("status").prints("NOT CONFINED", "cannot be read", "sandbox attach")
	l.expect(strings.Contains(l.metrics(), `openshell_attachment_in_force{cgroup="",sandbox=""} 0`), "the metric does not say so")
	l.expect(len(must(filepath.Glob(l.home+"/run/bpf/hooked_*"))) == 0, "a unit would take it for confined")
	for _, cgroup := range cgroups {
		l.call("sandbox", "detach", l.name, "--cgroup", cgroup).succeeds()
	}
	l.call("status").omits("Attached")
}

// The first release has a file for each attached cgroup in the runtime folder, which no later one can read.
func TestAnAttachmentOfTheFirstReleaseStaysClosed(t *testing.T) {
	l := newBareLab(t).up()
	l.probe() // which keeps the pins
	l.signalDaemon(syscall.SIGKILL)
	service := l.newCgroup().Child("inner")
	check(os.Mkdir(l.home+"/run/attached", 0o700))
	check(os.WriteFile(fmt.Sprint(l.home, "/run/attached/", must(service.ID())), []byte("gob"), 0o600))
	l.detachAtEnd()
	l.up().call("status").prints(string(service), "has no network", "an earlier version")
	l.serviceReaches(service)
	l.setRules(allow("host: "+secondIP+", port: 7777", bash))
	l.attach("--cgroup", string(service)).succeeds()
	l.serviceReaches(service, secondIP)
}

func TestAUnitGetsADropInUntilItIsDetached(t *testing.T) {
	l := newBareLab(t)
	slice := filepath.Base(string(l.newCgroupEnding(".slice")))
	l.file("bin/systemctl", `#!/bin/sh
case "$*" in
*LoadState*\ gone) echo LoadState=not-found ;;
*LoadState*) printf '%s\n' "Id=$4.service" LoadState=loaded Slice=`+slice+` ControlGroup= ;;
*After*network.target*) echo network-pre.target ;;
*After*network-pre.target*) echo early.service ;;
is-enabled*) exit 1 ;;
daemon-reload) echo >>`+l.directory+`/reloads ;;
esac`)
	check(os.MkdirAll("/run/systemd/system", 0o755))
	defer os.RemoveAll("/run/systemd")
	l = l.with("PATH=" + l.directory + "/bin:" + searchPath()).up()

	l.attach("--unit", "gone").exits(1).says("has no unit gone")
	l.attach("--unit", "early").exits(1).says("starts before the daemon", "sandbox cgroup NAME")
	l.attach("--unit", "shop").succeeds().prints(slice + "/shop.service").says("systemctl enable openshell")
	l.serviceReaches(must(cgroup.Root()).Child(slice + "/shop.service"))
	dropIn := string(must(os.ReadFile(must(filepath.Glob("/etc/systemd/system/shop.service.d/*.conf"))[0])))
	receipt := must(filepath.Glob(l.home + "/run/bpf/hooked_*"))[0]
	l.expect(holdsAll(dropIn, []string{"After=openshell.service", "AssertPathIsSymbolicLink=" + receipt + "\n", "Slice=" + slice}), "the drop-in is %s", dropIn)

	l.call("sandbox", "detach", l.name).succeeds()
	l.exec("/usr/bin/ls", "/etc/systemd/system/shop.service.d", receipt).exits(2).gives("")
	l.exec("/usr/bin/cat", "reloads").gives("\n\n")
}

func TestTwoHundredNamespacesAreServedAtOnce(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 7777", python))
	group := l.newCgroup()
	l.attach("--cgroup", string(group)).succeeds()
	p := l.workload(group)
	p.gets("import threading, concurrent.futures as futures; all_open = threading.Barrier(200)", "ok")
	p.gets(`def enter(): libc.unshare(0x40000000); fcntl.ioctl(udp(), 0x8914, struct.pack('16sH22x', b'lo', 1))`, "ok") // CLONE_NEWNET, SIOCSIFFLAGS
	p.gets("def use(_): enter(); c = tcp('a.example.com'); all_open.wait(60); return ping(c) + outcome(tcp, 'b.example.com')", "ok")
	p.gets("set(futures.ThreadPoolExecutor(200).map(use, range(200)))", "{'xEPERM'}")
	l.expect(l.metric("openshell_denials_total") == 200, "not every denial was counted")

	daemon := fmt.Sprintf("/proc/%d/fd", l.status().PID)
	l.eventually("the agent to let the namespaces go", func() bool {
		return !strings.Contains(l.exec("/usr/bin/ls", "-l", daemon).stdout, "net:[")
	})
}
