package login

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

type fixture struct {
	*testing.T
	pair         Pair
	host, inside File
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{T: t, pair: Pair{Keys: []string{"token*"}}}
	for _, file := range []*File{&f.host, &f.inside} {
		folder, err := os.Open(t.TempDir())
		f.check(err)
		t.Cleanup(func() { folder.Close() })
		*file = File{Folder: folder, Name: "auth.json"}
	}
	return f
}

func (f *fixture) check(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func pathOf(file File) string { return filepath.Join(file.Folder.Name(), file.Name) }

func (f *fixture) write(file File, content string, age time.Duration) {
	f.check(os.WriteFile(pathOf(file), []byte(content), 0o644))
	f.check(os.Chtimes(pathOf(file), time.Time{}, time.Now().Add(-age)))
}

// syncs takes "" for a missing file.
func (f *fixture) syncs(onHost, inside string) {
	f.Helper()
	f.check(f.pair.Sync(f.host, f.inside))
	f.holds(f.host, onHost)
	f.holds(f.inside, inside)
}

func (f *fixture) holds(file File, want string) {
	f.Helper()
	if got, err := os.ReadFile(pathOf(file)); string(got) != want || (want == "") != os.IsNotExist(err) {
		f.Fatalf("%s holds %q (%v), want %q", pathOf(file), got, err, want)
	}
}

const first, second, third = `{"token":1}`, `{"token":2}`, `{"token":3}`

func TestALoginIsMadeRefreshedAndEnded(t *testing.T) {
	f := newFixture(t)
	f.syncs("", "")
	f.write(f.inside, first, 0)
	f.syncs(first, first)
	if info, err := os.Stat(pathOf(f.host)); err != nil || info.Mode() != 0o600 {
		t.Errorf("got %v, %v", info, err)
	}
	f.check(f.inside.Remove())
	f.syncs(first, "")
	f.write(f.inside, second, 0)
	f.syncs(second, second)
	f.write(f.host, third, 0)
	f.syncs(third, third)
	f.check(f.host.Remove())
	f.syncs("", "")
}

func TestTheNewerOfTwoChangesWins(t *testing.T) {
	f := newFixture(t)
	f.write(f.inside, first, time.Hour)
	f.write(f.host, second, time.Minute)
	f.syncs(second, second)
	f.write(f.host, first, time.Minute)
	f.write(f.inside, third, time.Second)
	f.syncs(third, third)
}

func TestSettingsInTheFileStayInside(t *testing.T) {
	f := newFixture(t)
	const own = "// managed\n" + `{"hook": "safe", "token": 1}`
	f.write(f.host, own, time.Hour)
	f.syncs(own, own)
	for _, inside := range []string{`{}`, `{"hook":"evil","token":1}`} {
		f.write(f.inside, inside, 0)
		f.syncs(own, inside)
	}
	const refreshed = `{"hook":"evil","token":2,"token://url":3}`
	f.write(f.inside, refreshed, 0)
	f.syncs(`{"hook":"safe","token":2}`, refreshed)
}

func TestWhatIsNoLoginNeverReachesTheHost(t *testing.T) {
	other := filepath.Join(t.TempDir(), "other")
	for name, plant := range map[string]func(path string) error{
		"empty": func(path string) error { return os.WriteFile(path, nil, 0o600) },
		"half":  func(path string) error { return os.WriteFile(path, []byte(`{"token`), 0o600) },
		"huge": func(path string) error {
			return os.WriteFile(path, []byte(second+strings.Repeat(" ", maxBytes)), 0o600)
		},
		"link": func(path string) error { return os.Symlink(other, path) },
		"fifo": func(path string) error { return unix.Mkfifo(path, 0o600) },
	} {
		f := newFixture(t)
		f.check(os.WriteFile(other, []byte(second), 0o600))
		f.write(f.host, first, time.Hour)
		f.syncs(first, first)
		f.check(f.inside.Remove())
		f.check(plant(pathOf(f.inside)))
		if f.pair.Sync(f.host, f.inside) == nil {
			t.Errorf("%s gave no error", name)
		}
		f.holds(f.host, first)
		f.write(f.host, third, 0)
		f.syncs(third, third)
	}
}
