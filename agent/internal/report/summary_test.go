package report

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// watch returns a function that takes what the run's caller has been sent since its last call. It needs a bubble.
func watch(t *testing.T, run *Run) func() ([]*agentv1.Denial, *agentv1.RunSummary) {
	events := make(chan *agentv1.WatchRunResponse, 100)
	go func() {
		_ = run.Watch(t.Context(), func(event *agentv1.WatchRunResponse) error {
			events <- event
			return nil
		})
	}()
	return func() (attempts []*agentv1.Denial, summary *agentv1.RunSummary) {
		synctest.Wait()
		for range len(events) {
			event := <-events
			summary = event.GetSummary()
			if summary == nil {
				attempts = append(attempts, event.GetDenial())
			}
		}
		return attempts, summary
	}
}

func TestACallerHearsOfEachKindOnceAndThenGetsTheCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		f.run.Report(denial("early.example.com"))
		take := watch(t, f.run)
		attempts, _ := take()
		wantAttempts(t, attempts, "1 denied early.example.com")

		f.run.Report(deniedRequest("/users/17"))
		attempts, _ = take()
		wantAttempts(t, attempts, "1 denied a.example.com/users/17")

		sameKind := deniedRequest("/users/18")
		f.run.Report(sameKind)
		f.run.ReportLost(10)
		f.run.OverLimit(DroppedQuery)
		f.Proposed(sameKind.Key(), []string{"one", "ended"}, "p1")
		f.NotProposed([]string{"one"}, 1, "the inbox is full")
		f.run.Finish(Ending{Pending: 1, Expired: 2, Throttled: 3})
		attempts, summary := take()
		wantAttempts(t, attempts)
		wantAttempts(t, summary.GetAttempts(), "1 denied early.example.com", "2 denied a.example.com/users/17 p1")
		want := &agentv1.RunSummary{
			Denials: 13, Unexpected: 13, NoticesShed: 10, OverLimit: 4, Proposals: 1, Expired: 2,
			SubmitError: "the inbox is full", Attempts: summary.GetAttempts(),
		}
		if !proto.Equal(summary, want) {
			t.Errorf("got %v, want %v", summary, want)
		}
	})
}

func TestAWatchEndsWithItsCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		f.run.Report(denial("a.example.com"))
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		gone := errors.New("gone")
		for sendErr, want := range map[error]error{nil: context.Canceled, gone: gone} {
			err := f.run.Watch(ctx, func(*agentv1.WatchRunResponse) error { return sendErr })
			if !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
	})
}

func TestQuietOutcomesCrowdOutNoOthers(t *testing.T) {
	f := newFixture()
	for _, outcome := range []access.Outcome{access.Rejected, access.Denied} {
		for i := range maxListed + 5 {
			d := denial(fmt.Sprint("n", i, ".example.com"))
			d.Outcome = outcome
			f.run.Report(d)
		}
	}
	got := finish(f.run)
	if len(got.GetAttempts()) != 2*maxListed || got.GetNoticesShed() != 5 || got.GetDenials() != 2*(maxListed+5) {
		t.Errorf("%d are listed and %d left out, of %d", len(got.GetAttempts()), got.GetNoticesShed(), got.GetDenials())
	}
}

func TestARunHasOnlyItsOwnProposalsAndNotThoseItExpected(t *testing.T) {
	f := newFixture()
	other := f.addRun("two", nil)
	f.Proposed(access.Key{Host: "a.example.com"}, []string{"one"}, "p1")
	f.Proposed(access.Key{Host: "expected.example.com"}, []string{"one"}, "p2")
	f.run.Asked("p3")
	f.run.Remove()
	f.Proposed(access.Key{Host: "late.example.com"}, []string{"one"}, "p4")
	got := slices.Sorted(slices.Values(f.run.Proposals()))
	if !slices.Equal(got, []string{"p1", "p3"}) || len(other.Proposals()) > 0 {
		t.Errorf("got %q, and %q in another run", got, other.Proposals())
	}
}

func TestTheNextAgentGoesOnWithASavedSummary(t *testing.T) {
	f := newFixture()
	d := denial("a.example.com")
	d.Program = "/bin/\xff" // a record's strings must be UTF-8
	_, before := f.run.Saved()
	f.run.Report(d)
	f.Proposed(d.Key(), []string{"one"}, "p1")
	saved, after := f.run.Saved()
	if before == after {
		t.Error("the change is not noticed")
	}
	f.run.Report(denial("unsaved.example.com"))
	path := filepath.Join(t.TempDir(), "summary")
	err := state.Save(path, saved)
	if err != nil {
		t.Fatal(err)
	}
	var loaded state.Summary
	err = state.Load(path, &loaded)
	if err != nil {
		t.Fatal(err)
	}

	next := newFixture().addRun("one", &loaded)
	next.Report(d)
	next.Report(denial("b.example.com"))
	summary := finish(next)
	wantAttempts(t, summary.GetAttempts(), "2 denied a.example.com p1", "1 denied b.example.com")
	if summary.GetDenials() != 3 {
		t.Errorf("got %d denials", summary.GetDenials())
	}
}
