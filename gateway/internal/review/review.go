// Package review holds the gateway's rules: what a proposal must look like,
// what a decision changes, and when a revision is made.
//
// An agent submits candidates. Each one becomes a proposal, or is counted on the proposal that has its key.
// An error that is meant for the caller is an [Error]. A call that fails changes nothing.
package review

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/google/uuid"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/policy"
)

// Service applies changes to sandboxes. It is safe for concurrent use.
type Service struct {
	store    *store.Store
	network  policy.Network
	hub      *watch.Hub
	logger   *slog.Logger
	policies *policyCache
	// KeepRevisions is how many each sandbox keeps. Zero keeps all.
	KeepRevisions uint32
	queue         queue
}

// New returns a service that tells hub of each change.
func New(records *store.Store, network policy.Network, hub *watch.Hub, logger *slog.Logger) *Service {
	return &Service{store: records, network: network, hub: hub, logger: logger, policies: newPolicyCache(network)}
}

// Ref is how a request names a sandbox.
type Ref struct {
	text string
	isID bool
}

// Named refers to a sandbox by its name.
func Named(name string) Ref { return Ref{text: name} }

// WithID refers to a sandbox by its id.
func WithID(id string) Ref { return Ref{text: id, isID: true} }

func (r Ref) find(lookUp func(store.Selector) (store.Sandbox, error)) (store.Sandbox, error) {
	which, missing := store.ByName(r.text), "there is no sandbox named "
	switch {
	case !r.isID:
		if err := checkName(r.text); err != nil {
			return store.Sandbox{}, err
		}
	case r.text == "":
		return store.Sandbox{}, invalid("a sandbox id is required")
	default:
		which, missing = store.ByID(r.text), "there is no sandbox with the id "
		if uuid.Validate(r.text) != nil {
			return store.Sandbox{}, errorf(NotFound, "%s%s", missing, quote(r.text))
		}
	}
	sandbox, err := lookUp(which)
	if errors.Is(err, store.ErrNotFound) {
		err = errorf(NotFound, "%s%s", missing, quote(r.text))
	}
	return sandbox, err
}

// View runs read on a snapshot in which the sandbox exists.
func (s *Service) View(ctx context.Context, ref Ref, read func(store.Tx, store.Sandbox) error) error {
	return s.store.View(ctx, func(tx store.Tx) error {
		sandbox, err := ref.find(tx.Sandbox)
		if err != nil {
			return err
		}
		return read(tx, sandbox)
	})
}

// Result is the state in which a change left a sandbox.
type Result struct {
	Sandbox store.Sandbox
	// Revised is true if the change made a revision.
	Revised bool
	// Agents are those that were watching the sandbox's policy.
	Agents []string
}

// follow takes the result of a later change of the same sandbox.
func (r *Result) follow(later Result) {
	later.Revised = later.Revised || r.Revised
	*r = later
}

// A change is one transaction on a sandbox whose row is locked.
type change struct {
	network  policy.Network
	policies *policyCache
	ctx      context.Context
	tx       store.Tx
	sandbox  store.Sandbox
	actor    string
	nowMs    int64
	topics   watch.Topics
	revised  *activePolicy
	// replaced holds the approved proposals whose new rule is in no revision yet.
	replaced []*store.Proposal
}

func (s *Service) newChange(ctx context.Context, tx store.Tx, locked store.Sandbox, actor string) *change {
	return &change{
		network: s.network, policies: s.policies,
		ctx: ctx, tx: tx, sandbox: locked, actor: actor, nowMs: time.Now().UnixMilli(),
	}
}

// update locks a sandbox, applies a change to it in one transaction, and then wakes its watchers.
func (s *Service) update(ctx context.Context, ref Ref, actor string, apply func(*change) error) (Result, error) {
	return s.lockAndUpdate(ctx, func(tx store.Tx) (store.Sandbox, error) { return ref.find(tx.LockSandbox) }, actor, apply)
}

func (s *Service) lockAndUpdate(
	ctx context.Context, lock func(store.Tx) (store.Sandbox, error), actor string, apply func(*change) error,
) (Result, error) {
	var applied *change
	err := s.store.Update(ctx, func(tx store.Tx) error {
		applied = nil
		before, err := lock(tx)
		if err != nil {
			return err
		}
		c := s.newChange(ctx, tx, before, actor)
		if err := apply(c); err != nil {
			return err
		}
		applied = c
		if c.sandbox == before {
			return nil
		}
		if keep := s.KeepRevisions; keep > 0 && c.sandbox.PolicyVersion > max(keep, before.PolicyVersion) {
			if err := tx.PruneRevisions(c.sandbox.ID, c.sandbox.PolicyVersion-keep+1); err != nil {
				return err
			}
		}
		c.topics |= watch.Records
		return tx.SaveSandbox(c.sandbox)
	})
	if applied == nil {
		return Result{}, err
	}
	if applied.revised != nil && err == nil {
		s.policies.latest.Add(applied.sandbox.ID, applied.revised)
	}
	result := Result{
		Sandbox: applied.sandbox, Revised: applied.topics&watch.Policy != 0,
		Agents: s.hub.AgentsWatching(applied.sandbox.ID, watch.Policy),
	}
	// Also after an error: a commit may go through although its answer is lost.
	s.hub.Notify(applied.sandbox.ID, applied.topics)
	return result, err
}

// record adds a line to the history. proposalID is empty if the event is not about a proposal.
func (c *change) record(event store.EventType, proposalID, description string) error {
	c.topics |= watch.Records
	return c.tx.AppendEvent(c.sandbox.ID, store.Event{
		TimestampMs: c.nowMs, Type: event, ProposalID: proposalID, Actor: c.actor, Description: description,
	})
}
