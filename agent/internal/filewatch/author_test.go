package filewatch

import (
	"testing"
	"time"
)

func TestOnlyWhatTheHostHasLastWrittenIsTheHosts(t *testing.T) {
	const path = "/shop/policy.yaml"
	written := Stamp{ID: ID{Inode: 1}, Size: 10, Modified: 100, Changed: 100}
	renamed, late, grown := written, written, written
	renamed.Changed += 50
	late.Changed += int64(2 * time.Second)
	grown.Size++
	byHost := func(path string) func(*ledger) { return func(l *ledger) { l.note(path, written, true, true) } }
	byRun := func(l *ledger) { l.note(path, written, false, true) }
	type steps []func(*ledger)
	for _, c := range []struct {
		name  string
		steps steps
		now   Stamp
		since Cursor
		want  Author
	}{
		{"nobody was seen", nil, written, 0, Unknown},
		{"the host", steps{byHost(path)}, written, 0, Host},
		{"saved under another name", steps{byHost("/shop/sed1234")}, renamed, 0, Host},
		{"renamed much later", steps{byHost("/shop/sed1234")}, late, 0, Unknown},
		{"another policy, renamed", steps{byHost("/shop/wide.yaml")}, renamed, 0, Unknown},
		{"changed since", steps{byHost(path)}, grown, 0, Unknown},
		{"a run after the host", steps{byHost(path), byRun}, written, 0, Run},
		{"the host after a run", steps{byRun, byHost(path)}, written, 0, Run},
		{"the host after a run whose text was checked", steps{byRun, byHost(path)}, written, 2, Host},
		{"events were lost", steps{byHost(path), (*ledger).forgetHost}, written, 0, Unknown},
	} {
		l := newLedger()
		for _, step := range c.steps {
			step(l)
		}
		if got := l.authorOf(path, c.now, c.since); got != c.want {
			t.Errorf("%s: got %d, want %d", c.name, got, c.want)
		}
	}
}
