package privatecopy

import (
	"strings"
	"testing"
	"time"
)

const usualHome = "mkdir -p .config/tool docs/old; echo a > .bashrc; echo b > .config/tool/rc; echo c > docs/old/note"

func TestChangedSince(t *testing.T) {
	for _, c := range []struct{ name, earlier, script, want string }{
		{"nothing", "echo x > earlier; mkdir d; echo x >> .config/tool/rc", "cat .bashrc; ls -R", ""},
		{"added and changed", "", "echo x > new; echo x >> .bashrc", ".bashrc new"},
		{"below copied folders", "", "echo x >> .config/tool/rc", ".config/tool/rc"},
		{"below an earlier run's folder", "mkdir -p a/b; touch a/b/old", "touch a/b/new", "a/b/new"},
		{"deleted", "", "rm -r .bashrc docs/old", ".bashrc docs/old"},
		{"a new folder", "", "mkdir -p out/a/b empty; touch out/a/b/1 out/a/2", "empty/ out/"},
		{"a replaced folder", "", "rm -r docs; mkdir -p docs/sub", "docs/"},
		{"a renamed folder", "", "mv docs papers", "docs papers/"},
		{"an earlier run's folder renamed", "mkdir a; touch a/1", "mv a b", "b/"},
		{"only caches", "", "mkdir -p .cache/x go/pkg/mod .local/state .local/share; touch .cache/x/1 go/pkg/mod/1", ""},
		{"beside a cache", "", "mkdir -p go/pkg go/bin; touch go/bin/tool", "go/"},
		{"opened for writing", "", ": >> .bashrc", ""},
		{"an old time", "", "touch -d 2001-01-01 new", "new"},
		{"links and FIFOs", "", "mkfifo pipe; ln -s / link", "link"},
	} {
		t.Run(c.name, func(t *testing.T) {
			o := newOverlay(t, usualHome)
			o.run(c.earlier)
			start := nextStart(t)
			o.run(c.script)
			paths, count, isComplete := o.ChangedSince(start, time.Now().Add(time.Hour), o.isWellKnown)
			got := strings.ReplaceAll(strings.Join(paths, " "), o.Path+"/", "")
			if got != c.want || count != len(paths) || !isComplete {
				t.Errorf("got %q, count %d, complete %t; want %q", got, count, isComplete, c.want)
			}
		})
	}
}

func TestChangedSinceIsBounded(t *testing.T) {
	o := newOverlay(t, "")
	start := time.Now()
	o.run("touch $(seq 300)")
	if _, count, isComplete := o.ChangedSince(start, start, o.isWellKnown); count != 300 || !isComplete {
		t.Errorf("in a small layer past the deadline, got %d paths, complete %t", count, isComplete)
	}
	o.run("touch $(seq 900)")
	if paths, count, _ := o.ChangedSince(start, time.Now().Add(time.Hour), o.isWellKnown); len(paths) != maxNamed || count != 900 {
		t.Errorf("got %d paths of %d", len(paths), count)
	}
	if _, count, isComplete := o.ChangedSince(start, start, o.isWellKnown); count > leastSteps || isComplete {
		t.Errorf("past the deadline, got %d paths, complete %t", count, isComplete)
	}
}

func TestIsWellKnown(t *testing.T) {
	const home = "/tmp/tmp.home"
	for path, want := range map[string]bool{
		"~/.cache": true, "~/.cache/": true, "~/.npm/_cacache/x": true, "~/.bash_history": true, "~/.claude.json.backup": true,
		"~/lib/__pycache__/a.pyc": true, "/tmp/go-build123/b001": true, "/tmp/tmp.Ab3": true, "/tmp/tmpab_d1234": true,
		"~": false, "~/.cached": false, "~/.npmrc": false, "~/.bashrc": false, "~/.local": false, "~/.local/bin/x": false, "~/go/bin/x": false,
		"~/.config/autostart/x": false, "~/docs/.cache": false, "~/.a/b_history": false, "~2/.bashrc": true,
		"/tmp": false, "/tmp/report.txt": false, "/tmp/tmp_results.csv": false, "/home/other/.cache": false,
	} {
		if got := IsWellKnown(strings.Replace(path, "~", home, 1), home); got != want {
			t.Errorf("%s: got %t", path, got)
		}
	}
}
