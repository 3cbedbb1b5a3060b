package privatecopy

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func (o *overlay) entries(selection Selection) map[string]Entry {
	entries := map[string]Entry{}
	must(o.t, o.Walk(selection, func(entry Entry) error {
		entries[entry.Path] = entry
		return nil
	}))
	return entries
}

func (o *overlay) expectPaths(selection Selection, want string) {
	o.t.Helper()
	if got := strings.Join(slices.Sorted(maps.Keys(o.entries(selection))), " "); got != want {
		o.t.Errorf("the layer has %q; want %q", got, want)
	}
}

// WhileUnmounted makes an overlay its own Mounts.
func (o *overlay) WhileUnmounted(_ Owner, change func() error) (err error) {
	o.whileUnmounted(func() { err = change() })
	return err
}

func (o *overlay) InUseSince(Owner) time.Time { return time.Time{} }

func TestWalkDescribesEachKind(t *testing.T) {
	o := newOverlay(t, usualHome)
	o.run("echo hello > file; chmod 4750 file; ln -s /etc link; mkfifo pipe; rm .bashrc; mv docs/old moved; rm -r .config; mkdir .config")
	e := o.entries(Selection{})
	for what, holds := range map[string]bool{
		"file":     e["file"].Kind == File && e["file"].Size == 6 && e["file"].Permissions == 0o750,
		"link":     e["link"].Kind == Link && e["link"].Target == "/etc",
		"FIFO":     e["pipe"].Kind == Special,
		"whiteout": e[".bashrc"].Kind == Deletion && e["docs/old"].Kind == Deletion,
		"redirect": e["moved"].Redirect == "/docs/old",
		"opaque":   e[".config"].IsOpaque && !e["docs"].IsOpaque,
	} {
		if !holds {
			t.Errorf("the %s is wrong in %+v", what, e)
		}
	}
	o.expectPaths(Selection{Paths: []string{o.Path + "/docs/old/note", o.Path + "/fil"}}, "docs docs/old")
	o.expectPaths(Selection{Paths: []string{"/"}, Covered: []string{o.Path + "/docs"}}, ".bashrc .config file link moved pipe")
}

func TestAVeryDeepTreeIsCutOffAndCanBeDropped(t *testing.T) {
	o := newOverlay(t, "")
	at, err := unix.Open(o.view, unix.O_PATH, 0)
	for i := 0; i < 5000 && err == nil; i++ {
		parent := at
		must(t, unix.Mkdirat(parent, "deeper", 0o700))
		at, err = unix.Openat(parent, "deeper", unix.O_PATH, 0)
		unix.Close(parent)
	}
	must(t, err)
	unix.Close(at)
	usage, err := o.store.Usage(o.owner, o.isWellKnown)
	if err != nil || usage.Unique != 1 {
		t.Errorf("got %+v, %v", usage, err)
	}
	o.whileUnmounted(func() { must(t, o.Drop(o.Path+"/deeper")) })
	o.expectPaths(Selection{}, "")
}

func TestRead(t *testing.T) {
	o := newOverlay(t, "echo secret > roots; chmod 640 roots")
	o.run("printf end | dd of=sparse bs=1 seek=1T; mv roots mine; mkfifo pipe; ln -s sparse link; echo a > edited")
	entries := o.entries(Selection{})
	o.run("echo b >> edited")
	read := func(reader Reader, path string) (content string, err error) {
		err = o.Read(reader, path, entries[path].Version, func(_ int64, data []byte) error {
			content += string(data)
			return nil
		})
		return content, err
	}
	user := Reader{UID: 1000}
	if content, err := read(user, "sparse"); content != "end" || err != nil {
		t.Errorf("got %.20q, %v", content, err)
	}
	if content, err := read(user, "mine"); content != "" || !errors.Is(err, fs.ErrPermission) {
		t.Errorf("another user's file gave %q, %v", content, err)
	}
	if content, err := read(Reader{1000, []uint32{0}}, "mine"); content != "secret\n" {
		t.Errorf("a member of its group got %q, %v", content, err)
	}
	for _, path := range []string{"pipe", "link", "edited", "missing", "../path", "/etc/passwd"} {
		if content, err := read(user, path); content != "" || err == nil {
			t.Errorf("%s gave %q, %v", path, content, err)
		}
	}
}

func TestReleaseRemovesOnlyWhatCanGo(t *testing.T) {
	o := newOverlay(t, usualHome+"; mkdir whole")
	o.settledRun("mkdir -p out/sub; touch out/sub/a edited; rm -r docs whole; mkdir docs whole; touch docs/a docs/b whole/a")
	taken, entries := Versions{}, o.entries(Selection{})
	for _, path := range []string{"out/sub/a", "edited", "docs", "docs/a", "whole", "whole/a"} {
		taken[path] = entries[path].Version
	}
	o.run("echo more >> edited")
	o.whileUnmounted(func() { must(t, o.Release(taken)) })
	o.expectPaths(Selection{}, "docs docs/a docs/b edited")
}

func TestDropFollowsNoLink(t *testing.T) {
	o := newOverlay(t, usualHome)
	o.run("ln -s " + o.Path + " link; mkdir d; ln -s " + o.Path + " d/link; rm .bashrc; touch stays")
	o.whileUnmounted(func() {
		for _, path := range []string{"link/docs", "d", ".bashrc", "missing/x"} {
			must(t, o.Drop(o.Path+"/"+path))
		}
	})
	o.expectPaths(Selection{}, "link stays")
	o.run("test -f .bashrc; test -f docs/old/note")
	must(t, unix.Unmount(o.view, 0))
	must(t, o.store.Remove(o.owner))
	o.host("test -f docs/old/note")
	if owners, err := o.store.Owners(); len(owners) > 0 || err != nil {
		t.Errorf("left: %v, %v", owners, err)
	}
}

func TestOnlyUnusedTemporaryFilesAgeOut(t *testing.T) {
	o := newOverlay(t, "")
	o.run("mkdir -p old/sub mixed; touch old/sub/a mixed/a; touch -d '9 days' mixed/written; touch -a -d '9 days' read; touch -d '9 years' forged")
	later := time.Now().Add(MaxAge + time.Hour)
	age := func(now time.Time, want int) {
		t.Helper()
		if count, err := o.store.Age(o.owner, o, now); count != want || err != nil {
			t.Errorf("removed %d, want %d: %v", count, want, err)
		}
	}
	age(later, 0)
	must(t, os.WriteFile(o.folder+"/"+temporaryFile, nil, 0o600))
	age(later.Add(-2*time.Hour), 0)
	age(later, 5)
	o.expectPaths(Selection{}, "mixed mixed/written read")
}
