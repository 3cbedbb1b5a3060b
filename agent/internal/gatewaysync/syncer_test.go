package gatewaysync

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/report"
)

func TestAPushIsLoadedOnceAndAcknowledgedAfterTheRunsHaveHeard(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.push(revision(2, "two.test"))
		f.wantHeard("changed", "LOADED 2/0")
		f.wantInForce(2, "two.test")

		f.gateway.push(revision(2, "two.test"))
		time.Sleep(pollInterval)
		f.wantHeard()

		rejected := revision(2, "two.test")
		rejected.RefusalsVersion = 1
		f.gateway.push(rejected)
		f.wantHeard("changed", "LOADED 2/1")
	})
}

func TestAPollOrANewStreamFindsAMissedPush(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.set(revision(2, "two.test"), nil)
		time.Sleep(pollInterval)
		f.wantHeard("changed", "LOADED 2/0")
		f.wantInForce(2, "two.test")

		f.gateway.set(revision(3, "three.test"), nil)
		f.gateway.pushes <- nil
		time.Sleep(time.Second)
		f.wantHeard("changed", "LOADED 3/0")
	})
}

func TestALostAcknowledgementIsRepeatedByOnePoll(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.set(revision(2, "two.test"), errAway)
		f.gateway.pushes <- revision(2, "two.test")
		f.wantHeard("changed")
		f.gateway.fail(nil)
		time.Sleep(3 * pollInterval)
		f.wantHeard("LOADED 2/0")
	})
}

func TestARevisionThatCannotLoadIsReportedOnceAndTheLastStays(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.push(revision(2, "not a host"))
		time.Sleep(2 * pollInterval)
		f.wantHeard("changed", "FAILED 2/0 policy version 2 cannot be loaded")
		f.wantInForce(1, "one.test")
		err := f.Sync(t.Context(), revision(2, "not a host"))
		failures := testutil.ToFloat64(f.client.Metrics.ReloadFailures)
		if err != nil || f.LoadError() == nil || failures != 1 {
			t.Errorf("Sync gave %v, LoadError %v, and %v failures are counted", err, f.LoadError(), failures)
		}
		f.gateway.push(revision(3, "three.test"))
		f.wantHeard("changed", "LOADED 3/0")
	})
}

func TestSyncFailsWithoutAPolicyOrWithoutAStream(t *testing.T) {
	for want, c := range map[codes.Code]struct {
		host string
		err  error
	}{
		codes.OK:                 {"one.test", nil},
		codes.FailedPrecondition: {"not a host", nil},
		codes.Unavailable:        {"one.test", errAway},
		codes.NotFound:           {"one.test", errDeleted},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t)
			f.gateway.set(revision(1, c.host), c.err)
			f.start()
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			err := f.Sync(ctx, revision(1, c.host))
			if waited := ctx.Err() != nil; status.Code(err) != want || waited != (want == codes.Unavailable) {
				t.Errorf("got %v, want %s; it waited: %v", err, want, waited)
			}
		})
	}
}

func TestAnEarlierRevisionIsLoadedOnlyIfTheGatewayHasGoneBack(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		later := revision(2, "two.test")
		later.RefusalsVersion = 4
		f.gateway.push(later)
		f.wantHeard("changed", "LOADED 2/4")
		err := f.Sync(t.Context(), revision(1, "one.test"))
		f.wantHeard()
		f.wantInForce(2, "two.test")
		if err != nil {
			t.Errorf("a revision that a push has overtaken gave %v", err)
		}

		// In turn: earlier rejections, an earlier version, and another policy under the same version.
		for _, c := range []struct {
			restored *config
			want     string
		}{
			{revision(2, "two.test"), "LOADED 2/0"},
			{revision(1, "one.test"), "LOADED 1/0"},
			{revision(1, "other.test"), "LOADED 1/0"},
		} {
			f.gateway.set(c.restored, nil)
			time.Sleep(pollInterval)
			f.wantHeard("changed", c.want)
			f.wantInForce(c.restored.GetVersion(), c.restored.GetPolicyHash())
		}
	})
}

func TestTheRunsHearOfADeletedSandboxButNotOfAGatewayThatIsAway(t *testing.T) {
	withSyncer(t, func(t *testing.T, f *fixture) {
		f.gateway.fail(errAway)
		f.gateway.pushes <- nil
		time.Sleep(pollInterval)
		f.wantHeard()
		f.gateway.fail(errDeleted)
		time.Sleep(time.Second)
		f.wantHeard("deleted") // from the stream
		time.Sleep(pollInterval)
		f.wantHeard("deleted") // from the poll
	})
}

func TestAnAgentLeavesASharedGatewayOnlyOnceItsRunsHaveEnded(t *testing.T) {
	for _, c := range []struct {
		isRemote, hasRun bool
		want             []string
	}{{true, false, []string{"left"}}, {true, true, nil}, {false, false, nil}} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t)
			f.client.Remote = c.isRemote
			f.start()
			f.take()
			if !c.hasRun {
				f.run.Remove()
			}
			f.stop()
			f.wantHeard(c.want...)
			err := f.Flush(t.Context())
			if !errors.Is(err, context.Canceled) {
				t.Errorf("a flush after the end gave %v", err)
			}
		})
	}
}

func TestAnIdleSandboxsMetricsGoWithTheSandbox(t *testing.T) {
	for name, c := range map[string]struct {
		// nextID is that of the name's next syncer, or empty.
		nextID string
		err    error
		series int
	}{
		"it is still there":       {series: 1},
		"the gateway is away":     {err: errAway, series: 1},
		"it is deleted":           {err: errDeleted},
		"it has a syncer again":   {nextID: "id", err: errDeleted, series: 1},
		"another takes its place": {nextID: "other id"},
	} {
		withSyncer(t, func(t *testing.T, f *fixture) {
			f.run.AllowedDirect(1)
			f.stop()
			if c.nextID != "" {
				f.client.NewSyncer(f.enforcer, new(report.Sink).NewSandbox(c.nextID, "box"), f.gateway)
			}
			f.gateway.fail(c.err)
			f.client.ForgetDeleted(t.Context())
			series := testutil.CollectAndCount(f.client.Metrics.Direct)
			if series != c.series {
				t.Errorf("%s: got %d series, want %d", name, series, c.series)
			}
		})
	}
}
