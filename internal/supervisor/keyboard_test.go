package supervisor

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyTheEndOfWhatWasTypedIsGivenBack(t *testing.T) {
	modes := &unix.Termios{Iflag: unix.IUTF8}
	modes.Cc[unix.VERASE], modes.Cc[unix.VWERASE], modes.Cc[unix.VKILL] = 0x7f, 0x17, 0x15
	for _, c := range []struct {
		typed, input string
		want         bool
	}{
		{"one\rtwo\r", "two\n", true},
		{"qls\r", "ls\r", true},
		{"lé\x7fs\r", "ls\n", true},
		{"ls\r\x7f\x7fpwd", "ls\npwd", true},
		{"git pusj \x17push\r", "git push\n", true},
		{"ls\rwrong\x15pwd\r", "ls\npwd\n", true},
		{"", "id\n", false},
		{"ls\r", "id\nls\n", false},
		{"id\rls\r", "id\n", false},
		{"idle\r", "id\n", false},
	} {
		if got := wasTyped([]byte(c.input), []byte(c.typed), modes); got != c.want {
			t.Errorf("after typing %q, giving back %q: got %v", c.typed, c.input, got)
		}
	}
}

func TestOnlyKeysThatWereShownArePassedOn(t *testing.T) {
	for picked, want := range map[string]bool{"": true, "lsy": true, "ls\r": true, "sl": false, "rm": false, "lss": false} {
		if _, found := cutSubsequence([]byte("lsy\r"), []byte(picked)); found != want {
			t.Errorf("%q: got %t", picked, found)
		}
	}
}
