// Package proxy carries the connections of runs: those to the HTTP proxy, and those that the hooks
// have captured. It has each authorised, dials the server, and then tunnels the bytes or inspects the requests.
//
// It knows neither the kernel nor the policy engine. What it needs of them is in [Workload].
package proxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/netip"
	"sync"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/internal/access"
)

// Authorizer judges a run's connections.
type Authorizer interface {
	// Authorize has reported a refusal, which is an [*access.Error], and any other failure too.
	Authorize(context.Context, access.Subject, access.Access, access.Client) (access.Permit, error)
	// Violation returns the denial for something that was sent over an allowed connection.
	Violation(subject access.Subject, what access.Access, reason string) access.Denial
	// Forget drops what is cached of a host that has not answered.
	Forget(host string)
}

// DirectPath lets later connections like a relayed one pass by the proxy.
type DirectPath interface {
	MayGoDirect(subject access.Subject, synthetic netip.AddrPort, to access.Destination) bool
	// Offer takes the connection's first bytes, as they arrived, once they are known to name no other host.
	Offer(subject access.Subject, synthetic netip.AddrPort, to access.Destination, packets [][]byte)
}

// Workload is what the proxy needs of one run.
type Workload struct {
	Policy Authorizer
	Direct DirectPath
	Report func(access.Denial)
	// Secrets is nil if the run has none. UsedSecret hears of each use.
	Secrets    *secrets.Store
	UsedSecret func(subject access.Subject, what access.Access, name string)
	// IsSandboxed reports whether the other end of a connection over the loopback may be in a sandbox.
	IsSandboxed func(local, remote netip.AddrPort) bool
	// Reserve takes a share of the sandbox's limit of connections. It returns nil at the limit.
	Reserve func() (release func())
	// Certify returns the sandbox's certificate for an inspected host, and Roots vouch for the real server.
	// CertifyRSA is for a client that cannot use the first.
	Certify, CertifyRSA func(host string) (*tls.Certificate, error)
	Roots               func() (*x509.CertPool, error)
	// PolicySite serves http://policy.local.
	PolicySite http.Handler
	// ReviewCommand shows the sandbox's proposals.
	ReviewCommand string
}

// PendingConnect is a captured socket's connect, which has had no answer yet.
type PendingConnect interface {
	// Complete lets it succeed, and returns the connection, or nil if the socket has gone.
	Complete(context.Context) *net.TCPConn
	// Fail makes it fail with an error like cause. It does nothing after Complete.
	Fail(cause error)
	// Abandoned returns a channel that is closed if the socket stops waiting.
	Abandoned() <-chan struct{}
}

// Config is what all runs share.
type Config struct {
	// Upstream is nil unless there is a company's proxy.
	Upstream *egress.Proxy
	// Inference is the server behind inference.local, or nil.
	Inference *Alias
	// TakesProposals says whether refusals should point to policy.local.
	TakesProposals bool
}

// Proxy serves the sessions of all runs. It is safe for concurrent use.
type Proxy struct {
	Config
	handled queue
	stop    context.CancelFunc
	serving sync.WaitGroup
}

// New returns a proxy that must be closed, after its sessions.
func New(config Config) *Proxy {
	ctx, stop := context.WithCancel(context.Background())
	p := &Proxy{Config: config, handled: queue{ctx, make(chan *handledConn)}, stop: stop}
	p.serving.Go(p.handled.serve)
	return p
}

// Close stops the proxy's goroutine.
func (p *Proxy) Close() {
	p.stop()
	p.serving.Wait()
}
