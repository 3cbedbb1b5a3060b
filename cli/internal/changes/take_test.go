package changes

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// fakeSource gives each file its own name as its content. It calls the function first.
type fakeSource func(path string) error

func (f fakeSource) Read(_ context.Context, entry *agentv1.EntryVersion, receive func(int64, []byte) error) error {
	if err := f(string(entry.GetPath())); err != nil {
		return err
	}
	return receive(0, entry.GetPath())
}

func listing(home string, paths ...string) *agentv1.ListEntriesResponse {
	part := &agentv1.ListEntriesResponse{LayerPath: []byte(home)}
	for _, path := range paths {
		part.Entries = append(part.Entries, &agentv1.CopyEntry{
			Path: []byte(path), Kind: agentv1.EntryKind_ENTRY_KIND_FILE, Size: int64(len(path)), Permissions: 0o6644,
			FirstChangeNs: time.Now().Add(time.Hour).UnixNano(),
		})
	}
	return part
}

func TestTakeWritesAllOrNothing(t *testing.T) {
	errRead := errors.New("the agent has gone")
	for name, c := range map[string]struct {
		whileReading func(home string) error
		wantErr      error
		want         string
	}{
		"all":                  {func(string) error { return nil }, nil, "a=a b=b c=c"},
		"a failed read":        {func(string) error { return errRead }, errRead, "b=host"},
		"an edit on the host":  {func(home string) error { return os.WriteFile(home+"/b", []byte("edited"), 0o600) }, errHostChanged, "b=edited"},
		"a new link in a path": {func(home string) error { return os.Symlink("b", home+"/c") }, errHostChanged, "b=host c=host"},
	} {
		t.Run(name, func(t *testing.T) {
			home, _ := filepath.EvalSymlinks(t.TempDir())
			private := &Copy{Hides: func(string) bool { return false }, Source: fakeSource(func(path string) error {
				if path != "c" {
					return nil
				}
				return c.whileReading(home)
			})}
			if err := errors.Join(os.WriteFile(home+"/b", []byte("host"), 0o600), private.Add(listing(home, "a", "b", "c"))); err != nil {
				t.Fatal(err)
			}
			set, err := private.Compare(t.Context())
			if err == nil {
				err = set.Take(t.Context(), set.Choose(func(Change) bool { return true }))
			}
			var got []string
			entries, _ := os.ReadDir(home)
			for _, entry := range entries {
				content, _ := os.ReadFile(filepath.Join(home, entry.Name()))
				got = append(got, entry.Name()+"="+string(content))
			}
			if !errors.Is(err, c.wantErr) || strings.Join(got, " ") != c.want {
				t.Errorf("the host has %q after %v", got, err)
			}
		})
	}
}

func TestAnEntryOutsideItsLayerIsRefused(t *testing.T) {
	for _, path := range []string{"../a", "/a", ".", "", "missing/a", "a/../b"} {
		if err := new(Copy).Add(listing("/home/user", path)); err == nil {
			t.Errorf("%q was accepted", path)
		}
	}
}
