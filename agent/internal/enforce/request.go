package enforce

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strconv"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/policy"
)

// A request is an HTTP request, or a WebSocket message, that is being judged.
type request struct {
	*permit
	sent l7.Request
	// message is nil until the request has been read as GraphQL, JSON-RPC or MCP.
	message *l7.Message
	// wasDetected means that it has been looked at for a protocol that its endpoint does not name.
	wasDetected bool
}

// AuthorizeRequest judges a request, and in a run that asks, waits for a reviewer.
func (c *Conn) AuthorizeRequest(ctx context.Context, sent l7.Request, client access.Client) (*access.RequestPermit, error) {
	r, q := c.run, &request{permit: &permit{run: c.run, query: c.query}, sent: sent}
	q.query.Request, q.flaw = sent.Parse()
	wait := r.newWait(client)
	defer wait.end()
	for {
		snapshot, err := r.enforcer.unexpired(ctx)
		if err != nil {
			return nil, err
		}
		decision, denial, err := q.judgeWhole(snapshot)
		switch {
		case err != nil:
			return nil, err
		case denial.Blocks() && wait.forChange(ctx, denial, snapshot):
		case denial.Blocks():
			return nil, q.refuse(denial)
		case q.open(snapshot, decision):
			if denial != nil && denial.Stage == access.L7 && len(denial.Requests) > 0 { // Authorize has reported the connection
				r.Reporter.Report(*denial)
			}
			return q.toPermit(snapshot, decision), nil
		}
	}
}

// judgeWhole judges a request, and reads its message if the verdict or a proposal depends on that.
func (q *request) judgeWhole(snapshot *Snapshot) (policy.Decision, *access.Denial, error) {
	decision, denial, err := q.judgeCached(snapshot)
	switch {
	case err != nil:
		return decision, nil, err
	case decision.Reason == policy.MessageUnread:
		q.setMessage(l7.Decode(decision.Protocol, q.sent, decision.MessageLimit))
	case isUnlistedREST(decision) && q.message == nil && !q.wasDetected:
		q.wasDetected = true
		q.setMessage(l7.Detect(q.sent))
		if q.message == nil {
			return decision, denial, nil
		}
	default:
		return decision, denial, nil
	}
	return q.judgeCached(snapshot)
}

func isUnlisted(d policy.Decision) bool {
	return d.Reason == policy.RequestNotListed || d.Audit == policy.RequestNotListed
}

func isUnlistedREST(d policy.Decision) bool { return d.Protocol == policy.REST && isUnlisted(d) }

func (q *request) setMessage(m *l7.Message) {
	if m != nil {
		q.message, q.query.Request.Message = m, &m.Message
	}
}

// judgeCached keeps the verdicts that allow, and those that only ask for the message.
// A message is always read whole, and the key has all that the engine is told of it.
func (q *request) judgeCached(snapshot *Snapshot) (policy.Decision, *access.Denial, error) {
	if q.flaw != nil {
		return q.judge(snapshot)
	}
	key := cacheKey{q.query.subject.Chain, q.query.Host, q.query.Port, digestOf(q.query)}
	if cached := q.run.cache.get(key, snapshot); cached != nil {
		return cached.decision, nil, nil
	}
	decision, denial, err := q.judge(snapshot)
	isUnread := decision.Reason == policy.MessageUnread && q.message == nil
	if err == nil && (denial == nil || isUnread) {
		q.run.cache.add(key, verdict{snapshot: snapshot, decision: decision})
	}
	return decision, denial, err
}

// digestOf covers all that is judged of a query's request.
func digestOf(q query) [sha256.Size]byte {
	text := strconv.AppendBool(make([]byte, 0, 512), q.OwnListener)
	add := func(parts ...string) {
		text = append(strconv.AppendInt(text, int64(len(parts)), 10), '[')
		for _, part := range parts {
			text = append(append(strconv.AppendInt(text, int64(len(part)), 10), ':'), part...)
		}
	}
	r := q.Request
	add(r.Method, r.Path, r.Query, r.RawPath, r.MethodOverrides, r.TargetOverrides, string(r.Transport))
	if m := r.Message; m != nil {
		add(m.Protocol, m.Flaw, m.Version)
		for _, o := range m.Operations {
			add(o.Type, o.Name, o.PersistedID, o.Method, o.Tool)
			add(o.Fields...)
		}
	}
	return sha256.Sum256(text)
}

// open registers the request's permit. It returns false if the snapshot has been replaced meanwhile.
func (q *request) open(snapshot *Snapshot, decision policy.Decision) bool {
	judged := q.query.Request
	isRaw := q.sent.Transport == policy.WebSocketUpgrade && judged != nil && q.protocol(decision) == policy.REST
	if isRaw { // a later policy must allow whatever it may send, or cut it
		judged.Transport = policy.WebSocketMessage
	}
	isOpen := q.register(snapshot)
	if isRaw && !isOpen {
		judged.Transport = policy.WebSocketUpgrade
	}
	return isOpen
}

func (q *request) protocol(decision policy.Decision) string {
	switch {
	case q.message != nil:
		return q.message.Protocol
	case decision.Protocol == "":
		return policy.REST
	}
	return decision.Protocol
}

func (q *request) toPermit(snapshot *Snapshot, decision policy.Decision) *access.RequestPermit {
	p := &access.RequestPermit{
		Context: q.ctx, Close: q.close, IsInspected: decision.Inspection != policy.NotInspected, Protocol: q.protocol(decision),
		Terms: snapshot.termsOf(q.query.Request, decision),
	}
	if q.sent.Transport == policy.WebSocketMessage && q.message != nil && len(q.message.Operations) > 0 {
		if o := q.message.Operations[0]; o.Type == "subscription" || o.PersistedID != "" {
			p.Subscription = fmt.Sprint(o)
		}
	}
	return p
}

// refuse reports a denial, and returns its error.
func (q *request) refuse(denial *access.Denial) error {
	if m := q.message; m != nil {
		m.CanResend = m.CanResend && denial.Cause == policy.UnregisteredQuery
		// At these refusals a client tries again by itself: with the whole query, or with an older revision.
		isProbe := denial.Cause == policy.MCPVersion && len(m.Operations) == 1 && m.Operations[0].Method == "server/discover"
		if m.CanResend || isProbe {
			denial.Outcome = access.Expected
		}
	}
	q.run.Reporter.Report(*denial)
	return &access.Error{Denial: *denial, Message: q.message}
}
