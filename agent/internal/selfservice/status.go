package selfservice

import (
	"context"
	"net/http"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	usualWait, longestWait = 60, 300 // seconds
	maxWaiters             = 8
	// A waiter asks the gateway no more often than this, however much changes.
	waitPause = 100 * time.Millisecond
)

type chunkStatus struct {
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

func (s chunkStatus) isSettled() bool {
	return s.Status == "rejected" || (s.Reloaded != nil && *s.Reloaded)
}

func (c call) status(id string, waits bool) {
	state, err := c.look(id)
	if waits && err == nil && !state.isSettled() {
		waiters := &c.run.Sandbox.Asking.Waiters
		if waiters.Add(1) > maxWaiters {
			waiters.Add(-1)
			c.tooFast()
			return
		}
		defer waiters.Add(-1)
		state, err = c.await(id, time.Duration(c.number("timeout", usualWait, longestWait))*time.Second)
	}
	switch {
	case status.Code(err) == codes.NotFound:
		c.fail(http.StatusNotFound, "chunk_not_found", "there is no such chunk; it may have been cleared, or another rule may allow the access by now")
	case err != nil:
		c.fail(http.StatusBadGateway, "gateway_lookup_failed", "the gateway did not answer; try again later")
	default:
		reply(c, http.StatusOK, state)
	}
}

func (c call) look(id string) (chunkStatus, error) {
	if uuid.Validate(id) != nil { // a prefix would let it list the others
		return chunkStatus{}, status.Error(codes.NotFound, "")
	}
	ctx, cancel := context.WithTimeout(c.request.Context(), callTimeout)
	defer cancel()
	found, err := c.Gateway.GetChunk(ctx, &controlv1.GetChunkRequest{Name: c.run.Sandbox.Name, ChunkId: id, OnlyChunk: true})
	chunk := found.GetChunk()
	state := chunkStatus{
		ID: chunk.GetId(), Status: chunk.GetStatus(), RuleName: chunk.GetRuleName(), Binary: chunk.GetBinary(),
		RejectionReason: chunk.GetRejectionReason(), Validation: chunk.GetValidationResult(), ReviewToken: chunk.GetReviewToken(),
	}
	if isApproved(chunk) { // a locked run has no version, and never loads one
		state.Reloaded = new(c.run.Revision().Version >= found.GetPolicyVersion())
	}
	return state, err
}

func isApproved(chunk *openshellv1.PolicyChunk) bool { return chunk.GetStatus() == "approved" }

func (c call) await(id string, patience time.Duration) (chunkStatus, error) {
	ctx, cancel := context.WithTimeout(c.request.Context(), patience)
	defer cancel()
	changes, err := c.Gateway.WatchChanges(ctx, &controlv1.WatchChangesRequest{Name: c.run.Sandbox.Name})
	for state := (chunkStatus{}); err == nil; time.Sleep(waitPause) {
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
		if state, err = c.look(id); state.isSettled() {
			return state, err
		}
	}
	return chunkStatus{}, err
}
