package e2e

import (
	"regexp"
	"strings"
	"syscall"
	"testing"
)

func (s screen) awaitLine(pattern string) {
	s.Helper()
	s.awaitThat(pattern, regexp.MustCompile("(?m)"+pattern).MatchString)
}

func (s screen) openRules(command string) {
	s.Helper()
	s.enter(command + " " + s.name)
	s.await("› Proposals")
}

func TestTermReviewsByKey(t *testing.T) {
	l := newBareLab(t).up()
	l.shell("curl -s https://a.example.com; true")
	s := l.screen()
	s.enter("openshell term; echo status-$?")
	s.await(l.name+" › Proposals", "> pending")
	s.press("s")
	s.await("Sandboxes", l.name)
	s.press("Enter")
	s.await("Overview", "1 pending")
	s.press("r")
	s.awaitLine(`^> pending +a.example.com:443 +curl +1 +\d+s ago +\d+s ago`)
	s.awaitLine(`^a approve  e everywhere  x reject  A approve all .* q quit`)
	s.press("Enter")
	s.await(curl, "Ancestors", bash, "Rationale", "host: a.example.com")
	s.press("Escape")
	s.await("ACCESS")

	l.curl("https://db.internal")
	s.awaitLine(`^  pending +! db.internal:443.*\n> pending +a.example.com`)
	s.press("a")
	s.await("approved a.example.com:443")
	s.awaitLine(`^e everywhere  x revoke  A approve all`)
	l.curl("https://a.example.com").gives("ok")
	s.press("x")
	s.awaitLine(`^> rejected +a.example.com(.*\n)+a approve  e everywhere  A`)
	l.curl("https://a.example.com").fails()

	s.press("A")
	s.await("Approve all 1 pending proposal, 1 with security notes?", "private")
	s.press("n", "A")
	l.curl("https://late.example.com")
	s.await("2 pending", "Approve all 1 pending proposal")
	s.press("y")
	l.proposal("approved db.internal")
	l.proposal("pending late.example.com")

	for key, want := range map[string]string{"p": "host: db.internal", "h": "revoked", "l": "no rule"} {
		s.press(key)
		s.await(want)
	}
	s.press("r")
	s.await("1 of 3")
	s.press("/", "q", "BSpace", "l", "a", "t", "e", "Enter")
	s.await("1 of 1", "> pending")
	s.press("?")
	s.await("revoke an approved one")
	s.press("q")
	s.await("status-0")
}

func TestTermAnswersAHeldConnectionAfterTheGatewayReturns(t *testing.T) {
	l := newBareLab(t).up()
	p, s := l.probe("--ask"), l.screen()
	s.openRules("openshell term")
	s.await("Nothing has been proposed")
	l.signalDaemon(syscall.SIGTERM)
	s.await("gateway is gone")
	l.up()
	p.start("ping(tunnel('a.example.com:7777'))")
	s.await("> HELD 1")
	l.expect(!strings.Contains(s.text(), "gone"), "the gateway is back:\n%s", s.text())
	s.press("a")
	l.expect(p.answer() == "x", "the held connection failed")
	l.call("sandbox", "delete", l.name).succeeds()
	s.await("has been deleted", "no sandbox yet")
}

func TestTermApprovesOnlyWhatItShowed(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com")
	s := l.screen()
	s.openRules("openshell term")
	s.await("> pending")
	l.call("rule", "edit", l.name, "--chunk-id", l.proposal().ID, "--rule", l.file("rule.yaml", "{"+allow("host: '*.example.com', port: 443", curl)+"}")).succeeds()
	s.await("*.example.com:443")
	s.press("a")
	s.await("Not approved", "host: '*.example.com'")
	l.proposal("pending")
	s.press("a")
	l.proposal("approved")
}

func TestTermInspects(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com")
	s := l.screen()
	s.openRules("openshell term")
	s.await("> pending")
	s.press("i")
	s.await("> auditing")
	l.curl("https://a.example.com/v1/items").gives("ok")
	s.await("1 pending")
	s.press("k")
	s.await("> pending    /", "only GET /v1/items")
}

func TestTermsColours(t *testing.T) {
	l := newLab(t)
	l.run(l.copyOf(curl, "c\x1b[31m\nurl"), "-s", "https://db.internal")
	s, seen := l.screen(), map[string]string{}
	for _, command := range []string{"NO_COLOR=1 openshell term", "openshell term --theme dark", "OPENSHELL_THEME=light openshell term"} {
		s.openRules(command)
		s.await("> pending", "!", `[31m\nurl`)
		colours := strings.Join(regexp.MustCompile(`\x1b\[(38;5;\d+|3[0-7]|9[0-7])m`).FindAllString(s.tmux("capture-pane", "-p", "-e"), 1), "")
		l.expect((colours == "") == strings.HasPrefix(command, "NO_COLOR") && seen[colours] == "", "%s has the colour %q, like %q", command, colours, seen[colours])
		seen[colours] = command
		s.press("q")
		s.awaitPrompt()
	}
}

func TestTheInboxDecidesAcrossSandboxes(t *testing.T) {
	l := newBareLab(t).up()
	other := l.beside()
	p := other.probe("--ask")
	p.start("ping(tunnel('held.example.com:7777'))")
	other.proposal("held=1;")
	l.curl("https://a.example.com")
	s := l.in("elsewhere").screen()
	for _, command := range []string{"cd /; openshell term", "cd " + l.directory + "; openshell term --all"} {
		s.enter(command)
		s.awaitLine(`^> HELD 1 .*held.example.com:7777 .* lab\d+-o.*\n  pending +a.example.com:443 +curl +` + l.name + ` `)
		s.press("q")
		s.awaitPrompt()
	}
	s.enter("openshell term " + l.name)
	s.await("› Proposals")
	s.press("w")
	s.await("Inbox", "2 pending", "> HELD 1")
	s.press("a")
	l.expect(p.answer() == "x", "the held connection failed")
	s.await("> approved")
	s.press("j", "Enter")
	s.await("Proposal in " + l.name + " ")
	s.press("G")
	s.await("not how safe it is")
	s.press("e")
	s.await("> everywhere")
	other.curl("https://a.example.com").gives("ok")
}
