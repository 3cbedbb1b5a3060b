// Package review holds the gateway's rules: what a proposal must look like, which
// chunk takes it, what a decision changes, and when a revision is made.
//
// An error that is the caller's doing is a gRPC status. Any error changes nothing.
package review

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/google/uuid"
	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/policy"
)

const cachedPolicies = 256

// Desk applies changes to sandboxes. It is safe for concurrent use.
type Desk struct {
	store   *store.Store
	network policy.Network
	hub     *watch.Hub
	logger  *slog.Logger
	active  *lru.Cache[string, *activePolicy] // by sandbox id
	// KeepRevisions is how many each sandbox keeps. Zero keeps all.
	KeepRevisions uint32
	queue         queue
}

// New returns a desk that tells hub of each change.
func New(s *store.Store, network policy.Network, hub *watch.Hub, logger *slog.Logger) *Desk {
	active, _ := lru.New[string, *activePolicy](cachedPolicies) // fails only for a size below 1
	return &Desk{store: s, network: network, hub: hub, logger: logger, active: active}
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
			return store.Sandbox{}, status.Error(codes.NotFound, missing+quote(r.text))
		}
	}
	sandbox, err := lookUp(which)
	if errors.Is(err, store.ErrNotFound) {
		err = status.Error(codes.NotFound, missing+quote(r.text))
	}
	return sandbox, err
}

// View runs read on a snapshot in which the sandbox exists.
func (d *Desk) View(ctx context.Context, ref Ref, read func(store.Tx, store.Sandbox) error) error {
	return d.store.View(ctx, func(tx store.Tx) error {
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

// A change is one transaction on a sandbox whose row is locked.
type change struct {
	*Desk
	ctx     context.Context
	tx      store.Tx
	sandbox store.Sandbox
	actor   string
	nowMs   int64
	topics  watch.Topics
	revised *activePolicy
	// replaced holds the approved chunks whose new rule is in no revision yet.
	replaced []*store.Chunk
}

func (d *Desk) update(ctx context.Context, ref Ref, actor string, apply func(*change) error) (Result, error) {
	return d.lockAndUpdate(ctx, func(tx store.Tx) (store.Sandbox, error) { return ref.find(tx.LockSandbox) }, actor, apply)
}

func (d *Desk) lockAndUpdate(ctx context.Context, lock func(store.Tx) (store.Sandbox, error), actor string, apply func(*change) error) (Result, error) {
	var applied *change
	err := d.store.Update(ctx, func(tx store.Tx) error {
		applied = nil
		before, err := lock(tx)
		if err != nil {
			return err
		}
		c := &change{Desk: d, ctx: ctx, tx: tx, sandbox: before, actor: actor, nowMs: time.Now().UnixMilli()}
		if err := apply(c); err != nil {
			return err
		}
		if applied = c; c.sandbox == before {
			return nil
		}
		if keep := d.KeepRevisions; keep > 0 && c.sandbox.PolicyVersion > max(keep, before.PolicyVersion) {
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
		d.active.Add(applied.sandbox.ID, applied.revised)
	}
	result := Result{applied.sandbox, applied.topics&watch.Policy != 0, d.hub.AgentsWatching(applied.sandbox.ID, watch.Policy)}
	d.hub.Notify(applied.sandbox.ID, applied.topics) // also after an error: a commit may go through although its answer is lost
	return result, err
}

// record adds a line to the history. chunkID is empty if the event is not about a chunk.
func (c *change) record(event store.EventType, chunkID, description string) error {
	c.topics |= watch.Records
	return c.tx.AppendEvent(c.sandbox.ID, store.Event{
		TimestampMs: c.nowMs, Type: event, ChunkID: chunkID, Actor: c.actor, Description: description,
	})
}
