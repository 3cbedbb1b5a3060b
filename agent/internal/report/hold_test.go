package report

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func (f *fixture) wantHolds(t *testing.T, want ...string) {
	t.Helper()
	var got []string
	for _, h := range f.Holds() {
		got = append(got, fmt.Sprint(h.GetConnections(), " for ", h.GetChunkId()))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAHoldLastsFromItsProposalUntilItsLastAttemptEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		take := watch(t, f.run)
		d := denial("a.example.com")
		releaseFirst := f.run.Hold(d)
		isHoldUrgent := f.takeUrgent()
		f.wantHolds(t)
		f.Proposed(d.Key(), []string{"one"}, "p1")
		attempts, _ := take()
		wantAttempts(t, attempts, "1 held a.example.com p1")

		releaseSecond := f.run.Hold(d)
		f.wantHolds(t, "2 for p1")
		releaseFirst()
		f.wantHolds(t, "1 for p1")
		f.takeUrgent()
		releaseSecond()
		f.wantHolds(t)
		isReleaseUrgent := f.takeUrgent()
		if !isHoldUrgent || !isReleaseUrgent {
			t.Errorf("the hold was urgent: %t; its release: %t", isHoldUrgent, isReleaseUrgent)
		}

		d.WasHeld = true
		f.run.Report(d)
		proposed := f.Denials.Take()[0].Count
		if proposed != 2 || f.denials() != 1 {
			t.Errorf("two attempts were proposed %d times, and one counts as %d denials", proposed, f.denials())
		}
	})
}

func TestAHoldWithoutAProposalIsAnnouncedAfterASecondUnlessItHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		take := watch(t, f.run)
		releaseLong := f.run.Hold(denial("long.example.com"))
		defer releaseLong()
		releaseShort := f.run.Hold(denial("short.example.com"))
		time.Sleep(time.Second - time.Millisecond)
		releaseShort()
		attempts, _ := take()
		wantAttempts(t, attempts)
		time.Sleep(time.Millisecond)
		attempts, _ = take()
		wantAttempts(t, attempts, "1 held long.example.com")
	})
}

func TestAHoldAtAnotherDepthWaitsForTheFollowUp(t *testing.T) {
	f := newFixture()
	d := denial("a.example.com")
	releaseConnection := f.run.Hold(d)
	defer releaseConnection()
	f.Proposed(d.Key(), nil, "p1")
	releaseRequest := f.run.Hold(deniedRequest("/"))
	defer releaseRequest()
	f.wantHolds(t)
	f.Proposed(d.Key(), nil, "p2")
	f.wantHolds(t, "2 for p2")
}

func TestWhatCannotBeProposedIsNotHeld(t *testing.T) {
	f := newFixture()
	d := deniedRequest("/files/*")
	release := f.run.Hold(d)
	if release != nil {
		t.Error("it is held")
	}
	f.Proposed(d.Key(), nil, "p1")
	f.wantHolds(t)
}
