package e2e

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestASandboxAtItsLimitStarvesNoOther(t *testing.T) {
	l := newLab(t)
	l.beside().setRules(allow("host: a.example.com, port: 7777", python))
	greedy, modest := l.probe(), l.beside().probe()
	greedy.gets("resource.setrlimit(resource.RLIMIT_NOFILE, (4300, 4300)); held = []", "ok")
	l.eventually("more than the limit of connections", func() bool {
		return greedy.try("([outcome(lambda: held.append(proxy())) for _ in range(100)], len(held) >= 4200)[1]") == "True"
	})
	l.eventually("connections to be shed", func() bool { return l.metric("openshell_shed_events_total", `"connection"`) > 0 })
	modest.gets("ping(tcp('a.example.com')) + ping(tunnel('a.example.com:7777'))", "xx")
	greedy.gets("held.clear()", "ok")
	l.eventually("room again", func() bool { return greedy.try("tunnel('a.example.com:7777')") == "EPERM" })
	greedy.end().says("too many connections")
}

func TestAFloodOfNamesAndDenialsIsBoundedAndCounted(t *testing.T) {
	l := newBareLab(t).up("--stand-in-range", "198.18.0.0/24")
	l.beside().setRules(allow("host: a.example.com, port: 7777", python))
	flood, modest := l.probe(), l.beside().probe()
	modest.gets("kept = gethostbyname('a.example.com')", "ok")
	flood.gets("len({gethostbyname(f'n{i}.example.com') for i in range(400)}) <= 254", "True")
	l.expect(l.metric("openshell_shed_events_total", `"name"`) == 400-128, "the names that went were not counted")
	flood.start(fmt.Sprintf("{outcome(udp().sendto, b'x', (%q, 1000 + i %% 5000)) for i in range(20000)}", publicIP))
	modest.gets("ping(tcp(kept))", "x")
	l.expect(flood.answer() == "{'EPERM'}", "a datagram was let through")
	l.expect(l.metric("openshell_denials_total") == 20000, "counted %d denials", l.metric("openshell_denials_total"))
	flood.gets("{outcome(tcp, '"+publicIP+"', 1000 + i) for i in range(1100)}", "{'EPERM'}")
	flood.end().says("had no notice")
	l.call("denials", l.name).says("not kept")
}

func TestTheAgentAcceptsAgainAfterRunningOutOfDescriptors(t *testing.T) {
	l := newBareLab(t).up()
	l.setRules(allow("host: a.example.com, port: 7777", python))
	p, pid := l.probe(), l.status().PID
	p.gets("to = gethostbyname('a.example.com')", "ok")
	var limit unix.Rlimit
	check(unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &limit))
	check(unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}, nil))
	open := len(must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))))
	p.gets("waiting = proxy(); waiting.settimeout(0.2)", "ok")
	p.gets(`waiting.send(b'CONNECT a.example.com:7777 HTTP/1.1\r\n\r\n') and waiting.recv(1)`, "TimeoutError")
	l.expect(len(must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))) <= open, "the agent had descriptors after all")
	check(unix.Prlimit(pid, unix.RLIMIT_NOFILE, &limit, nil))
	p.gets("waiting.settimeout(60)", "ok")
	p.gets("waiting.recv(12).decode() + ping(tcp(to))", "HTTP/1.1 200x")
}
