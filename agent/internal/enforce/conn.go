package enforce

import (
	"context"
	"sync"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

// A permit is a connection or a request that is open. Each new snapshot judges it again.
type permit struct {
	run   *Run
	query query
	// flaw is why a request could not be parsed. Its query then has none.
	flaw error
	// content is guarded by Enforcer.mu.
	content access.Content

	ctx    context.Context
	revoke context.CancelFunc
	close  func()
	closed chan struct{}
}

// An openPermit is a permit with its content at the moment of a swap.
type openPermit struct {
	*permit
	content access.Content
}

// register returns false if the snapshot that allowed the permit has been replaced meanwhile.
func (p *permit) register(allowedBy *Snapshot) bool {
	e := p.run.enforcer
	p.ctx, p.revoke = context.WithCancel(context.Background())
	p.closed = make(chan struct{})
	p.close = sync.OnceFunc(func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.permits, p)
		close(p.closed)
	})
	return e.ifCurrent(allowedBy, func() { e.permits[p] = struct{}{} })
}

// judge is Run.judge, and refuses a request that could not be parsed where rules are enforced.
func (p *permit) judge(snapshot *Snapshot) (policy.Decision, *access.Denial, error) {
	decision, denial, err := p.run.judge(snapshot, p.query)
	if err == nil && p.flaw != nil && !denial.Blocks() && decision.Inspection == policy.Enforced {
		denial = new(p.run.Violation(p.query.subject, p.query.access(), p.flaw.Error()))
	}
	return decision, denial, err
}

// isAllowed reports whether a snapshot allows the permit with some content. An error denies.
func (p *permit) isAllowed(snapshot *Snapshot, content access.Content) bool {
	decision, denial, err := p.judge(snapshot)
	mayPassUnread := decision.Inspection != policy.Enforced || (content == access.OpaqueTLS && decision.SkipsTLS)
	return err == nil && !denial.Blocks() && (content == 0 || mayPassUnread)
}

// revokeDenied cancels the permits that a snapshot does not allow, and returns them.
func revokeDenied(snapshot *Snapshot, open []openPermit) (revoked []*permit) {
	for _, p := range open {
		if p.ctx.Err() == nil && !p.isAllowed(snapshot, p.content) {
			p.revoke()
			p.run.Reporter.Revoked(p.query.subject, p.query.access())
			revoked = append(revoked, p.permit)
		}
	}
	return revoked
}

// Conn is an [access.Permit].
type Conn struct {
	*permit
	to access.Destination
}

// open returns nil if the verdict's snapshot has been replaced meanwhile.
func (r *Run) open(v verdict, stage access.Stage) *Conn {
	conn := &Conn{&permit{run: r, query: v.query}, v.to}
	conn.query.stage = stage
	if !v.to.IsRead() && stage != access.Forward {
		conn.content = access.Opaque
	}
	if !conn.register(v.snapshot) {
		return nil
	}
	return conn
}

// Destination returns where the connection may lead.
func (c *Conn) Destination() access.Destination { return c.to }

// Context is cancelled when a new policy denies the connection.
func (c *Conn) Context() context.Context { return c.ctx }

// Close says that the connection has ended.
func (c *Conn) Close() { c.close() }

// PassUnread reports whether bytes may go over an inspected connection without being judged.
func (c *Conn) PassUnread(content access.Content) bool {
	for {
		snapshot := c.run.Snapshot()
		if !c.isAllowed(snapshot, content) {
			return false
		}
		if c.run.enforcer.ifCurrent(snapshot, func() { c.content = content }) {
			return true
		}
	}
}
