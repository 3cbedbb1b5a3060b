package proxy

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// A permit is a connection of a client that has been authorised. If it is revoked, the client is aborted.
type permit struct {
	access.Permit
	to     access.Destination
	client *client
	stage  access.Stage
}

// authorize judges a connection of the client. A refusal is an [*access.Error].
func (c *client) authorize(ctx context.Context, host string, port uint16, stage access.Stage) (*permit, error) {
	defer c.isJudged.Store(true)
	allowed, err := c.session.Policy.Authorize(ctx, c.subject, access.Access{Host: host, Port: port, Stage: stage}, c)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(allowed.Context(), func() {
		c.abort()
		allowed.Close()
	})
	p := &permit{allowed, allowed.Destination(), c, stage}
	c.permit.Store(p)
	return p, nil
}

func (p *permit) access() access.Access {
	return access.Access{Host: p.to.Host, Port: p.to.Port, Stage: p.stage}
}

func (p *permit) endpoint() string { return text.Endpoint(p.to.Host, p.to.Port) }

// plainProxy returns the upstream proxy if it is to be sent whole requests, and otherwise nil. Most refuse a tunnel to port 80.
func (p *permit) plainProxy() *egress.Proxy {
	if p.to.Port != 80 || p.to.ViaProxy != p.endpoint() {
		return nil
	}
	return p.client.session.proxy.Upstream
}

// refuse reports that what was sent over the connection is not allowed.
func (p *permit) refuse(reason string) {
	s := p.client.session
	s.Report(s.Policy.Violation(p.client.subject, p.access(), reason))
}

// unreachable reports that the server did not answer.
func (p *permit) unreachable(cause error) {
	reason := cause.Error()
	if errno, ok := errors.AsType[syscall.Errno](cause); ok {
		reason = errno.Error() // without the ports, which would make each failure a kind of its own
	}
	p.report(access.Unreachable, reason)
}

func (p *permit) report(outcome access.Outcome, reason string) {
	p.client.session.Report(access.Denial{Subject: p.client.subject, Access: p.access(), Count: 1, Outcome: outcome, Reason: reason})
}

// authorizeRequest judges a request in any version of HTTP. authorities are the hosts that it names.
// revoke is called if a later policy denies it before its Close. A refusal is a *problem.
func (p *permit) authorizeRequest(ctx context.Context, message l7.Request, authorities []string, revoke func()) (*access.RequestPermit, error) {
	const why = "its Host header names another host or port" // which is not quoted: headers are never kept
	for _, authority := range authorities {
		if !p.mayName(authority) {
			p.refuse(why)
			return nil, new(mismatch(p, why))
		}
	}
	allowed, err := p.AuthorizeRequest(ctx, message, p.client)
	if err != nil {
		return nil, p.client.explain(err, message.Method, message.Target)
	}
	context.AfterFunc(allowed.Context, func() {
		revoke()
		allowed.Close()
	})
	return allowed, nil
}

// mayName reports whether a request may name an authority. As in a tunnel, the port counts only on an inspected endpoint.
func (p *permit) mayName(authority string) bool {
	isInspected := p.to.IsRead()
	if authority == "" || p.to.Host == policy.Localhost || (!isInspected && !p.to.IsByName()) {
		return true
	}
	host, err := policy.NormalizeHost(authority)
	port := p.to.Port
	if strings.LastIndex(authority, ":") > strings.LastIndex(authority, "]") {
		host, port, err = policy.SplitHostPort(authority)
	}
	return err == nil && host == p.to.Host && (port == p.to.Port || !isInspected)
}
