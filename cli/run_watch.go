package cli

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Past what the agent itself waits for the gateway.
const summaryTimeout = 15 * time.Second

// A runWatch follows a run's denials, across restarts of the agent.
type runWatch struct {
	notices chan string
	// ctx ends with stop.
	ctx  context.Context
	stop context.CancelFunc
	// over says that the command has ended, so that an agent that is gone is not waited for.
	over atomic.Bool
	// These are set by the time that notices is closed.
	summary *agentv1.RunSummary
	err     error
}

func (r *runner) watch(ctx context.Context, daemon *client.Agent, sandbox, id string) *runWatch {
	w := &runWatch{notices: make(chan string)}
	ctx, w.stop = context.WithCancel(ctx)
	w.ctx = ctx
	shown := map[string]bool{}
	send := func(line string) {
		select {
		case w.notices <- "openshell: " + text.Printable(line):
		case <-ctx.Done():
		}
	}
	show := func(line string) {
		if line != "" && !r.quiet && !shown[line] {
			shown[line] = true
			send(line)
		}
	}
	tell := func(d *agentv1.Denial) { show(r.noticeOf(sandbox, d)) }
	go func() {
		defer close(w.notices)
		for {
			wasOver := w.over.Load()
			w.summary, w.err = followRun(ctx, daemon, id, tell)
			if w.wasNotTakenOver() {
				send("warning: " + status.Convert(w.err).Message())
			}
			if status.Code(w.err) != codes.Unavailable || wasOver {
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

// wasNotTakenOver reports whether a new agent could not resume the run, which then has no network until it ends.
func (w *runWatch) wasNotTakenOver() bool { return status.Code(w.err) == codes.FailedPrecondition }

func followRun(ctx context.Context, daemon *client.Agent, id string, tell func(*agentv1.Denial)) (*agentv1.RunSummary, error) {
	stream, err := daemon.WatchRun(ctx, &agentv1.WatchRunRequest{RunId: id})
	for err == nil {
		var event *agentv1.WatchRunResponse
		if event, err = stream.Recv(); event.GetSummary() != nil {
			return event.GetSummary(), nil
		} else if d := event.GetDenial(); d != nil {
			tell(d)
		}
	}
	return nil, err
}

// noticeOf returns nothing for what is denied quietly.
func (r *runner) noticeOf(sandbox string, d *agentv1.Denial) string {
	switch d.GetOutcome() {
	case access.Denied:
		return fmt.Sprintf("denied %s (%s)", present.Attempt(d), d.GetReason())
	case access.Learned:
		return "learned " + present.Attempt(d)
	case access.Unreachable:
		return fmt.Sprintf("%s is allowed, but did not answer (%s)", present.Attempt(d), d.GetReason())
	case access.Stray:
		return fmt.Sprintf("sent to %s, but %s", present.Attempt(d), d.GetReason())
	case access.Sending:
		return fmt.Sprintf("%s has not taken all that was sent yet; the daemon goes on sending, and if that fails, it shows in: %s",
			text.Endpoint(d.GetHost(), uint16(d.GetPort())), r.commandLine("denials", sandbox))
	case access.Held:
		answer := "review with: " + r.commandLine("rule", "get", sandbox)
		if id := d.GetChunkId(); id != "" {
			answer = "allow it with: " + r.commandLine("rule", "approve", sandbox, "--"+proposalIDFlag, present.ShortID(id))
		}
		return fmt.Sprintf("holding %s for up to %s; %s", present.Attempt(d), &r.ask, answer)
	}
	return ""
}

// summarize returns once the gateway has the run's proposals, or with nil if the agent is gone.
func (r *runner) summarize(w *runWatch, sandbox string) *agentv1.RunSummary {
	w.over.Store(true)
	defer time.AfterFunc(summaryTimeout, w.stop).Stop()
	for line := range w.notices {
		fmt.Fprintln(r.stderr, line)
	}
	if w.wasNotTakenOver() { // a notice has said so
		return nil
	}
	if w.err != nil {
		r.notice("warning: this run's denials may not be stored yet: %s", r.explain(w.err))
		return nil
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
	if n := s.GetExpired(); n > 0 {
		r.inform("the command ran into %s; see: %s", text.Count(n, "expired approval"), r.commandLine("rule", "get", sandbox, "--status", "rejected"))
	}
	if n := s.GetProposals(); n > 0 {
		r.inform("%s in sandbox %q; review with: %s", text.Count(n, "proposal"), sandbox, r.commandLine("rule", "get", sandbox))
	}
	return s
}
