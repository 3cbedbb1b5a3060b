package privatecopy

import (
	"strings"
	"testing"
	"time"
)

// settledRun runs a script as a whole run, and returns its start.
func (o *overlay) settledRun(script string) time.Time {
	o.t.Helper()
	start := nextStart(o.t)
	o.run(script)
	must(o.t, o.Settle(start, o.isWellKnown))
	return start
}

func TestANewFolderMergesWithOneThatTheHostMakesLater(t *testing.T) {
	o := newOverlay(t, usualHome)
	o.settledRun("mkdir -p .local/state .cache/tool; rm -r docs; mkdir docs; touch docs/new")
	o.whileUnmounted(func() { o.host("mkdir -p .local/bin .cache/tool; touch .local/bin/tool .cache/tool/entry") })
	if got := o.run("echo .local/* .cache/tool/* docs/*"); got != ".local/bin .local/state .cache/tool/entry docs/new\n" {
		t.Errorf("a run sees %q", got)
	}
}

func TestAFolderThatTheHostMadeInMidRunMergesToo(t *testing.T) {
	o := newOverlay(t, "")
	start := nextStart(t)
	o.run("mkdir out; touch out/a")
	nextStart(t)
	o.host("mkdir out; touch out/b")
	must(t, o.Settle(start, o.isWellKnown))
	o.whileUnmounted(func() {})
	if got := o.run("echo out/*"); got != "out/a out/b\n" {
		t.Errorf("a run sees %q", got)
	}
}

func TestTheFirstChangeOutlastsAReplacement(t *testing.T) {
	o := newOverlay(t, usualHome)
	first := o.settledRun("echo x >> .bashrc; mkdir out; touch out/a")
	o.host("mkdir out")
	second := o.settledRun("sed -i s/x/y/ .bashrc out/a; echo x >> .config/tool/rc")
	third := o.settledRun("touch out/b")
	entries := o.entries(Selection{})
	for path, want := range map[string]struct {
		start     time.Time
		wasAbsent bool
	}{".bashrc": {first, false}, "out/a": {first, true}, ".config/tool/rc": {second, false}, "out/b": {third, true}} {
		got := entries[path]
		if got.FirstChange.After(want.start) || got.FirstChange.Before(byFileClock(want.start)) || got.WasAbsent != want.wasAbsent {
			t.Errorf("%s: first changed %v after its run began, absent %t", path, got.FirstChange.Sub(want.start), got.WasAbsent)
		}
	}
}

func TestAnEarlierDeletionIsNotNamedAgain(t *testing.T) {
	o := newOverlay(t, "touch a b")
	o.settledRun("rm a")
	start := nextStart(t)
	o.run("rm b")
	if paths, _, _ := o.ChangedSince(start, time.Now().Add(time.Hour), o.isWellKnown); strings.Join(paths, " ") != o.Path+"/b" {
		t.Errorf("got %q", paths)
	}
}
