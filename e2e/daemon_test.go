package e2e

import (
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// signalDaemon waits for the daemon's end.
func (l *lab) signalDaemon(signal syscall.Signal) {
	l.Helper()
	pid := l.status().PID
	l.expect(pid > 0, "no daemon is running")
	process := must(unix.PidfdOpen(pid, 0))
	defer unix.Close(process)
	check(unix.PidfdSendSignal(process, signal, nil, 0))
	l.eventually("the daemon's end", func() bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, 0)
		return ready == 1
	})
}

// serve starts one half of the daemon.
func (l *lab) serve(half string, flags ...string) *exec.Cmd {
	l.Helper()
	cmd := l.background(l.command(l.Context(), daemonProgram, append([]string{half, "serve", "--metrics", "off"}, flags...)...))
	l.eventually("the "+half, func() bool {
		status := l.statusWhileStarting()
		return map[string]bool{"gateway": status.Gateway.Running, "agent": status.Agent.GatewayConnected}[half]
	})
	return cmd
}

func kill(cmd *exec.Cmd) {
	check(cmd.Process.Kill())
	_ = cmd.Wait()
}

func (l *lab) leavesNothing() {
	l.Helper()
	_, err := os.Stat(string(l.cgroup()))
	l.expect(os.IsNotExist(err), "the cgroup is still there")
	l.expect(!strings.Contains(string(must(os.ReadFile("/proc/self/mounts"))), l.home), "the pins are still mounted")
}

func TestUpStatusAndDown(t *testing.T) {
	l := newBareLab(t)
	l.call("status").exits(1).says("no daemon is running")
	l.up("--policy-poll-interval-secs", "3")
	l.call("up", "--detach", "--resolve-denied", "all").succeeds().prints("running already").says(`resolve-denied "internal", not "all"`)
	l.call("up").exits(1).says("running already")
	l.with("OPENSHELL_POLICY_POLL_INTERVAL_SECS=4").run("true").says(`policy-poll-interval-secs "3", not "4"`)
	l.run("true").omits("warning")
	l.curl("https://a.example.com")
	p := l.probe()
	l.call("status").prints("Gateway:", "running", l.name, "policy-poll-interval-secs")
	l.call("down").succeeds().prints("ended 1 running command")
	p.end().exits(125).says("ended from outside")
	l.leavesNothing()
	l.call("status", "-o", "json").exits(1).prints(`"pid": 0`)
	l.up().proposal("a.example.com")
	l.signalDaemon(syscall.SIGTERM)
	l.leavesNothing()
}

func TestUpSaysWhyItCannotStart(t *testing.T) {
	l := newBareLab(t)
	busy := must(net.Listen("tcp", "127.0.0.1:9464"))
	defer busy.Close()
	l.call("up", "--detach", "--metrics", "127.0.0.1:9464").exits(1).says("serve metrics", "in use")
	l.call("up", "--detach", "--database", "postgres://u:hunter2@127.0.0.1:1/db").exits(1).says("did not start").omits("hunter2")
	l.call("up", "--detach", "--database", l.file("notes.txt", strings.Repeat("not a database\n", 99))).exits(1).says("notes.txt")
	l.with("OPENSHELL_DENIAL_FLUSH_INTERVAL_SECS=0").call("up", "--detach").exits(2).says("OPENSHELL_DENIAL_FLUSH_INTERVAL_SECS", "seconds")
	l.as(bob).call("up").exits(1).says("sudo")
	l.call("up", "--detach").succeeds().says("is busy")
}

func TestRepeatsAreSubmittedOnTheInterval(t *testing.T) {
	for interval, hits := range map[string]string{"0.1": "x3", "3600": "x1"} {
		l := newBareLab(t).with("OPENSHELL_DENIAL_FLUSH_INTERVAL_SECS=" + interval).up()
		p := l.probe()
		p.gets("tcp('a.example.com')", "EPERM")
		l.proposal("x1")
		p.gets("outcome(tcp, 'a.example.com') + outcome(tcp, 'a.example.com')", "EPERMEPERM")
		l.expect(l.metric("openshell_denials_total") == 3, "the metric is behind")
		l.proposal(hits)
		p.end()
		l.proposal("x3")
		l.call("down")
	}
}

func TestThePollFindsAChangeThatWasNotPushed(t *testing.T) {
	l := newBareLab(t).up("--policy-poll-interval-secs", "0.1")
	p := l.probe()
	p.gets("tcp('a.example.com')", "EPERM")
	proposal := l.proposal()
	// A second gateway on the same file tells the first one's watchers nothing.
	second := *l
	second.home += "2"
	second.serve("gateway", "--database", l.home+"/data/openshell.db")
	second.approve(proposal)
	l.eventually("the poll", func() bool { return p.try("ping(tcp('a.example.com'))") == "x" })
}

func TestANewAgentTakesOver(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			l := newBareLab(t).with("OPENSHELL_DENIAL_FLUSH_INTERVAL_SECS=0.1").up()
			l.setRules(allow("host: a.example.com, port: 7777", python))
			p, stranger := l.probe(), l.hostProbe()
			p.gets("allowed, denied = gethostbyname('a.example.com'), gethostbyname('b.example.com')", "ok")
			p.gets("tcp(denied)", "EPERM")
			l.proposal("x1")
			p.gets("ping(tcp(allowed))", "x")
			oldPort := strings.Split(l.status().Agent.ProxyAddress, ":")[1]

			l.signalDaemon(signal)
			outside.reset()
			p.awaitNotice("the daemon has stopped")
			stranger.gets("squatter = create_server(('127.0.0.1', "+oldPort+"))", "ok")
			p.gets("[outcome(tcp, to) for to in (denied, denied, '"+publicIP+"', allowed)] + [outcome(proxy)]", "['EPERM', 'EPERM', 'EPERM', 'ECONNREFUSED', 'ECONNREFUSED']")
			l.unreached("")

			l.up()
			p.gets("ping(tcp(allowed)) + ping(tunnel('a.example.com:7777'))", "xx")
			l.approve(l.proposal("b.example.com", "x3"))
			p.gets("ping(tcp(denied))", "x")
			p.end().succeeds().says("1 proposal")
			l.proposal(publicIP, "x1")
			l.awaitNoRuns()
		})
	}
}

func TestWhatEndedWhileNoAgentRanIsStillProposed(t *testing.T) {
	l := newBareLab(t).up()
	ended, left := l.probe(), l.probe()
	l.signalDaemon(syscall.SIGKILL)
	ended.gets("tcp('"+publicIP+"')", "EPERM")
	ended.end().succeeds().says("may not be stored yet")
	l.up().proposal(publicIP, "x1")
	l.signalDaemon(syscall.SIGKILL)
	l.call("down").succeeds().prints("ended 1 running command")
	left.end().exits(125)
	l.leavesNothing()
}

func TestTheLastPolicyHoldsWhileTheGatewayIsAway(t *testing.T) {
	l := newBareLab(t).with("OPENSHELL_DENIAL_FLUSH_INTERVAL_SECS=0.1")
	gateway := l.serve("gateway")
	agent := l.serve("agent")
	l.setRules(allow("host: a.example.com, port: 7777", python))
	p := l.probe()
	kill(gateway)
	l.eventually("the agent to notice", func() bool { return !l.status().Agent.GatewayConnected })
	l.run("true").exits(125).says("its gateway is not")
	const attempts = "ping(tcp('a.example.com')) + ' ' + str({outcome(tcp, 'b.example.com') for _ in range(50)})"
	p.gets(attempts, "x {'EPERM'}")

	kill(agent)
	l.background(l.command(l.Context(), daemonProgram, "agent", "serve"))
	l.eventually("the next agent", func() bool { return l.statusWhileStarting().Agent.Running })
	p.gets(attempts, "x {'EPERM'}")
	l.serve("gateway")
	l.approve(l.proposal("b.example.com", "x100"))
	l.eventually("the push", func() bool { return p.try("ping(tcp('b.example.com'))") == "x" })
	p.end()
	l.call("down").succeeds()
}

func TestABadPolicyLeavesTheLastOneInForce(t *testing.T) {
	l := newLab(t)
	good := policyText(allow("host: a.example.com, port: 7777", python))
	l.setPolicy(good)
	p := l.probe()
	p.gets("open_one = tcp('a.example.com')", "ok")
	for _, content := range []string{"", "\n# nothing\n", good[:len(good)-20]} {
		l.call("policy", "set", l.name, "--policy", l.file("bad.yaml", content)).exits(1).says("bad.yaml")
	}
	p.gets("ping(open_one) + ping(tcp('a.example.com'))", "xx")
	p.end()
}
