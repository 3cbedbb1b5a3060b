package tty

import (
	"bytes"
	"context"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/internal/text"
)

// Question is something that a person decides with one key.
type Question struct {
	// ID differs between two questions if an answer to one must not count for the other.
	ID string
	// Summary is for a notification. Lines are for the prompt, and the last of them asks.
	Summary string
	Lines   []string
	// Keys are the answers.
	Keys string
	// Answer carries one out, and says what came of it. After an error the question is asked again.
	Answer func(key byte) (string, error)
}

// Inbox is what a person is asked while a command runs. Its functions are called from another goroutine.
type Inbox interface {
	// Questions returns those that are open, in the order to ask them. It does not wait.
	Questions() []Question
	// Review runs a full-screen interface until the person leaves it, or ctx ends.
	Review(ctx context.Context, terminal *os.File)
}

// withdrawalPause follows a prompt that went away unanswered, as the key for it may still be coming.
const withdrawalPause = 1500 * time.Millisecond

// An asker puts an inbox's questions on the caller's terminal. It sees all keys before the command does.
type asker struct {
	console
	inbox  Inbox
	screen *screen
	remote *supervisorKeys

	// output is held while the command writes to the terminal, and to keep it from that. It guards modes.
	output sync.Mutex
	modes  *modes

	// mu guards pauses and interrupt, which ends the prompt or the review that shows.
	mu          sync.Mutex
	pauses      int
	interrupt   context.CancelFunc
	isReviewing atomic.Bool

	// answered and announced hold the ids of open questions that need no prompt, or no notification.
	answered, announced map[string]bool
	nextPrompt          time.Time
	nextNotification    time.Time
	// offersReview says that Ctrl-] is not the command's, because a notification has named it.
	offersReview bool
}

func newAsker(inbox Inbox, screen *screen, send func(supervisor.Control)) *asker {
	remote := &supervisorKeys{terminal: screen.outer, send: send, shown: make(chan []byte, 1), ended: make(chan struct{})}
	return &asker{
		console: console{terminal: screen.outer, keys: remote, scanner: scanner{isInput: true}},
		inbox:   inbox, screen: screen, remote: remote, modes: newModes(), interrupt: func() {},
		answered: map[string]bool{}, announced: map[string]bool{},
	}
}

// Write shows the command's output. While a prompt or the review shows it waits, and so in the end does the command.
func (a *asker) Write(output []byte) (int, error) {
	a.output.Lock()
	defer a.output.Unlock()
	a.modes.follow(output)
	return a.terminal.Write(output)
}

// serve returns when the run ends, or the terminal is gone.
func (a *asker) serve() {
	for lastInput := time.Now(); !a.remote.hasEnded(); {
		a.attend()
		if !a.screen.hasKeyboard() {
			select {
			case <-a.screen.taken:
			case <-time.After(pollInterval):
			}
			continue
		}
		input, ok := a.remote.readInRun()
		switch {
		case !ok:
			return
		case len(input) > 0:
			lastInput = time.Now()
			a.relay(input)
		case time.Since(lastInput) >= sequenceTimeout:
			a.scanner.abandon(func(t token) { a.keys.pass(bytes.Clone(t.bytes)) })
		}
	}
}

// relay passes keys on at once, but for Ctrl-].
func (a *asker) relay(input []byte) {
	var keys []byte
	wantsReview := false
	keep := func(t token) {
		if a.offersReview && isReviewKey(t) {
			wantsReview = true
		} else {
			keys = append(keys, t.bytes...)
		}
	}
	a.scanner.feed(input, keep)
	a.scanner.flush(keep)
	a.keys.pass(keys)
	if wantsReview {
		a.borrow(a.openReview)
	}
}

// reviewKey matches Ctrl-] in the kitty protocol, where 93 may also be its place on the keyboard, and with modifyOtherKeys.
var reviewKey = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(?:(?:93(?::[\d:]*)?|\d+:\d*:93);(\d+)(?::[12])?u|27;(\d+);93~)$`)
})

func isReviewKey(t token) bool {
	const ctrl, locks = 4, 64 | 128
	if t.kind == character {
		return t.bytes[0] == ']'&0x1f
	}
	body, _ := controlSequence(t.bytes)
	match := reviewKey().FindStringSubmatch(body)
	if t.kind != sequence || match == nil {
		return false
	}
	modifiers, _ := strconv.Atoi(match[1] + match[2])
	return (modifiers-1)&^locks == ctrl
}

// open returns the questions that have no answer yet.
func (a *asker) open() []Question {
	questions := a.inbox.Questions()
	for _, ids := range []map[string]bool{a.answered, a.announced} {
		for id := range ids {
			if !slices.ContainsFunc(questions, func(q Question) bool { return q.ID == id }) {
				delete(ids, id)
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(questions), func(q Question) bool { return a.answered[q.ID] })
}

// attend asks the first open question, or announces it if the command draws the screen.
func (a *asker) attend() {
	questions := a.open()
	switch {
	case len(questions) == 0 || !a.screen.inForeground():
	case a.commandDraws():
		a.announce(questions)
	case time.Now().After(a.nextPrompt):
		a.borrow(func(ctx context.Context) { a.prompt(ctx, questions[0]) })
		a.nextPrompt = time.Now().Add(keyPause) // the output and the notices that have waited come first
		if !a.answered[questions[0].ID] {
			a.nextPrompt = time.Now().Add(withdrawalPause)
		}
	}
}

func (a *asker) commandDraws() bool {
	a.output.Lock()
	defer a.output.Unlock()
	return a.screen.hasKeyboard() && (a.modes.isAlternate || !readsLines(a.screen.master))
}

func (a *asker) announce(questions []Question) {
	const interval = 3 * time.Second
	a.offersReview = true
	at := slices.IndexFunc(questions, func(q Question) bool { return !a.announced[q.ID] })
	if at < 0 || time.Now().Before(a.nextNotification) {
		return
	}
	a.nextNotification = time.Now().Add(interval)
	for _, q := range questions {
		a.announced[q.ID] = true
	}
	out := notification("press Ctrl-] to review "+questions[at].Summary, os.Getenv("TMUX") != "")
	a.output.Lock()
	defer a.output.Unlock()
	if a.modes.scanner.state != inText {
		out = endSequence + out + a.modes.unfinished()
	}
	a.write(out)
}

// borrow takes the terminal from the command for a while. It does not if another program of a pipeline has it.
func (a *asker) borrow(use func(context.Context)) {
	ctx, interrupt := context.WithCancel(context.Background())
	defer interrupt()
	a.mu.Lock()
	if a.pauses > 0 {
		a.mu.Unlock()
		return
	}
	a.interrupt = interrupt
	a.screen.lent.Lock()
	a.mu.Unlock()
	defer a.screen.lent.Unlock()
	if !a.screen.hasKeyboard() {
		if !a.screen.inForeground() || !readsLines(a.terminal) {
			return
		}
		defer readKeys(a.terminal)()
	}
	a.output.Lock()
	defer a.output.Unlock()
	a.write(a.modes.undo())
	a.expectsAnswerback = a.modes.hasEnquired
	use(ctx)
	a.write(a.modes.redo())
}

// pause ends the prompt or the review, and lets none begin until resume. It does nothing for nil.
func (a *asker) pause() (resume func()) {
	if a == nil {
		return func() {}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pauses++
	a.interrupt()
	a.screen.awaitReturn()
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.pauses--
	}
}

// stop ends the prompt or the review, and lets no other begin.
func (a *asker) stop() { a.pause() }

func (a *asker) prompt(ctx context.Context, q Question) {
	const clearBelow, bold, plain = "\x1b[J", "\x1b[1m", "\x1b[0m"
	l := a.listen(q.Keys)
	l.keepsPasteMarks = a.modes.private[pasteMode]
	var lines []string
	for _, line := range q.Lines {
		lines = append(lines, text.Printable(line))
	}
	last := len(lines) - 1
	lines[last] = bold + lines[last] + plain + " "
	a.write(setMode(pasteMode, true) + "\r\n" + clearBelow + strings.Join(lines, "\r\n"))
	defer a.write(setMode(pasteMode, false))

	isOpen := func() bool {
		return ctx.Err() == nil && slices.ContainsFunc(a.open(), func(other Question) bool { return other.ID == q.ID })
	}
	ok := a.hearUntil(l, func(now time.Time) bool { return l.answer(now) != 0 || !isOpen() || !a.screen.inForeground() })
	key := l.answer(time.Now())
	if !ok || key == 0 || !isOpen() {
		a.write("\r\nopenshell: that question is no longer open\r\n")
		if a.screen.inForeground() {
			a.drain(l)
		}
		return
	}
	a.write(string(key) + "\r\n")
	outcome, err := q.Answer(key)
	if err != nil {
		outcome = err.Error()
	}
	a.answered[q.ID] = err == nil
	a.write("openshell: " + text.Printable(outcome) + "\r\n")
}

func (a *asker) openReview(ctx context.Context) {
	a.isReviewing.Store(true)
	defer a.isReviewing.Store(false)
	a.review(ctx, a.inbox.Review)
	a.offersReview = false // until a question is open again
	a.screen.redraw()
}
