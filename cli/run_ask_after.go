package cli

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/internal/tty"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// offerTimeout is how long a script that nobody watches is held up.
const offerTimeout = 10 * time.Second

func (r *runner) isOnTerminal() bool { return r.canAsk() && term.IsTerminal(int(r.stderr.Fd())) }

// offerReview offers the person at the terminal to review what a failed run has proposed.
func (r *runner) offerReview(ctx context.Context, sandbox string, result supervisor.Result, summary *agentv1.RunSummary) {
	hasFailed := result.Status.Exited() && result.Status.ExitStatus() != 0 && result.Key == 0
	if !hasFailed || r.quiet || r.locked || os.Getenv("CI") != "" || !r.isOnTerminal() {
		return
	}
	count := r.countPending(ctx, sandbox, summary)
	if count == 0 {
		return
	}
	question := fmt.Sprintf("review %s now? [y/N]", text.Count(count, "proposal"))
	tty.Offer(ctx, question, offerTimeout, func(ctx context.Context, terminal *os.File) { r.reviewOn(ctx, terminal, sandbox) })
}

// countPending counts a run's proposals that wait for review. The summary's own count leaves out the quiet ones.
func (r *runner) countPending(ctx context.Context, sandbox string, summary *agentv1.RunSummary) int {
	proposed := map[string]bool{}
	for _, attempt := range summary.GetAttempts() {
		if id := attempt.GetChunkId(); id != "" && attempt.GetOutcome() != access.Expected {
			proposed[id] = true
		}
	}
	gateway, err := r.gateway()
	if len(proposed) == 0 || err != nil {
		return int(summary.GetProposals())
	}
	ctx, cancel := context.WithTimeout(ctx, offerTimeout)
	defer cancel()
	draft, err := gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: sandbox, StatusFilter: apiconst.Pending})
	if err != nil { // then the review would fail too
		return 0
	}
	count := 0
	for _, proposal := range draft.GetChunks() {
		if proposed[proposal.GetId()] {
			count++
		}
	}
	return max(count, int(summary.GetProposals()))
}
