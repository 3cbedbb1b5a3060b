package e2e

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/creack/pty"
)

// readingTime is longer than a prompt takes no answer for. Nothing on the screen says when that is over.
const readingTime = 1200 * time.Millisecond

func (s screen) answer(question, key string) {
	s.Helper()
	s.awaitThat("the question "+question, func(shown string) bool {
		lines := strings.Split(strings.TrimSpace(shown), "\n")
		last := lines[len(lines)-1]
		return strings.Contains(last, question) && (strings.HasSuffix(last, "[n]o:") || strings.HasSuffix(last, "[y/N]"))
	})
	time.Sleep(readingTime)
	s.press(key)
}

func TestEachAnswerInPlace(t *testing.T) {
	l := newBareLab(t).up()
	s := l.screen()
	l.file("steps", `for host in a b b c d; do curl -s https://$host.example.com >/dev/null; echo "$host=$?" >>log; done`)
	s.enter("openshell run --ask -- bash steps; echo status-$?")
	s.await(curl + " wants a.example.com:443")
	s.answer("a.example.com:443", "y")
	s.answer("b.example.com:443", "o")
	s.answer("c.example.com:443", "e")
	s.answer("d.example.com:443", "n")
	s.await("status-0")
	l.exec("/bin/cat", "log").gives("a=0\nb=0\nb=0\nc=0\nd=56\n")
	l.proposal("approved a.example.com")
	l.proposal("pending b.example.com")
	l.proposal("rejected d.example.com")
	l.curl("https://b.example.com").fails()
	l.beside().curl("https://c.example.com").gives("ok")
	l.beside().curl("https://a.example.com").fails()
}

func TestAnAnswerForOneRunIsCutByARejection(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	l.file("client.py", `import socket
c = socket.create_connection(("a.example.com", 7777)); c.send(b"x"); print("got", c.recv(1))
try: c.recv(1)
except OSError: print("it was", "cut")`)
	s.enter("openshell run --ask -- python3 client.py")
	s.answer("a.example.com:7777", "o")
	s.await("got b'x'")
	l.probe().gets("tcp('a.example.com')", "EPERM")
	l.reject(l.proposal("pending"))
	s.await("it was cut")
}

func TestAPromptMakesWayAndPassesOtherKeysOn(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	l.file("steps", `curl -s https://a.example.com & until [ -e go ]; do sleep .05; done
		echo hidden-$((1+1)); touch written; curl -s https://b.example.com; wait; read -r line; echo "heard $line"`)
	s.enter("openshell run --ask -- bash steps")
	s.await("Allow a.example.com:443?")
	l.file("go", "")
	l.proposal("b.example.com", "held=1;")
	l.expect(!strings.Contains(s.text(), "hidden-2"), "the command wrote over the prompt:\n%s", s.text())
	time.Sleep(readingTime)
	s.enter("yes and no")
	s.enter("echo left-$((1+2))")
	l.approve(l.proposal("pending a.example.com"))
	s.await("no longer open", "hidden-2", "Allow b.example.com:443?")
	s.answer("b.example.com:443", "n")
	s.await("heard yes and no", "left-3")
	l.proposal("rejected b.example.com")
}

func TestAPipelineIsAskedAndTheBackgroundIsNot(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	s.enter("echo in | openshell run --ask -- curl -s https://a.example.com 2>/dev/null | tr a-z A-Z; echo")
	s.await("Allow a.example.com:443?")
	s.enter("echo kept-$((1+1))")
	s.answer("a.example.com:443", "y")
	s.await("OK", "kept-2")
	s.enter("clear; openshell run --ask -- curl -s https://b.example.com &")
	s.await("holding b.example.com:443")
	s.enter("echo mine-$((1+1))")
	s.await("mine-2")
	l.expect(!strings.Contains(s.text(), "Allow"), "a job in the background asks:\n%s", s.text())
	l.reject(l.proposal("held=1;"))
}

func TestJobControlWorksAtAPrompt(t *testing.T) {
	s := newLab(t).screen()
	for i, tail := range []string{"", " | cat"} {
		host := fmt.Sprintf("h%d.example.com", i)
		s.enter("clear; openshell run --ask -- curl -s https://" + host + tail)
		s.await("Allow " + host)
		s.press("C-z")
		s.await("Stopped")
		s.awaitPrompt()
		s.enter("clear; fg")
		s.awaitThat("the question again", func(shown string) bool {
			return strings.Contains(shown, "Allow") && !strings.Contains(shown, "Stopped")
		})
		s.press("C-c")
		s.awaitPrompt()
		s.enter(`clear; stty -a | grep -ow -e '-\?icanon' -e '-\?echo' | xargs`)
		s.await("icanon echo")
		s.expect(!strings.Contains(s.text(), "-icanon echo"), "the terminal stays raw")
	}
}

const fullScreenProgram = `import os, signal, subprocess, sys, tty
tty.setraw(0)
def draw(*_): os.write(1, b"\x1b[2J\x1b[Hdrawn at %d" % os.get_terminal_size().columns)
signal.signal(signal.SIGWINCH, draw)
os.write(1, b"\x1b[?1049h\x1b[?1000h\x1b[?2004h\x1b[>1u\x1b[>4;2m\x1b[?25l"); draw()
got = subprocess.run(["curl", "-s", "https://a.example.com"], capture_output=True).stdout
keys = b""
while not keys.endswith(b"!"): keys += os.read(0, 99)
os.write(1, b"\x1b[<u\x1b[?1000l\x1b[?1049l" + repr((got, keys)).encode() + b"\r\n")`

func TestTheReviewOpensOverAFullScreenProgram(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	s.enter("openshell run --ask -- python3 " + l.file("draw.py", fullScreenProgram))
	s.await("drawn at 80")
	l.proposal("held=1;")
	l.eventually("the bell", func() bool { return s.tmux("display", "-p", "#{window_bell_flag}") == "1\n" })
	time.Sleep(readingTime)
	s.press("y", "C-]")
	s.await("Proposals", "> HELD 1")
	l.expect(s.tmux("display", "-p", "#{mouse_any_flag}") == "0\n", "the review has the program's mouse")
	s.press("a")
	s.await("> approved")
	s.press("q")
	s.await("drawn at 80")
	l.eventually("the program's modes", func() bool {
		return s.tmux("display", "-p", "#{alternate_on} #{mouse_any_flag} #{cursor_flag}") == "1 1 0\n"
	})
	s.press("C-]", "!")
	s.await(`(b'ok', b'y\x1d!')`)
}

func TestAFailedRunOffersTheReview(t *testing.T) {
	l := newLab(t)
	s := l.screen()
	const failing = "openshell run -- curl -s https://a.example.com; echo status-$?"
	for _, key := range []string{"n", "Enter", "C-c"} {
		s.enter("clear; " + failing)
		s.answer("review 1 proposal now?", key)
		s.await("status-56")
	}
	s.enter("clear; " + failing)
	s.await("review 1 proposal now?")
	time.Sleep(readingTime)
	s.enter("yes no-$((1+1)) | head -n1")
	s.await("status-56", "\nno-2\n")

	for _, command := range []string{"CI=1 " + failing, "OPENSHELL_QUIET=1 " + failing, "true | " + failing, failing + "\necho ahead-$((1+1))"} {
		s.enter("clear")
		s.awaitThat("a clear screen", func(shown string) bool { return strings.TrimSpace(shown) == "ready$" })
		s.enter(command)
		s.await("status-56")
		l.expect(!strings.Contains(s.text(), "now?"), "it offered the review:\n%s", s.text())
	}
	s.await("ahead-2")

	s.enter("clear; " + failing)
	s.answer("review 1 proposal now?", "y")
	s.await("Proposals", "> pending")
	s.press("a")
	l.proposal("approved")
	s.press("q")
	s.await("status-56")
	s.awaitPrompt()
}

func TestAnOfferThatNobodyAnswersEnds(t *testing.T) {
	l := newLab(t)
	check(os.MkdirAll(l.userHome+"/.aws", 0o755))
	check(os.WriteFile(l.userHome+"/.aws/credentials", []byte("made up"), 0o644))
	s := l.screen()
	s.enter("openshell run -- grep -q made ~/.aws/credentials; echo status-$?")
	s.await("review 1 proposal now?")
	s.awaitLine("^status-[12]")
}

// A playedTerminal is the far side of a real pty, which replies to queries as it is told.
type playedTerminal struct {
	*lab
	master *os.File
	mu     sync.Mutex
	shown  []byte
}

// play runs a command on a terminal that gives these replies, a byte at a time.
func (l *lab) play(replies map[string]string, args ...string) *playedTerminal {
	cmd := l.command(context.Background(), program, l.runArgs(args...)...)
	cmd.SysProcAttr.Setctty = true
	p := &playedTerminal{lab: l, master: must(pty.StartWithAttrs(cmd, &pty.Winsize{Rows: 24, Cols: 80}, cmd.SysProcAttr))}
	l.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		p.master.Close()
	})
	go func() {
		for b := make([]byte, 1); ; {
			if _, err := p.master.Read(b); err != nil {
				return
			}
			p.mu.Lock()
			p.shown = append(p.shown, b[0])
			shown := p.shown
			p.mu.Unlock()
			for query, reply := range replies {
				if bytes.HasSuffix(shown, []byte(query)) {
					p.reply(reply)
				}
			}
		}
	}()
	return p
}

// reply stalls where a reply has a |, as a slow link may.
func (p *playedTerminal) reply(reply string) {
	for i, part := range strings.Split(reply, "|") {
		if i > 0 {
			time.Sleep(700 * time.Millisecond)
		}
		_, _ = p.master.WriteString(part)
	}
}

func (p *playedTerminal) text() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return string(p.shown)
}

func (p *playedTerminal) await(parts ...string) {
	p.Helper()
	defer func() {
		if p.Failed() {
			p.Logf("the terminal was sent: %q", p.text())
		}
	}()
	p.eventually(strings.Join(parts, " and "), func() bool { return holdsAll(p.text(), parts) })
}

func TestTheTerminalsRepliesAreNoAnswer(t *testing.T) {
	l := newLab(t)
	replies := map[string]string{
		"\x1b[c": "\x1b[?62;4c", "\x1b[5n": "\x1b[0n", "\x1b[?1$p": "\x1b[?1;2$|y|", "\x05": "|y|", "\x1b[21t": "\x1b]l|y|\x1b\\",
	}
	// The queries are still on their way when the prompt begins, and the first two are like the barrier's.
	p := l.play(replies, "--ask", "--", bash, "-c", `printf '\e[c\e[5n\e[?1$p\5\e[21t\e[8m\e(0\e]10;#000\a\e]2;'; curl -s https://a.example.com; echo "got $?"`)
	p.await("Allow a.example.com:443?")
	time.Sleep(readingTime)
	l.proposal("pending", "held=1;")
	l.expect(regexp.MustCompile(`(?s)\x1b\]2;.*\x18\x1b\\.*\x1b\[0m\x1b\(B.*\x1b\]110\x1b`).MatchString(p.text()), "the prompt may be hidden: %q", p.text())
	p.reply("n")
	p.await("rejected a.example.com:443", "got 56")
}

func TestATerminalThatNeverRepliesIsAsked(t *testing.T) {
	p := newLab(t).play(nil, "--ask", "--", curl, "-s", "https://a.example.com")
	p.await("Allow a.example.com:443?")
	time.Sleep(readingTime)
	p.reply("y")
	p.await("approved a.example.com:443", "ok")
}

func TestANotificationNamesTheKeyThatOpensTheReview(t *testing.T) {
	l := newLab(t)
	p := l.play(map[string]string{"\x1b[c": "\x1b[?62c", "\x1b[5n": "\x1b[0n"}, "--ask", "--", python, l.file("draw.py", fullScreenProgram))
	p.await("\a\x1b]9;openshell: press Ctrl-] to review a.example.com:443 for curl\x1b\\", "\x1b]777;notify;")
	p.reply("\x1b[93;5u")
	p.await("HELD 1")
	p.reply("a")
	l.proposal("approved")
	p.reply("q")
	p.await("\x1b[?1049h\x1b[>1u\x1b[?25l\x1b[?1000h\x1b[?2004h\x1b[>4;2m", "drawn at 79")
	p.reply("!")
	p.await(`(b'ok', b'!')`)
}
