package cli

import "testing"

func TestHunksOf(t *testing.T) {
	const middle = "2\n3\n4\n5\n6\n7\n8\n9\n"
	for _, c := range []struct{ before, after, want string }{
		{"a\n", "a\n", ""},
		{"", "a\tb\x1b[2J\r\n", "@@ -0,0 +1,1 @@\n+a\tb\\x1b[2J\\r\n"},
		{"a\n", "", "@@ -1,1 +0,0 @@\n-a\n"},
		{"a\n", "a", "@@ -1,1 +1,1 @@\n-a\n+a\n\\ No newline at end of file\n"},
		{"1\n" + middle, middle + "10\n", "@@ -1,4 +1,3 @@\n-1\n 2\n 3\n 4\n@@ -7,3 +6,4 @@\n 7\n 8\n 9\n+10\n"},
	} {
		if got := hunksOf(c.before, c.after); got != c.want {
			t.Errorf("%q to %q: got\n%s", c.before, c.after, got)
		}
	}
}
