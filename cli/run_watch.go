package cli

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Past what the agent itself waits for the gateway.
const summaryTimeout = 15 * time.Second

// A runWatch follows a run's denials, across restarts of the agent.
type runWatch struct {
	notices chan string
	stop    context.CancelFunc
	// over says that the command has ended, so that an agent that is gone is not waited for.
	over atomic.Bool
	// These are set by the time that notices is closed.
	summary *agentv1.RunSummary
	err     error
}

func (r *runner) watch(ctx context.Context, daemon *client.Agent, id string) *runWatch {
	w := &runWatch{notices: make(chan string)}
	ctx, w.stop = context.WithCancel(ctx)
	shown := map[string]bool{}
	show := func(line string) {
		if !r.quiet && !shown[line] {
			shown[line] = true
			select {
			case w.notices <- "openshell: " + text.Printable(line):
			case <-ctx.Done():
			}
		}
	}
	go func() {
		defer close(w.notices)
		for {
			wasOver := w.over.Load()
			if w.summary, w.err = followRun(ctx, daemon, id, show); status.Code(w.err) != codes.Unavailable || wasOver {
				return
			}
			time.Sleep(100 * time.Millisecond)
			if !w.over.Load() && ctx.Err() == nil {
				show("the daemon has stopped; until one is started, this command has no network")
			}
		}
	}()
	return w
}

func followRun(ctx context.Context, daemon *client.Agent, id string, show func(string)) (*agentv1.RunSummary, error) {
	stream, err := daemon.WatchRun(ctx, &agentv1.WatchRunRequest{RunId: id})
	for err == nil {
		var event *agentv1.WatchRunResponse
		if event, err = stream.Recv(); event.GetSummary() != nil {
			return event.GetSummary(), nil
		} else if d := event.GetDenial(); d != nil {
			show(describeDenial(d))
		}
	}
	return nil, err
}

func describeDenial(d *agentv1.Denial) string {
	endpoint := text.Endpoint(d.GetHost(), d.GetPort())
	if d.GetUdp() {
		endpoint = "UDP to " + endpoint
	}
	return fmt.Sprintf("denied %s for %s (%s)", endpoint, cmp.Or(d.GetBinary(), "an unknown program"), d.GetReason())
}

// summarize returns once the gateway has the run's proposals. It reports whether anything was denied.
func (r *runner) summarize(w *runWatch, sandbox string) (denied bool) {
	w.over.Store(true)
	defer time.AfterFunc(summaryTimeout, w.stop).Stop()
	for line := range w.notices {
		fmt.Fprintln(r.stderr, line)
	}
	if w.err != nil {
		r.notice("warning: this run's denials may not be stored yet: %s", r.explain(w.err))
		return true
	}
	s := w.summary
	if n := s.GetNoticesShed(); n > 0 {
		r.inform("%s had no notice, because there were too many", text.Count(n, "more denial"))
	}
	if n := s.GetOverLimit(); n > 0 {
		r.inform("the sandbox had too many connections or look-ups at once, and %d failed", n)
	}
	if s.GetSubmitError() != "" {
		r.notice("warning: not every proposal is stored: %s", s.GetSubmitError())
	}
	if n := s.GetRejected(); n > 0 {
		r.inform("the command ran into %s; see: %s", text.Count(n, "rejected proposal"), r.commandLine("rule", "get", sandbox, "--status", "rejected"))
	}
	if n := s.GetProposals(); n > 0 {
		r.inform("%s in sandbox %q; review with: %s", text.Count(n, "proposal"), sandbox, r.commandLine("rule", "get", sandbox))
	}
	return s.GetDenials() > 0
}
