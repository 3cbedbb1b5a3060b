package tty

import (
	"strings"
	"testing"
	"time"
)

// A dialogue plays a terminal to a listener, on a clock of its own.
type dialogue struct {
	*listener
	now     time.Time
	replies string // to the barrier
}

func newDialogue() *dialogue {
	barrier, queries := newBarrier()
	start := time.Unix(0, 0)
	return &dialogue{
		listener: &listener{scanner: &scanner{isInput: true}, barrier: barrier, answers: "yoen", shown: start, lastInput: start},
		now:      start, replies: strings.NewReplacer("\x1b[c", "\x1b[?62;4c", "\x1b[5n", "\x1b[0n").Replace(queries),
	}
}

// send sends each part, and then waits. It returns the first answer, or zero.
func (d *dialogue) send(pause time.Duration, parts ...string) byte {
	for _, part := range parts {
		d.hear([]byte(part), d.now)
		for end := d.now.Add(pause); d.now.Before(end); {
			d.now = d.now.Add(pollInterval)
			d.hear(nil, d.now)
			if key := d.answer(d.now); key != 0 {
				return key
			}
		}
	}
	return 0
}

func TestNoReplyAnswersHoweverItIsCut(t *testing.T) {
	for _, reply := range []string{
		"\x1b[?1;2$y", "\x1b[0n", "\x1b]11;rgb:eeee/eeee/eeee\a", "\x1b]lyes\x1b\\", "\x1b]52;c;yyy\x1b\\", "\x1bP1$r\ay\x1b\\",
		"\x1b]l\x1b[y\xc5\x9cy\x1b\\", "\x1b_Gone\x1b\\", "\x1b[I", "\x1b[M yy", "\x1b[<0;1;1M", "\x1bOy", "\x1by", "\x9b?1;2$y",
		"\xc2\x9b0n", "\x9dly\x9c", "\x1b[200~y\x1b[2y\x1b[201~",
	} {
		d := newDialogue()
		d.keepsPasteMarks = true
		d.send(time.Second, d.replies)
		var bytewise []string
		for i := range len(reply) {
			bytewise = append(bytewise, reply[i:i+1])
		}
		if key := d.send(time.Second, bytewise...); key != 0 {
			t.Errorf("%q answers %c", reply, key)
		}
		if key, passed := d.send(time.Second, "n"), string(d.takeOthers()); key != 'n' || passed != reply {
			t.Errorf("after %q the answer is %q, and the command gets %q", reply, key, passed)
		}
	}
}

func TestOnlyAKeyByItselfAnswers(t *testing.T) {
	for _, c := range []struct {
		after  time.Duration
		typed  []string
		answer byte
		passed string
	}{
		{time.Second, []string{"y"}, 'y', ""},
		{time.Second, []string{"e", "\r"}, 'e', ""},
		{time.Second, []string{"n\r"}, 'n', ""},
		{400 * time.Millisecond, []string{"y"}, 0, "y"},
		{time.Second, []string{"e", "c", "h", "o"}, 0, "echo"},
		{time.Second, []string{"no"}, 0, "no"},
		{time.Second, []string{"y", "\r", "y"}, 0, "y\ry"},
		{time.Second, []string{"Y"}, 0, "Y"},
		{time.Second, []string{"\x1b[200~y\x1b[201~"}, 0, "y"},
		{time.Second, []string{"y", "\x1b"}, 0, "y\x1b"},
	} {
		d := newDialogue()
		d.send(c.after, d.replies)
		d.send(100*time.Millisecond, c.typed...)
		if key, passed := d.send(3*time.Second, ""), string(d.takeOthers()); key != c.answer || passed != c.passed {
			t.Errorf("%q after %v: the answer is %q, and the command gets %q", c.typed, c.after, key, passed)
		}
	}
}

func TestTheCommandsOwnQueriesDoNotPassTheBarrier(t *testing.T) {
	d, earlier := newDialogue(), strings.Repeat("\x1b[?62;4c\x1b[0n", 40)
	if key := d.send(3*time.Second, earlier, "y", d.replies); key != 0 {
		t.Errorf("an answerback answers %c", key)
	}
	if passed := strings.Replace(string(d.takeOthers()), "y", "", 1); !d.barrier.isPassed() || passed != earlier {
		t.Errorf("the command gets %q", passed)
	}
}

func TestReviewKeys(t *testing.T) {
	for keys, want := range map[string]bool{
		"\x1d": true, "\x1b[93;5u": true, "\x1b[93;133:1u": true, "\x1b[1098::93;5u": true, "\x1b[27;5;93~": true,
		"]": false, "\x1b[93;5:3u": false, "\x1b[93;3u": false, "\x1b[930;5u": false, "\x1b[200~\x1d\x1b[201~": false,
	} {
		got := false
		(&scanner{isInput: true}).feed([]byte(keys), func(t token) { got = got || isReviewKey(t) })
		if got != want {
			t.Errorf("%q: got %t", keys, got)
		}
	}
}

func TestANotificationHoldsOnlyText(t *testing.T) {
	const want = "\a\x1bPtmux;\x1b\x1b]9;openshell: a???b\x1b\x1b\\\x1b\x1b]777;notify;openshell;a???b\x1b\x1b\\\x1b\\"
	if got := notification("a\x1b;\u009cb", true); got != want {
		t.Errorf("got %q", got)
	}
}
