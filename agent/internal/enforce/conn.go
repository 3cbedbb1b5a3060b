package enforce

import (
	"context"
	"crypto/sha256"
	"fmt"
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
	if v.to.Inspection == policy.NotInspected && stage != access.Forward {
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

// AuthorizeRequest judges a request, and in a run that asks, waits for a reviewer.
func (c *Conn) AuthorizeRequest(ctx context.Context, message access.Message, client access.Client) (*access.RequestPermit, error) {
	r, p := c.run, &permit{run: c.run, query: c.query}
	p.query.Request, p.flaw = parseRequest(message)
	key := cacheKey{p.query.subject.Chain, c.to.Host, c.to.Port, sha256.Sum256(fmt.Appendf(nil, "%t %q", c.to.IsOwnListener, p.query.Request))}
	if cached := r.cache.get(key, r.Snapshot()); cached != nil && p.register(cached.snapshot) {
		return p.forRequest(cached.decision), nil
	}
	wait := r.newWait(client)
	defer wait.end()
	for {
		snapshot, err := r.enforcer.unexpired(ctx)
		if err != nil {
			return nil, err
		}
		decision, denial, err := p.judge(snapshot)
		switch {
		case err != nil:
			return nil, err
		case denial.Blocks() && wait.forChange(ctx, denial, snapshot):
		case denial.Blocks():
			r.Reporter.Report(*denial)
			return nil, &access.Error{Denial: *denial}
		case p.register(snapshot):
			if denial == nil {
				r.cache.add(key, verdict{snapshot: snapshot, decision: decision})
			} else if denial.Stage == access.L7 { // Authorize has reported the connection
				r.Reporter.Report(*denial)
			}
			return p.forRequest(decision), nil
		}
	}
}

func (p *permit) forRequest(decision policy.Decision) *access.RequestPermit {
	return &access.RequestPermit{Context: p.ctx, Close: p.close, IsInspected: decision.Inspection != policy.NotInspected}
}

func parseRequest(message access.Message) (*policy.Request, error) {
	request, err := policy.ParseRequest(message.Method, message.Target)
	if err != nil {
		return nil, err
	}
	for name, value := range message.Header {
		if err := request.AddHeader(name, value); err != nil {
			return nil, err
		}
	}
	return request, nil
}
