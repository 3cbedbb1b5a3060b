package tty

import (
	"context"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// pollInterval is how soon a console notices what no descriptor announces.
const pollInterval = 50 * time.Millisecond

// A keySource is what a terminal sends, and the way on for what is meant for the command.
type keySource interface {
	// read waits for pollInterval at most. ok is false once the terminal is gone.
	read() (input []byte, ok bool)
	pass(keys []byte)
}

// A console talks to the person at a terminal that is raw, and to which the command has been writing.
type console struct {
	terminal *os.File
	keys     keySource
	scanner  scanner
	// expectsAnswerback says that the command has asked for the one reply that looks like keys.
	expectsAnswerback bool
}

func (c *console) write(printable string) { _, _ = c.terminal.WriteString(printable) } // reading tells if it is gone

// listen sends a barrier, and returns the listener for what follows.
func (c *console) listen(answers string) *listener {
	barrier, queries := newBarrier()
	c.write(queries)
	now := time.Now()
	return &listener{
		scanner: &c.scanner, barrier: barrier, answers: answers, expectsAnswerback: c.expectsAnswerback, shown: now, lastInput: now,
	}
}

// hearUntil passes on what is no answer until isDone. It returns false if the terminal is gone.
func (c *console) hearUntil(l *listener, isDone func(now time.Time) bool) bool {
	for !isDone(time.Now()) {
		input, ok := c.keys.read()
		if !ok {
			return false
		}
		l.hear(input, time.Now())
		c.keys.pass(l.takeOthers())
	}
	return true
}

// drain waits for the replies to a listener's barrier, which would otherwise reach the command or the shell.
func (c *console) drain(l *listener) {
	const timeout = 2 * time.Second
	l.answers, l.candidate, l.isEntered = "", 0, false
	deadline := l.shown.Add(timeout)
	c.hearUntil(l, func(now time.Time) bool { return l.isDrained(now) || now.After(deadline) })
	l.scanner.flush(l.keep)
	c.keys.pass(l.takeOthers())
}

// review runs a full-screen interface on the terminal, once that has no replies left to send and no
// keys are coming. It does not if ctx ends first, or if the terminal does not fall silent.
func (c *console) review(ctx context.Context, run func(context.Context, *os.File)) {
	const timeout = 5 * time.Second
	l := c.listen("")
	isSilent := func(now time.Time) bool {
		return l.isDrained(now) && now.Sub(l.lastInput) >= keyPause && c.scanner.state == inText
	}
	ok := c.hearUntil(l, func(now time.Time) bool { return isSilent(now) || ctx.Err() != nil || now.Sub(l.shown) > timeout })
	if !ok || !isSilent(time.Now()) {
		c.drain(l)
		return
	}
	run(ctx, c.terminal)
	if l.barrier.isPassed() { // the interface has sent queries too
		own := console{terminal: c.terminal, keys: ownKeys{c.terminal}, scanner: scanner{isInput: true}}
		own.drain(own.listen(""))
	}
}

// ownKeys reads a terminal when there is no command to pass keys to.
type ownKeys struct{ terminal *os.File }

func (k ownKeys) read() ([]byte, bool) {
	isReady, ok := awaitInput(k.terminal, pollInterval)
	if !isReady {
		return nil, ok
	}
	buffer := make([]byte, maxTokenBytes)
	n, err := k.terminal.Read(buffer)
	return buffer[:n], err == nil
}

func (ownKeys) pass([]byte) {}

// awaitInput waits until a terminal can be read. ok is false if it is gone.
func awaitInput(terminal *os.File, timeout time.Duration) (isReady, ok bool) {
	watched := []unix.PollFd{{Fd: int32(terminal.Fd()), Events: unix.POLLIN}}
	_, _ = unix.Poll(watched, int(timeout.Milliseconds())) // if it is interrupted, nothing is ready
	return watched[0].Revents == unix.POLLIN, watched[0].Revents&^unix.POLLIN == 0
}

// notification returns a bell and a desktop notification, in both of the usual forms. tmux passes on only what is wrapped for it.
func notification(message string, inTmux bool) string {
	const maxBytes = 240
	safe := strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || r == ';' {
			return '?'
		}
		return r
	}, message)
	safe = safe[:min(len(safe), maxBytes)]
	out := "\x1b]9;openshell: " + safe + "\x1b\\\x1b]777;notify;openshell;" + safe + "\x1b\\"
	if inTmux {
		out = "\x1bPtmux;" + strings.ReplaceAll(out, "\x1b", "\x1b\x1b") + "\x1b\\"
	}
	return "\a" + out
}
