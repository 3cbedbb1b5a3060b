package selfservice

import (
	"context"
	"net/http"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/apiconst"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	usualWait, longestWait = 60, 300 // seconds
	// A waiter asks the gateway no more often than this, however much changes.
	waitPause = 100 * time.Millisecond
)

type proposalStatus struct {
	ID              string `json:"chunk_id"`
	Status          string `json:"status"`
	RuleName        string `json:"rule_name"`
	Binary          string `json:"binary"`
	RejectionReason string `json:"rejection_reason"`
	Validation      string `json:"validation_result"`
	ReviewToken     string `json:"review_token"`
	Reloaded        *bool  `json:"policy_reloaded,omitempty"`
	TimedOut        bool   `json:"timed_out,omitempty"`
}

func (s proposalStatus) isSettled() bool {
	return s.Status == apiconst.Rejected || (s.Reloaded != nil && *s.Reloaded)
}

func (c call) status() { c.replyWith(c.look(c.request.PathValue("id"))) }

func (c call) wait() {
	id := c.request.PathValue("id")
	state, err := c.look(id)
	if err != nil || state.isSettled() {
		c.replyWith(state, err)
		return
	}
	if !c.run.Limits.waiters.TryAcquire(1) {
		c.tooFast()
		return
	}
	defer c.run.Limits.waiters.Release(1)
	c.replyWith(c.await(id, time.Duration(c.number("timeout", usualWait, longestWait))*time.Second))
}

func (c call) replyWith(state proposalStatus, err error) {
	switch {
	case status.Code(err) == codes.NotFound:
		c.fail(http.StatusNotFound, "chunk_not_found", "there is no such proposal; it may have been cleared, or another rule may allow the access by now")
	case err != nil:
		c.fail(http.StatusBadGateway, "gateway_lookup_failed", "the gateway did not answer; try again later")
	default:
		reply(c, http.StatusOK, state)
	}
}

func (c call) look(id string) (proposalStatus, error) {
	if uuid.Validate(id) != nil { // a prefix would let it list the others
		return proposalStatus{}, status.Error(codes.NotFound, "")
	}
	ctx, cancel := context.WithTimeout(c.request.Context(), callTimeout)
	defer cancel()
	found, err := c.service.Gateway.GetChunk(ctx, &controlv1.GetChunkRequest{Name: c.run.SandboxName, ChunkId: id, OnlyChunk: true})
	proposal := found.GetChunk()
	if !apiconst.IsNetworkKind(proposal.GetKind()) {
		return proposalStatus{}, status.Error(codes.NotFound, "")
	}
	state := proposalStatus{
		ID: proposal.GetId(), Status: proposal.GetStatus(), RuleName: proposal.GetRuleName(), Binary: proposal.GetBinary(),
		RejectionReason: proposal.GetRejectionReason(), Validation: proposal.GetValidationResult(), ReviewToken: proposal.GetReviewToken(),
	}
	if isApproved(proposal) { // a locked run has no version, and never loads one
		state.Reloaded = new(c.run.Snapshot().Version >= found.GetPolicyVersion())
	}
	return state, err
}

func isApproved(proposal *openshellv1.PolicyChunk) bool {
	return proposal.GetStatus() == apiconst.Approved
}

func (c call) await(id string, timeout time.Duration) (proposalStatus, error) {
	ctx, cancel := context.WithTimeout(c.request.Context(), timeout)
	defer cancel()
	changes, err := c.service.Gateway.WatchChanges(ctx, &controlv1.WatchChangesRequest{Name: c.run.SandboxName})
	for state := (proposalStatus{}); err == nil; time.Sleep(waitPause) {
		if state.Reloaded == nil { // once it is approved, only the load is waited for
			_, err = changes.Recv()
		}
		if ctx.Err() != nil || status.Code(err) == codes.DeadlineExceeded {
			state, err = c.look(id)
			state.TimedOut = !state.isSettled()
			return state, err
		} else if err != nil {
			break
		}
		state, err = c.look(id)
		if state.isSettled() {
			return state, err
		}
	}
	return proposalStatus{}, err
}
