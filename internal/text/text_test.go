package text

import "testing"

func TestPrintable(t *testing.T) {
	for input, want := range map[string]string{
		"/usr/bin/curl":      "/usr/bin/curl",
		"/home/zoë/my tool":  "/home/zoë/my tool",
		"a\x1b[2Jb":          `a\x1b[2Jb`,
		"one\ntwo\r\t":       `one\ntwo\r\t`,
		"c1\u009b":           `c1\u009b`,
		"bidi\u202egnp":      `bidi\u202egnp`,
		"zero\u200bwidth":    `zero\u200bwidth`,
		"not\xff\x9butf-8":   `not\xff\x9butf-8`,
		"delete\x7f and nul": `delete\x7f and nul`,
	} {
		if got := Printable(input); got != want {
			t.Errorf("Printable(%q) = %s, want %s", input, got, want)
		}
	}
}
