package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	bwrap = "/usr/bin/bwrap"
	// inner starts a command in an inner sandbox that has the run's files and network.
	inner = bwrap + " --unshare-user --unshare-pid --bind / / --dev /dev --proc /proc "
	// killed is the status of a process that a signal has ended.
	killed   = -1
	innerAPI = "https://api.example.com/"
)

// nested runs a script in a run that may make inner sandboxes.
func (l *lab) nested(script string) outcome {
	l.Helper()
	return l.run("--nested", "--", bash, "-c", script)
}

// innerProbe is in an inner sandbox, which bwrap makes with some more arguments.
func (l *lab) innerProbe(more ...string) *probe {
	l.Helper()
	args := slices.Concat([]string{"--nested", "--"}, strings.Fields(inner), more, []string{python, "-c", probeSource})
	return l.startProbe(l.command(l.Context(), program, l.runArgs(args...)...))
}

func TestARefusedInnerSandboxIsQuietAndProposed(t *testing.T) {
	l := newLab(t).as(bob)
	l.run("--fail-on-denial", "--", bash, "-c", "unshare -U true; true").succeeds().omits("inner sandbox")
	l.shell(inner+"true").fails().says(bwrap, "need --nested", "rule approve")
	asked := l.proposal()
	l.approve(asked)
	l.shell(inner + "--unshare-all true").succeeds()

	p := l.probe()
	l.reject(asked)
	p.end().exits(killed).says("no longer allows inner sandboxes")
	l.shell(inner + "true").fails()
}

func TestWhatCannotHaveInnerSandboxesIsTold(t *testing.T) {
	root := newLab(t)
	root.shell(inner+"true").fails().says("root never gets", "--user")
	root.hasProposals(0)
	root.nested("echo ran").exits(125).gives("").says("--user")
	root.shell(inner + "true").fails().says("warning: root never gets")
	root.run("--user", fmt.Sprint(bob), "--", bash, "-c", inner+"true").succeeds()

	work := root.confinedTo(nil, nil)
	work.nested("echo ran").exits(125).gives("").says("filesystem_policy")
	work.run("ls", "..").fails().says("do not go with a filesystem_policy")
}

func TestALockedRunGoesByItsOwnPolicyOnInnerSandboxes(t *testing.T) {
	l := newLab(t).as(bob)
	locked := func(policy string, flags ...string) outcome {
		file := l.file(fmt.Sprint(len(policy), ".yaml"), policy)
		return l.run(slices.Concat(flags, []string{"--locked", "--policy", file, "--", bash, "-c", inner + "true"})...)
	}
	locked("version: 1\nnested: true\n").succeeds()
	locked("version: 1\n", "--nested").succeeds()
	l.shell(inner + "true").fails()
	l.nested("true").succeeds()
	locked("version: 1\n").fails()
}

func TestNoMountForgesAProgram(t *testing.T) {
	l := newLab(t).as(bob)
	const fetch = " -sS " + innerAPI
	other := l.copyOf(curl, "fake/usr/bin/curl")
	l.setRules(allow("host: api.example.com, port: 443", curl))
	l.nested(inner + curl + fetch).succeeds()
	l.nested(inner + "--tmpfs /mnt --ro-bind /usr/bin /mnt/bin " + curl + fetch).succeeds()
	l.nested(inner+"--ro-bind "+other+" "+curl+" "+curl+fetch).fails().says("for "+bwrap, "tried by "+curl+" in an inner sandbox")
	l.nested(inner + "--ro-bind fake/usr/bin /usr/bin " + curl + fetch).fails().says("tried by " + curl)

	l.setRules(allow("host: api.example.com, port: 443", bwrap))
	l.nested(inner + "--ro-bind " + other + " " + curl + " " + curl + fetch).succeeds()
}

func TestNoMountForgesAScript(t *testing.T) {
	l := newLab(t).as(bob)
	fetch := curl + " -sS " + innerAPI + "; exit $?\n"
	tool := l.file("bin/tool", "#!/bin/sh\n"+fetch)
	fake := l.file("fake", "#!/bin/sh\numount -l "+tool+"\n"+fetch)
	l.setRules(allow("host: api.example.com, port: 443", tool))
	l.nested(inner + tool).succeeds()
	l.nested(inner + "bin/tool").succeeds()
	l.nested(inner + "--ro-bind " + fake + " " + tool + " " + tool).fails().says("denied api.example.com")
	l.nested(fmt.Sprintf("unshare -Urm sh -c 'mount --bind %s %s && %[2]s'", fake, tool)).fails().says("denied api.example.com")
	l.nested(inner + "--ro-bind " + l.copyOf("/bin/sh", "shell") + " " + must(filepath.EvalSymlinks("/bin/sh")) + " " + tool).fails().says("denied api.example.com")
}

func TestAnInnerNetworkWorksAndLeadsNowhere(t *testing.T) {
	l := newLab(t).as(bob)
	host, outer, p := l.hostProbe(), l.probe("--nested"), l.innerProbe("--unshare-net")
	p.gets("server = create_server(('127.0.0.1', 53000)); create_connection(('127.0.0.1', 53000)).close()", "ok")
	p.gets(fmt.Sprintf("create_connection((%q, 443))", publicIP), "ENETUNREACH")
	outer.gets("create_connection(('127.0.0.1', 53000))", "ECONNREFUSED")
	l.nested(`python3 -c "import socket, subprocess, sys
server = socket.create_server('/tmp/bridge', family=socket.AF_UNIX)
subprocess.check_call(sys.argv[1:])" ` + inner + `--unshare-net python3 -c "import socket; socket.socket(socket.AF_UNIX).connect('/tmp/bridge')"`).succeeds()

	// A call in the inner network must not count as one from the host's server with that address.
	const udp = "def udp(port): s = socket(AF_INET, SOCK_DGRAM); s.bind(('127.0.0.1', port)); return s"
	for _, each := range []*probe{host, outer, p} {
		each.gets(udp, "ok")
	}
	host.gets("service = udp(53001)", "ok")
	p.gets("own = udp(53002); udp(53001).sendto(b'call', ('127.0.0.1', 53002)); assert own.recv(9) == b'call'", "ok")
	outer.gets("udp(53002).sendto(b'x', ('127.0.0.1', 53001))", "EPERM")
}

func TestTheRunsViewHoldsInAnInnerSandbox(t *testing.T) {
	l := newLab(t).withRepository()
	l.hostShell("mkdir ~/.aws; echo made-up | tee ~/.aws/credentials token")
	l.run("--hide", "token", "--", "true").succeeds()
	l.hostProbe().gets("server = create_server(os.path.abspath('service'), family=AF_UNIX)", "ok")
	l.innerProbe().gets("unix('service')", outOfReach...)
	l.nested(inner+"cat token ~/.aws/credentials; false").gives("").says("token", "for /usr/bin/cat")
	for _, attempt := range []string{
		"umount token", "umount -l .git/hooks", "mount --bind . /mnt", "mount -t overlay -o lowerdir=$PWD:/srv overlay /mnt",
		"mount -o remount,bind,rw .git/hooks", "mount -o remount,bind,rw /",
		"mount -t cgroup2 none /mnt && mkdir /mnt/own", "mount -t cgroup2 none /mnt && echo 1 > /mnt/cgroup.freeze",
		"mount -t proc proc /mnt && test -w /mnt/sys/kernel/core_pattern", "mount -t sysfs -o ro none /mnt && mount -o remount,bind,rw /mnt",
	} {
		l.nested(fmt.Sprintf("unshare -UrmpfnC sh -c 'echo in; %s'", attempt)).gives("in\n").fails()
	}
	l.nested(bwrap + " --unshare-user --ro-bind / / touch README").fails().omits("denied")
}

func TestARevokedShareEndsANestedRun(t *testing.T) {
	l := newLab(t).as(bob)
	l.hostShell("mkdir ~/.aws; echo made-up > ~/.aws/credentials")
	l.shell("cat ~/.aws/credentials").gives("")
	asked := l.proposal("credentials")
	l.approve(asked)
	p := l.innerProbe()
	p.gets(fmt.Sprintf("open(%q).read().strip()", l.userHome+"/.aws/credentials"), "made-up")
	l.reject(asked)
	p.end().exits(killed).says("credentials is no longer shared")
}

func TestWritesThroughAnInnerMountAreTheRuns(t *testing.T) {
	l := newLab(t).withRepository()
	l.hostShell("echo 'version: 1' > policy.yaml")
	p := l.innerProbe("--bind", l.directory, "/mnt")
	p.does("echo '# theirs' >> /mnt/policy.yaml; echo '{}' > /mnt/.mcp.json; git -C /mnt config core.fsmonitor $PLANT")
	l.hostShell("echo '# mine' >> policy.yaml")
	l.awaitUndone()
	p.end().says(".mcp.json")
	l.hostStartsNothing()
	l.call("policy", "set", l.name, "--policy", "policy.yaml").fails().says(changedByRun)
}

func TestWritesThroughAnInnerOverlayAreTheRuns(t *testing.T) {
	l := newLab(t).withRepository()
	l.hostShell("mkdir -p ci/upper ci/work; echo 'version: 1' > ci/upper/policy.yaml")
	p := l.probe("--nested")
	p.does(`unshare -Urm sh -ec "mount -t overlay -o lowerdir=/srv,upperdir=ci/upper,workdir=ci/work overlay /mnt; echo '# theirs' >> /mnt/policy.yaml"`)
	l.hostShell("echo '# mine' >> ci/upper/policy.yaml")
	p.end().succeeds()
	l.call("policy", "set", l.name, "--policy", "ci/upper/policy.yaml").fails().says(changedByRun)
}

func TestACallerFromTheNetworkIsAQuietDenial(t *testing.T) {
	l := newLab(t)
	p := l.probe("--fail-on-denial")
	p.gets("server = create_server(('0.0.0.0', 53003))", "ok")
	outside.inside(func() {
		_, err := net.DialTimeout("tcp", hostIP+":53003", 100*time.Millisecond)
		if !os.IsTimeout(err) {
			t.Errorf("the call gave %v", err)
		}
	})
	p.end().succeeds().omits("53003")
	l.call("denials", l.name).prints("0.0.0.0:53003", python, "a caller from the network")
	l.hasProposals(0)
}

func TestTheNoticeForTheSSHAgentNamesItsFlag(t *testing.T) {
	l := newLab(t)
	path := l.userHome + "/agent"
	l.hostProbe().gets(fmt.Sprintf("server = create_server(%q, family=AF_UNIX)", path), "ok")
	l.with("SSH_AUTH_SOCK="+path).run(python, "-c", fmt.Sprintf("import socket; socket.socket(socket.AF_UNIX).connect(%q)", path)).
		fails().says("that is your ssh agent", "--ssh-agent")
}
