package gatewaysync

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// flushTogether has denials proposed in one batch, and returns what the run is told of those that were not stored.
func (f *fixture) flushTogether(hosts ...string) (whyNot string) {
	for _, host := range hosts {
		f.reports.Denials.Add(denial(host), "run", time.Now())
	}
	ctx, cancel := context.WithTimeout(f.t.Context(), flushInterval)
	defer cancel()
	err := f.Flush(ctx)
	if err != nil {
		f.t.Fatal(err)
	}
	saved, _ := f.run.Saved()
	return saved.GetCounts().GetSubmitError()
}

func TestANewDenialIsProposedAtOnceAndItsRepeatsWithTheNextFlush(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.run.Report(denial("a.test"))
		f.wantHeard("1 at a.test")
		f.run.Report(denial("b.test"))
		f.wantHeard()
		time.Sleep(urgentPause)
		f.wantHeard("1 at b.test")
		time.Sleep(urgentPause)
		f.run.Report(denial("a.test"))
		f.run.Report(denial("a.test"))
		f.wantHeard()
		time.Sleep(flushInterval)
		f.wantHeard("2 at a.test")
	})
}

func TestABatchKeepsItsNumberForAsLongAsTheGatewayIsAway(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.fail(errAway)
		f.run.Report(denial("a.test"))
		synctest.Wait()
		f.run.Report(denial("a.test"))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := f.Flush(ctx)
		tries := f.wantHeard()
		if !errors.Is(err, errAway) || f.gateway.commits.Load() > 0 {
			t.Errorf("the flush gave %v, after %d commits", err, f.gateway.commits.Load())
		}
		if len(tries) < 10*maxFailures || slices.Max(tries) != 1 {
			t.Errorf("tried the batches %v", tries)
		}

		f.gateway.fail(nil)
		f.flushTogether()
		batches := f.wantHeard("1 at a.test", "1 at a.test")
		if !slices.Equal(batches, []uint64{1, 2}) || f.gateway.commits.Load() == 0 {
			t.Errorf("got the batches %v, and %d commits", batches, f.gateway.commits.Load())
		}
	})
}

func TestDenialsThatTheGatewayNeverGotAreNotCommitted(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.fail(errAway)
		f.run.Report(denial("a.test"))
		time.Sleep(flushInterval)
		f.stop()
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		f.flush(ctx) // the loop's select may pick the tick that is due, although its context has ended
		if commits := f.gateway.commits.Load(); commits > 0 {
			t.Errorf("got %d commits", commits)
		}
	})
}

func TestSlowLookUpsDelayAFlushOnceAndLoseNoProposal(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.client.Mapper.LookUp = func(ctx context.Context, _ string, _ bool) []netip.Addr {
			<-ctx.Done()
			return nil
		}
		var hosts []string
		for i := range 2 * lookUpsAtOnce {
			hosts = append(hosts, fmt.Sprint("n", i, ".test"))
		}
		began := time.Now()
		f.flushTogether(hosts...)
		if got := f.run.Proposals(); len(got) != len(hosts) || time.Since(began) != lookUpTimeout {
			t.Errorf("got %q after %s", got, time.Since(began))
		}
	})
}

func TestAProposalThatAlwaysFailsHoldsUpNoOther(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		whyNot := f.flushTogether("a.test", "b.test", poison, "x.test", "y.test")
		batches := f.wantHeard("1 at a.test", "1 at b.test", "1 at x.test", "1 at y.test")
		if !slices.Equal(batches, []uint64{1, 1, 1, 2, 3, 4, 5}) {
			t.Errorf("got the batches %v", batches)
		}
		proposals := slices.Sorted(slices.Values(f.run.Proposals()))
		if whyNot != "it cannot be stored" || !slices.Equal(proposals, []string{"a.test", "b.test", "x.test", "y.test"}) {
			t.Errorf("the run has the proposals %q, and was told %q", proposals, whyNot)
		}
	})
}

func TestARefusedBatchIsNeitherRepeatedNorHalved(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.fail(status.Error(codes.ResourceExhausted, "the inbox is full"))
		whyNot := f.flushTogether("a.test", "b.test")
		batches := f.wantHeard()
		if len(batches) != 1 || whyNot != "the inbox is full" {
			t.Errorf("got the batches %v, and the run was told %q", batches, whyNot)
		}
	})
}

func TestABatchIsBoundedButNeverEmpty(t *testing.T) {
	for bytes, want := range map[int]int{0: maxBatchProposals, maxBatchBytes / 4: 3, 2 * maxBatchBytes: 1} {
		each := proposal{PolicyChunk: &openshellv1.PolicyChunk{Rationale: strings.Repeat("x", bytes)}}
		got := firstBatch(slices.Repeat([]proposal{each}, maxBatchProposals+1))
		if len(got) != want {
			t.Errorf("with %d bytes each: got %d proposals, want %d", bytes, len(got), want)
		}
	}
}

func TestAHoldIsRenewedUntilItIsReleased(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		held := fmt.Sprintf("holds [a.test for %d ms]", holdLease.Milliseconds())
		release := f.run.Hold(denial("a.test"))
		f.wantHeard("1 at a.test", held)
		f.flushTogether()
		f.wantHeard()
		time.Sleep(holdLease)
		f.wantHeard(held, held, held)

		f.gateway.fail(errAway)
		time.Sleep(holdLease)
		f.wantHeard()
		f.gateway.fail(nil)
		time.Sleep(holdLease / 3)
		f.wantHeard(held)

		release()
		f.wantHeard("holds []")
		time.Sleep(time.Minute)
		f.wantHeard()
	})
}
