package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/tty"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// The answers to a prompt.
const (
	approveKey    = 'y'
	thisRunKey    = 'o'
	everywhereKey = 'e'
	rejectKey     = 'n'
)

const (
	// maxQuestions bounds what is fetched for a run that holds very many. The others move up as these are answered.
	maxQuestions  = 8
	answerTimeout = 30 * time.Second
)

// A heldInbox turns the held connections of one run into questions. It is a [tty.Inbox].
type heldInbox struct {
	*app
	daemon  *client.Agent
	sandbox target
	runID   string

	mu        sync.Mutex
	questions []tty.Question
}

// followHolds returns an inbox that is up to date until ctx ends, across restarts of the agent.
func (r *runner) followHolds(ctx context.Context, daemon *client.Agent, sandbox, runID string) tty.Inbox {
	gateway, err := r.gateway()
	if err != nil {
		return nil
	}
	inbox := &heldInbox{app: r.app, daemon: daemon, sandbox: target{gateway, sandbox}, runID: runID}
	go func() {
		for status.Code(inbox.follow(ctx)) == codes.Unavailable {
			time.Sleep(100 * time.Millisecond)
		}
	}()
	return inbox
}

func (h *heldInbox) follow(ctx context.Context) error {
	defer h.set(nil)
	stream, err := h.daemon.WatchHolds(ctx, &agentv1.WatchHoldsRequest{RunId: h.runID})
	for err == nil {
		var news *agentv1.WatchHoldsResponse
		news, err = stream.Recv()
		h.set(h.questionsFor(ctx, news.GetHolds()))
	}
	return err
}

func (h *heldInbox) set(questions []tty.Question) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.questions = questions
}

func (h *heldInbox) Questions() []tty.Question {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.questions
}

func (h *heldInbox) Review(ctx context.Context, terminal *os.File) {
	h.reviewOn(ctx, terminal, h.sandbox.name)
}

// questionsFor leaves out a proposal that is decided, or that the gateway does not show.
func (h *heldInbox) questionsFor(ctx context.Context, holds []*agentv1.Denial) (questions []tty.Question) {
	for _, attempt := range holds[:min(len(holds), maxQuestions)] {
		found, _ := h.sandbox.GetChunk(ctx,
			&controlv1.GetChunkRequest{Name: h.sandbox.name, ChunkId: attempt.GetChunkId(), OnlyChunk: true})
		proposal := found.GetChunk()
		if proposal.GetStatus() != apiconst.Pending && !proposal.GetExpired() {
			continue
		}
		questions = append(questions, tty.Question{
			ID:      fmt.Sprint(proposal.GetId(), proposal.GetReviewToken(), proposal.GetSecurityNotes()),
			Summary: strings.TrimSpace(present.Endpoint(proposal)+" "+present.OperationName(proposal)) + " for " + present.Program(proposal.GetBinary()),
			Lines:   promptLines(attempt, proposal, len(holds)-1),
			Keys:    string([]byte{approveKey, thisRunKey, everywhereKey, rejectKey}),
			Answer:  func(key byte) (string, error) { return h.answer(proposal, key) },
		})
	}
	return questions
}

// promptLines name the destination again in the question, since long paths could push the start off the screen.
func promptLines(attempt *agentv1.Denial, proposal *openshellv1.PolicyChunk, others int) []string {
	what := present.Wanted(attempt)
	lines := []string{"openshell: " + attempt.GetBinary() + " wants " + what}
	if others > 0 {
		lines[0] += fmt.Sprintf(" (%d more waiting)", others)
	}
	if ancestors := proposal.GetAncestors(); len(ancestors) > 0 {
		lines = append(lines, "  started by: "+strings.Join(listOf(ancestors[:min(len(ancestors), 4)], present.Program), " < "))
	}
	if rule := present.Proposal(proposal); rule != what+" for "+attempt.GetBinary() {
		lines = append(lines, "  the rule allows: "+rule)
	}
	if notes := proposal.GetSecurityNotes(); notes != "" {
		lines = append(lines, "  ! "+notes)
	}
	asked := present.Endpoint(proposal)
	if operation := attempt.GetOperation(); operation != "" {
		asked = operation + " at " + asked
	}
	return append(lines, fmt.Sprintf("Allow %s? [y]es, [o]nly this run, [e]verywhere, [n]o:", asked))
}

// answer decides a proposal as it was shown. It outlasts the run, which an approval may end at once.
func (h *heldInbox) answer(proposal *openshellv1.PolicyChunk, key byte) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), answerTimeout)
	defer cancel()
	what := present.Proposal(proposal)
	if key == thisRunKey {
		_, err := h.daemon.AllowForRun(ctx,
			&agentv1.AllowForRunRequest{RunId: h.runID, ChunkId: proposal.GetId(), Rule: proposal.GetProposedRule()})
		if err != nil {
			return "", errors.New("not allowed: " + h.explain(err))
		}
		return "allowed " + what + ", until this run ends", nil
	}
	request := &controlv1.DecideChunksRequest{
		Name: h.sandbox.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Everywhere: key == everywhereKey,
		Chunks: []*openshellv1.DraftChunkApproval{present.AsShown(proposal)},
	}
	if key == rejectKey {
		request.Verdict = controlv1.Verdict_VERDICT_REJECT
	}
	response, err := h.sandbox.DecideChunks(ctx, request)
	if err != nil {
		return "", errors.New("not decided: " + h.explain(err))
	}
	decided := response.GetDecided()[0]
	outcome := present.Verb(decided) + " " + what
	if decided.GetChunk().GetEverywhere() && key != rejectKey {
		outcome += ", everywhere"
	}
	if problem := response.GetRollout().GetLoadError(); problem != "" {
		outcome += "; it is stored, but not in force: " + problem
	}
	return outcome, nil
}
