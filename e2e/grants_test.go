package e2e

import (
	"fmt"
	"os"
	"testing"
)

func TestAConnectionIsHeldToItsName(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, ports: [80, 443]", curl, python))
	for _, how := range [][]string{{"--proxytunnel"}, {"--noproxy", "*"}} {
		other := append([]string{"--connect-to", "::a.example.com:"}, how...)
		l.curl(append(other, "https://other.example.com/")...).fails().says("names another host, other.example.com")
		l.curl(append(other, "http://other.example.com/")...).prints("request_authority_mismatch")
		l.curl(append(other, "--http2-prior-knowledge", "http://other.example.com/")...).fails()
		l.curl(append(how, "https://A.example.com/", "http://a.example.com.:80/")...).gives("okok")
	}
	p := l.probe()
	p.gets(`c = tcp('a.example.com', 80); c.sendall(b'GET /1 HTTP/1.1\r\nHost: a.example.com\r\n\r\n'); c.recv(999)`, "ok")
	p.hears(`say(c, b'GET /2 HTTP/1.1\r\nHost: other.example.com\r\n\r\n')`, "403")
	p.gets(`ssl._create_unverified_context().wrap_socket(tcp('a.example.com', 443)).version()`, "TLSv1.3")
	l.unreached("other")
	l.hasProposals(0)
}

func TestASplitClientHelloIsStillChecked(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 443", python))
	p := l.probe()
	p.gets(`def split(name): c = tcp('a.example.com', 443); c.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1); [c.send(bytes([22, 3, 1, 0, 1, b])) for b in hello(name)[5:]]; return c.recv(1)[0]`, "ok")
	const alert, handshake = "21", "22"
	p.gets("split('a.example.com')", handshake)
	p.gets("split('other.example.com')", alert)
	l.unreached("other")
}

func TestAServerThatSpeaksFirstIsHeard(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: mail.example.com, port: 2525", python))
	p := l.probe()
	p.gets("c = tcp('mail.example.com', 2525)", "ok")
	p.gets("c.recv(9).decode()", "220 ready")
	p.hears(`say(c, b'EHLO other.example.com\r\n')`, "EHLO other.example.com")
}

const callScript = "exec 3<>/dev/tcp/a.example.com/7777 && echo reached >&3 && head -1 <&3"

func TestARuleMayNameAScript(t *testing.T) {
	l := newLab(t)
	named, other := l.file("named", "#!/usr/bin/env bash\n"+callScript), l.file("other", "#!/bin/bash\n"+callScript)
	l.setRules(allow("host: a.example.com, port: 7777", named))
	l.run(named).gives("reached\n")
	l.run("./named").gives("reached\n")
	l.run(other).gives("")
	l.run(other, named).gives("")
	l.shell("exec -a " + named + " bash -c '" + callScript + "' " + named).gives("")
}

func TestALinkWorksFromWhenItAppearsAndNeverMoves(t *testing.T) {
	l := newLab(t)
	link, first, second := l.directory+"/link", l.copyOf(bash, "first"), l.copyOf(bash, "second")
	l.setRules(allow("host: a.example.com, port: 7777", link))
	p := l.probe()
	call := func(program string) string {
		return fmt.Sprintf("subprocess.run([%q, '-c', %q], capture_output=True).stdout.count(b'reached')", program, callScript)
	}
	p.gets(call(first), "0")
	check(os.Symlink(first, link))
	p.gets(call(link), "1")
	p.gets(fmt.Sprintf("os.remove(%q); os.symlink(%q, %[1]q)", link, second), "ok")
	p.gets(call(link), "0")
	p.awaitNotice("for " + second)
}

func TestAnInheritedGrantEndsWithTheParent(t *testing.T) {
	l := newLab(t)
	parent := l.copyOf(bash, "parent")
	l.setRules(allow("host: a.example.com, port: 7777", parent))
	child := l.file("child.sh", "("+callScript+"); echo >first; read <orphaned; ("+callScript+") 2>/dev/null; echo >second")
	l.shell("mkfifo first orphaned second; " + parent + " -c 'bash " + child + " & read <first'; echo >orphaned; read <second").gives("reached\n")
	got := l.proposal(bash)
	l.expect(len(got.Ancestors) == 1, "the orphan's subshell has the ancestors %q", got.Ancestors)
}

func TestARevokeCutsItsOwnConnectionsOnly(t *testing.T) {
	l := newLab(t)
	p := l.probe()
	p.gets("[outcome(tcp, host + '.example.com') for host in 'ab']", "['EPERM', 'EPERM']")
	revoked := l.proposal("a.example.com")
	l.approve(revoked)
	l.approve(l.proposal("b.example.com"))
	p.gets("all = [tcp('a.example.com'), tunnel('a.example.com:7777'), tcp('b.example.com'), tunnel('b.example.com:7777')]", "ok")
	p.gets("''.join(map(ping, all))", "xxxx")
	l.reject(revoked)
	// With no wait: the resets have arrived by the time that reject returns.
	p.gets("[c.getsockopt(SOL_SOCKET, SO_ERROR) == errno.ECONNRESET for c in all]", "[True, True, False, False]")
	p.gets("''.join(map(ping, all[2:]))", "xx")
}

func TestSandboxesShareNothing(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 7777", python))
	ours, sibling, theirs := l.probe(), l.probe(), l.beside().probe()
	synthetic := ours.try("gethostbyname('a.example.com')")
	ours.gets("server = create_server(('127.0.0.1', 7301)); ping(tcp('a.example.com'))", "ok")
	sibling.gets("tcp('127.0.0.1', 7301)", "ok")
	theirs.gets("tcp('127.0.0.1', 7301)", "EPERM")
	theirs.gets("gethostbyaddr('"+synthetic+"')", "EPERM", "herror") // h_errno 1 is "host not found"
	theirs.gets("tcp('"+synthetic+"')", "EPERM")
	theirs.gets("tcp('a.example.com')", "EPERM")
	theirs.gets("tunnel('localhost:7301')", "EPERM")
	sibling.gets("tunnel('localhost:7301')", "ok")
}
