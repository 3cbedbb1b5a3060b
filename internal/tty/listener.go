package tty

import (
	"strings"
	"time"
)

const (
	// readingTime is how long a prompt must have been shown. A key before that was meant for something else.
	readingTime = 500 * time.Millisecond
	// keyPause is the silence before and after an answer. A letter in a word, or in a reply, has none.
	keyPause = 300 * time.Millisecond
	// replyTimeout is the silence after which a terminal is taken not to reply to a barrier.
	replyTimeout = 900 * time.Millisecond
	// lateReplyTimeout takes its place once the terminal has begun to reply, or if a reply may look like keys.
	lateReplyTimeout = 10 * time.Second
	// sequenceTimeout is the silence after which an unfinished sequence is taken to have been keys.
	sequenceTimeout = 2 * time.Second
)

// A listener picks a person's answer out of what a terminal sends while a prompt shows. It keeps the rest for the command.
type listener struct {
	scanner *scanner
	barrier *barrier
	// answers are the keys that count.
	answers string
	// keepsPasteMarks says that the command has asked for bracketed paste too.
	keepsPasteMarks   bool
	expectsAnswerback bool

	shown, lastInput time.Time
	// candidate is zero, or the key that is the answer unless more follows at once. isEntered says that Enter has.
	candidate byte
	isEntered bool
	others    []byte
}

// hear takes what the terminal has sent. It must also be called with nothing, as time passes.
func (l *listener) hear(input []byte, now time.Time) {
	silence := now.Sub(l.lastInput)
	if len(input) == 0 {
		if silence >= sequenceTimeout {
			l.scanner.abandon(l.keep)
		}
		return
	}
	mayAnswer := l.isDrained(now) && now.Sub(l.shown) >= readingTime && silence >= keyPause && len(input) <= len("y\r")
	l.lastInput = now
	l.scanner.feed(input, func(t token) {
		isKey := t.kind == character && len(t.bytes) == 1
		switch {
		case isKey && mayAnswer && strings.IndexByte(l.answers, t.bytes[0]) >= 0:
			l.candidate = t.bytes[0]
		case isKey && l.candidate != 0 && !l.isEntered && (t.bytes[0] == '\r' || t.bytes[0] == '\n'):
			l.isEntered = true
		default:
			l.keep(t)
		}
		mayAnswer = false
	})
	if l.scanner.state != inText {
		l.withdraw()
	}
}

func (l *listener) keep(t token) {
	l.withdraw()
	isTaken, earlier := l.barrier.take(t)
	l.others = append(l.others, earlier...)
	isPasteMark := string(t.bytes) == pasteStart || string(t.bytes) == pasteEnd
	if !isTaken && (l.keepsPasteMarks || !isPasteMark) {
		l.others = append(l.others, t.bytes...)
	}
}

// withdraw gives the command a key that has turned out to be no answer.
func (l *listener) withdraw() {
	if l.candidate != 0 {
		l.others = append(l.others, l.candidate)
	}
	if l.isEntered {
		l.others = append(l.others, '\r')
	}
	l.candidate, l.isEntered = 0, false
}

// isDrained reports whether no reply to what was sent before the prompt is to come.
func (l *listener) isDrained(now time.Time) bool {
	timeout := replyTimeout
	if len(l.barrier.got) > 0 || l.expectsAnswerback {
		timeout = lateReplyTimeout
	}
	return l.barrier.isPassed() || now.Sub(l.lastInput) >= timeout
}

// answer returns zero while there is none.
func (l *listener) answer(now time.Time) byte {
	if now.Sub(l.lastInput) < keyPause {
		return 0
	}
	return l.candidate
}

// takeOthers returns what has come for the command since the last call.
func (l *listener) takeOthers() []byte {
	others := l.others
	l.others = nil
	return others
}
