package e2e

import (
	"strings"
	"testing"
)

type listedRun struct {
	Sandbox, Command, Mode string
	UID                    uint32
	Denials                int
	Held                   int `json:"held_connections"`
}

func (l *lab) ps() []listedRun {
	l.Helper()
	return decoded[struct{ Runs []listedRun }](l.call("ps", "-o", "json").succeeds()).Runs
}

func TestPsListsTheRunningCommands(t *testing.T) {
	l := newBareLab(t).up()
	l.call("ps").succeeds().gives("").says("no command")
	p := l.probe("--ask=1h", "--expect-denied", "quiet.example.com")
	p.gets(`__import__('ctypes').CDLL(None).prctl(15, b'a\x1b[2Jb') + 1`, "1")
	p.gets("tunnel('quiet.example.com:7777')", "EPERM")
	p.gets("held = [tcp('a.example.com') for _ in range(2)]", "ok")
	l.proposal("a.example.com", "held=2;")
	want := listedRun{Sandbox: l.name, Command: `a\x1b[2Jb`, Mode: "ask", Denials: 1, Held: 2}
	runs := l.ps()
	l.expect(len(runs) == 1 && runs[0] == want, "got %+v, want %+v", runs, want)
	table := l.call("ps").prints("SANDBOX", l.name, "root", "ask", want.Command).stdout
	l.expect(!strings.Contains(table, "\x1b"), "the table has an escape: %q", table)
	l.expect(len(l.as(bob).ps()) == 0, "a user sees root's run")
	own := l.as(bob).beside().probe()
	own.gets("1", "1")
	runs = l.as(bob).ps()
	l.expect(len(runs) == 1 && runs[0].UID == bob && runs[0].Mode == "enforce" && len(l.ps()) == 2, "a user sees %+v", runs)
	own.end()
	p.end()
	l.expect(len(l.ps()) == 0, "a run that has ended is listed")
}

func TestTheCommandKnowsItsSandbox(t *testing.T) {
	l := newLab(t)
	l.with("OPENSHELL_SANDBOX_NAME=stale").shell("echo $OPENSHELL_SANDBOX_NAME").gives(l.name + "\n")
}
