// Package auth authenticates the gateway's callers, and authorises their calls.
package auth

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/pki"
)

// Caller is whoever makes a call. The zero value may do nothing.
type Caller struct {
	pki.Identity
	// Peer is set on the local socket, whose callers are admins.
	peer.Peer
	// by is "token" or "cert", and empty on the local socket.
	by string
	// ends is when the credential expires, or zero. revoked ends when it is revoked, and is nil unless it is a token.
	ends    time.Time
	revoked context.Context
}

type callerKey struct{}

// CallerOf returns the caller that Authorize has let in.
func CallerOf(ctx context.Context) Caller {
	caller, _ := ctx.Value(callerKey{}).(Caller)
	return caller
}

// IsRemote is false on the local socket.
func (c Caller) IsRemote() bool { return c.by != "" }

// Actor names the caller for the history, so that no token can pass for a local user.
func (c Caller) Actor() string {
	if !c.IsRemote() {
		return c.Peer.Name()
	}
	return c.by + ":" + c.Identity.Name
}

// Permit returns why the caller may not use a sandbox, or nil.
func (c Caller) Permit(sandbox string) error {
	matches := func(pattern string) bool {
		matched, _ := path.Match(pattern, sandbox) // a bad pattern matches nothing
		return matched
	}
	if c.Role != pki.Agent || (sandbox != "" && slices.ContainsFunc(c.Sandboxes, matches)) {
		return nil
	}
	return status.Errorf(codes.PermissionDenied, "%s may use only the sandboxes named %s", c.Actor(),
		strings.Join(c.Sandboxes, ", "))
}

// WhileValid returns a context that ends with the caller's credential.
func WhileValid(ctx context.Context) (context.Context, context.CancelFunc) {
	caller := CallerOf(ctx)
	ctx, cancel := context.WithCancel(ctx)
	if !caller.ends.IsZero() {
		timer := time.AfterFunc(time.Until(caller.ends), cancel)
		context.AfterFunc(ctx, func() { timer.Stop() })
	}
	if caller.revoked != nil {
		stop := context.AfterFunc(caller.revoked, cancel)
		context.AfterFunc(ctx, func() { stop() })
	}
	return ctx, cancel
}
