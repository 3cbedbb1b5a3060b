package report

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/access"
)

func deniedFile(use access.Use, path string, outcome access.Outcome) access.Denial {
	return access.Denial{
		Subject: access.Subject{Program: curl}, Access: access.Access{File: access.File{Path: path, Use: use}, Stage: access.Files},
		Count: 1, Outcome: outcome, Reason: "it is refused", Proposable: true,
	}
}

func TestAHiddenFileIsCountedAndProposedQuietly(t *testing.T) {
	f := newFixture()
	hidden, refused := deniedFile(access.Read, "/home/u/key", access.Hidden), deniedFile(access.Write, "/etc/a", access.Denied)
	f.run.Report(hidden)
	hidden.Program = "/usr/bin/git"
	f.run.Report(hidden)
	f.run.Report(refused)
	waiting := f.Denials.Take()
	if len(waiting) != 2 || waiting[0].Count+waiting[1].Count != 3 {
		t.Errorf("got %d aggregates, want one for each file", len(waiting))
	}
	f.Proposed(hidden.Key(), []string{"one"}, "quiet")
	f.Proposed(refused.Key(), []string{"one"}, "loud")
	saved, _ := f.run.Saved()
	resumed := f.addRun("two", saved)
	if got := resumed.Proposals(); !slices.Equal(got, []string{"loud"}) {
		t.Errorf("the run's proposals are %q", got)
	}
	resumed.Finish(Ending{})
	_, final, _ := resumed.summary.since(0)
	first := final.GetAttempts()[0]
	got := fmt.Sprintln(final.GetDenials(), final.GetUnexpected(), first.GetKind(), first.GetAccess(), first.GetPath(), first.GetCount(), first.GetChunkId())
	if got != "3 1 file read /home/u/key 2 quiet\n" {
		t.Errorf("the summary has %s", got)
	}
	recent, _ := f.sink.Recent.read(f.ID, &cursor{})
	counted := testutil.ToFloat64(f.sink.Metrics.Denials.WithLabelValues(f.Name, "file"))
	if len(recent.GetDenials()) != 3 || counted != 3 || !strings.Contains(f.log.String(), "kind=file access=read path=/home/u/key program=/usr/bin/git") {
		t.Errorf("%d are listed and %v counted, and the log is:\n%s", len(recent.GetDenials()), counted, &f.log)
	}
}

func TestAHostilePathIsListedAsTextAndNotProposed(t *testing.T) {
	for _, path := range []string{"/a\xff", "/a\x1b[2J\n", "/a/*", "/a/../b", "a", "/", "/" + strings.Repeat("é", 3000)} {
		f := newFixture()
		f.run.Report(deniedFile(access.Write, path, access.Denied))
		recent, _ := f.sink.Recent.read(f.ID, &cursor{})
		listed := recent.GetDenials()[0]
		wire, err := proto.Marshal(listed)
		if err != nil || len(wire) > 1000 || strings.ContainsAny(listed.GetPath(), "\x1b\n") {
			t.Errorf("%.20q is sent as %q (%v)", path, listed.GetPath(), err)
		}
		if listed.GetProposed() || len(f.Denials.Take()) > 0 || !strings.Contains(listed.GetReason(), "cannot be proposed") {
			t.Errorf("%.20q is proposed, or the reason is only %q", path, listed.GetReason())
		}
	}
}

func TestAFloodOfFilesCrowdsOutNoHost(t *testing.T) {
	f := newFixture()
	for i := range maxFiles + 5 {
		f.run.Report(deniedFile(access.Write, fmt.Sprint("/usr/", i), access.Denied))
	}
	f.run.Report(denial("a.example.com"))
	if waiting := len(f.Denials.Take()); waiting != maxFiles+1 || f.dropped(DroppedProposal) != 5 {
		t.Errorf("%d wait, and %d were dropped", waiting, f.dropped(DroppedProposal))
	}
}
