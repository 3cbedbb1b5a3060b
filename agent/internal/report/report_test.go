package report

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/leaktest"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

func TestMain(m *testing.M) { leaktest.Main(m) }

const curl = "/usr/bin/curl"

func denial(host string) access.Denial {
	return access.Denial{
		Subject: access.Subject{Program: curl}, Access: access.Access{Host: host, Port: 443, Stage: access.Connect},
		Count: 1, Outcome: access.Denied, Reason: "no rule", Proposable: true,
	}
}

func deniedRequest(path string) access.Denial {
	d := denial("a.example.com")
	d.Stage, d.Requests = access.L7, []access.Request{{Method: "GET", Path: path}}
	return d
}

// A fixture is a sandbox with one run.
type fixture struct {
	*Sandbox
	run      *Run
	registry *prometheus.Registry
	log      bytes.Buffer
}

func newFixture() *fixture {
	f := &fixture{registry: prometheus.NewRegistry()}
	sink := &Sink{Metrics: NewMetrics(f.registry), Logger: slog.New(slog.NewTextHandler(&f.log, nil))}
	f.Sandbox = sink.NewSandbox("id", "box")
	f.run = f.addRun("one", nil)
	return f
}

func (f *fixture) addRun(id string, saved *state.Summary) *Run {
	return f.AddRun(RunSetup{
		ID: id, Saved: saved,
		Expects:    func(host string, _ uint16) bool { return host == "expected.example.com" },
		CanReplace: func(string) bool { return false },
	})
}

func (f *fixture) dropped(kind string) int {
	return int(testutil.ToFloat64(f.sink.Metrics.Dropped.WithLabelValues(f.Name, kind)))
}

func (f *fixture) denials() int {
	return int(testutil.ToFloat64(f.sink.Metrics.Denials.WithLabelValues(f.Name, string(access.Connect))))
}

func (f *fixture) takeUrgent() bool {
	select {
	case <-f.Urgent:
		return true
	default:
		return false
	}
}

func (f *fixture) recent() []*agentv1.Denial {
	news, _ := f.sink.Recent.read(f.ID, &cursor{})
	return news.GetDenials()
}

// finish ends a run, and returns its summary.
func finish(run *Run) (summary *agentv1.RunSummary) {
	run.Finish(Ending{})
	_ = run.Watch(context.Background(), func(event *agentv1.WatchRunResponse) error {
		summary = event.GetSummary()
		return nil
	})
	return summary
}

func wantAttempts(t *testing.T, attempts []*agentv1.Denial, want ...string) {
	t.Helper()
	var got []string
	for _, a := range attempts {
		got = append(got, strings.TrimSpace(fmt.Sprintf("%d %s %s%s %s", a.Count, a.Outcome, a.Host, a.Path, a.ChunkId)))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEachOutcomeIsCountedWhereItBelongs(t *testing.T) {
	type counts struct{ metric, denials, unexpected, recent, uploads int }
	for outcome, want := range map[access.Outcome]counts{
		access.Denied:      {metric: 6, denials: 6, unexpected: 6, recent: 2},
		access.Rejected:    {metric: 6, denials: 6, recent: 2},
		access.Expected:    {metric: 6, denials: 6, recent: 2},
		access.Audited:     {recent: 1},
		access.Undelivered: {recent: 2, uploads: 2},
		access.Learned:     {},
		access.Unreachable: {},
	} {
		f := newFixture()
		d := denial("a.example.com")
		d.Outcome, d.Count = outcome, 3
		f.run.Report(d)
		f.run.Report(d)
		summary := finish(f.run)
		got := counts{f.denials(), int(summary.GetDenials()), int(summary.GetUnexpected()), len(f.recent()), f.dropped(DroppedUpload)}
		if got != want {
			t.Errorf("%s: got %+v, want %+v", outcome, got, want)
		}
		wantAttempts(t, summary.GetAttempts(), "6 "+outcome+" a.example.com")
	}
}

func TestOnlyTheFirstDenialOfAKindIsUrgent(t *testing.T) {
	f := newFixture()
	hopeless := denial("b.example.com")
	hopeless.Proposable = false
	var got []bool
	for _, d := range []access.Denial{denial("a.example.com"), denial("a.example.com"), hopeless} {
		f.run.Report(d)
		got = append(got, f.takeUrgent())
	}
	taken := f.Denials.Take()
	if !slices.Equal(got, []bool{true, false, false}) || len(taken) != 1 || taken[0].Count != 2 {
		t.Errorf("urgent: %v; proposed: %v", got, taken)
	}
}

func TestADenialThatTheAggregatorDropsIsNotShownAsProposed(t *testing.T) {
	f := newFixture()
	f.run.Report(deniedRequest("/files/*"))
	inSummary := finish(f.run).GetAttempts()[0].GetProposed()
	inRecent := f.recent()[0].GetProposed()
	if inSummary || inRecent || f.dropped(DroppedProposal) != 1 {
		t.Errorf("proposed in the summary: %t; among the recent: %t; %d dropped", inSummary, inRecent, f.dropped(DroppedProposal))
	}
}

func TestAFloodIsCountedExactlyButLoggedAtALimitedRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		for range 2 {
			for range 300 {
				f.run.Report(denial("a.example.com"))
			}
			time.Sleep(time.Second)
		}
		lines := strings.Count(f.log.String(), "\n")
		if lines != 220 || f.dropped(DroppedLogLine) != 380 || f.denials() != 600 {
			t.Errorf("%d lines were logged and %d dropped, for %d denials", lines, f.dropped(DroppedLogLine), f.denials())
		}
		f.Sandbox = f.sink.NewSandbox("other id", "other")
		f.addRun("two", nil).Report(denial("a.example.com"))
		if !strings.Contains(f.log.String(), "sandbox=other") {
			t.Error("one sandbox's flood has silenced another")
		}
	})
}

func TestForgetRemovesEverySeriesOfOneSandbox(t *testing.T) {
	f := newFixture()
	m := f.sink.Metrics
	var counts []int
	for _, name := range []string{"kept", "gone"} {
		f.Sandbox = f.sink.NewSandbox(name, name)
		run := f.addRun("one", nil)
		run.AllowedDirect(1)
		run.ReportLost(1)
		m.ReloadFailures.WithLabelValues(name).Inc()
		m.ModelCalls.WithLabelValues(name, "answered").Inc()
		m.PolicyVersion.WithLabelValues(name).Set(1)
		counts = append(counts, testutil.CollectAndCount(f.registry))
	}
	m.Forget("gone")
	if left := testutil.CollectAndCount(f.registry); left != counts[0] || left == counts[1] {
		t.Errorf("%d series are left, where one and two sandboxes have %v", left, counts)
	}
}
