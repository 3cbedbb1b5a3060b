package gitconfig

import (
	"os/exec"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestEntriesHaveTheirPlaces(t *testing.T) {
	const text = "# note\n[Remote \"a.\\\"B\"] URL = \" x\" y\\\n z ; note\n\tprune\r\n[a.B]\nc="
	entries, err := Parse([]byte(text))
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name(), entry.Value, text[entry.Start:entry.End])
	}
	want := `remote.a."B.url| x y z|URL = " x" y\` + "\n z ; note\n" + `|remote.a."B.prune|true|prune` + "\r\n|a.b.c||c="
	if err != nil || strings.Join(got, "|") != want {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestAFileIsReadAsGitReadsIt(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	pieces := []string{"[a]", "[A.b]", `[a "x`, `"]`, "\n", "\nk=", "\nK-2 = v", "k", " ", "\r", "\r\n", `"`, `\`, `\n`, "\\\n", "#", ";", "=", "]", "\ufeff"}
	rapid.Check(t, func(t *rapid.T) {
		text := "[s]\n" + strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 10).Draw(t, "pieces"), "")
		git := exec.Command("git", "config", "--file", "-", "--list", "--null")
		git.Stdin = strings.NewReader(text)
		listed, gitErr := git.Output()
		entries, err := Parse([]byte(text))
		if (err == nil) != (gitErr == nil) && !strings.Contains(text, `""]`) {
			t.Fatalf("%q: %v, and git: %v", text, err, gitErr)
		}
		// Versions of git differ in which white space they keep.
		plain := strings.NewReplacer("\r", " ").Replace
		for i, line := range strings.Split(string(listed), "\x00") {
			name, value, hasValue := strings.Cut(line, "\n")
			if err == nil && line != "" && (i >= len(entries) || plain(entries[i].Name()) != plain(name) || (hasValue && plain(entries[i].Value) != plain(value))) {
				t.Fatalf("%q: got %+v, and git %q", text, entries, listed)
			}
		}
	})
}
