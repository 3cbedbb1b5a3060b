package e2e

import (
	"strings"
	"testing"
)

// A screen is an interactive bash in a tmux of the test's own.
type screen struct{ *lab }

func (l *lab) screen() screen {
	l.Helper()
	s := screen{l.with("PS1=ready$ ", "OPENSHELL_NAME="+l.name)}
	s.tmux("-f", "/dev/null", "new-session", "-d", "-x", "80", "-y", "24", "bash --norc --noprofile")
	l.Cleanup(func() { s.tmux("kill-server") })
	s.await("ready$")
	return s
}

func (s screen) tmux(args ...string) string {
	s.Helper()
	return s.exec("/usr/bin/tmux", append([]string{"-u", "-S", s.directory + "/tmux"}, args...)...).succeeds().stdout
}

func (s screen) press(keys ...string) { s.tmux(append([]string{"send-keys"}, keys...)...) }

func (s screen) enter(line string) {
	s.press("-l", line)
	s.press("Enter")
}

func (s screen) text() string { return s.tmux("capture-pane", "-p", "-J") }

func (s screen) await(parts ...string) {
	s.Helper()
	s.awaitThat(strings.Join(parts, " and "), func(shown string) bool { return holdsAll(shown, parts) })
}

func (s screen) awaitThat(what string, holds func(shown string) bool) {
	s.Helper()
	var shown string
	defer func() {
		if s.Failed() {
			s.Logf("the screen shows:\n%s", shown)
		}
	}()
	s.eventually(what+" on the screen", func() bool {
		shown = s.text()
		return holds(shown)
	})
}

func (s screen) awaitPrompt() {
	s.Helper()
	s.awaitThat("the prompt", func(shown string) bool { return strings.HasSuffix(strings.TrimSpace(shown), "ready$") })
}

func TestTheCommandHasTheTerminal(t *testing.T) {
	s := newLab(t).screen()
	s.enter(`openshell run -q -- bash -c 'trap "stty size" WINCH; stty size; while read -rp "say: " w; do echo "heard $w"; done'; echo "status $?"`)
	s.await("24 80\nsay:")
	s.enter("one")
	s.await("heard one")
	s.tmux("resize-window", "-x", "100", "-y", "30")
	s.enter("two")
	s.await("30 100", "heard two")
	s.press("C-d")
	s.await("status 0")

	s.enter("clear; openshell run -q -- sed s/^/got-/")
	s.enter("three")
	s.await("got-three")
	s.press("C-z")
	s.await("Stopped")
	s.enter("fg")
	s.enter("four")
	s.await("got-four")
	s.press("C-c")
	s.awaitPrompt()
	s.enter(`echo "status $? $(stty -a | grep -o ' icanon')"`)
	s.await("status 130  icanon")
}

func TestAPipelineKeepsItsKeyboard(t *testing.T) {
	s := newLab(t).screen()
	s.enter(`openshell run -q -- sh -c 'while echo on; do sleep .1; done' | { read -r first; read -rp "$first: " w </dev/tty; echo "heard $w"; }`)
	s.await("on:")
	s.enter("one")
	s.await("heard one")
	s.awaitPrompt()
	s.enter(`echo piped | openshell run -q -- bash -c 'read -rp "$(cat): " w </dev/tty; echo "heard $w"'`)
	s.await("piped:")
	s.enter("two")
	s.await("heard two")
}

func TestNoticesWaitWhileTheCommandDraws(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	s.enter(`openshell run -- bash -c 'stty raw -echo; curl -s https://a.example.com; echo drawn-$((1+1)); head -c1 >/dev/null; stty sane'`)
	s.await("drawn-2")
	l.eventually("the bell", func() bool { return s.tmux("display", "-p", "#{window_bell_flag}") == "1\n" })
	l.expect(!strings.Contains(s.text(), "denied"), "a notice broke into the screen:\n%s", s.text())
	s.press("q")
	s.await("denied a.example.com:443", "1 proposal")
}

func TestTheCommandCannotTypeIntoTheTerminal(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	script := l.file("type.py", "import fcntl, termios\nfor key in b'touch typed\\n': fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))")
	s.enter("openshell run -q -- python3 " + script + "; openshell run -q -- ls /dev/pts; echo done-$?")
	s.await("PermissionError", "0  ptmx\ndone-0")
}

func TestCtrlCStopsTheCallingScript(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	l.file("steps", "openshell run -q -- sh -c \"$1\"\necho went-on\n")
	for _, shell := range []string{"bash", "dash"} {
		s.enter("clear; " + shell + " steps 'echo step-$((1+1)); exec sleep 1000'")
		s.await("step-2")
		s.press("C-c")
		s.awaitPrompt()
		l.expect(!strings.Contains(s.text(), "went-on"), "%s went on:\n%s", shell, s.text())
	}
	// A command that deals with the key stops nothing, and neither does one that signals itself.
	s.enter(`clear; bash steps 'trap "exit 0" INT; echo step-$((1+2)); while sleep .05; do :; done'`)
	s.await("step-3")
	s.press("C-c")
	s.await("went-on")
	s.enter(`clear; dash steps 'kill -INT $$'; echo done-$?`)
	s.await("went-on\ndone-0")
}

func TestKeysTypedAheadAreLeftForTheNextReader(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	l.file("steps", `
		openshell run -q -- sh -c 'echo waiting; until [ -e go ]; do sleep .05; done; read -r a; echo "first $a"'
		read -r b; echo "second $b"
		head -n1 | sed 's/^/third /'`)
	s.enter("bash steps")
	s.await("waiting")
	s.enter("one")
	s.press("twx", "BSpace", "o", "Enter")
	s.enter("three")
	s.press("-l", "echo $((2*")
	s.await("$((2*")
	l.file("go", "")
	s.await("first one\nsecond two\nthird three\n", "ready$ echo $((2*")
	s.enter("21))")
	s.await("\n42\n")
}

func TestTheTerminalIsThereWithEveryStreamRedirected(t *testing.T) {
	s := newLab(t).screen()
	s.enter(`openshell run -q -- sh -c 'echo ask-$((1+1)) >/dev/tty; read -r w </dev/tty; echo "heard $w"' </dev/null >out 2>&1; cat out`)
	s.await("ask-2")
	s.enter("one")
	s.await("heard one")
	s.enter(`clear; echo "got $(openshell run -q -- sh -c 'echo ask-$((1+2)) >&3; read -r w; echo $w' 3>&2)"`)
	s.await("ask-3")
	s.enter("two")
	s.await("got two")
}
