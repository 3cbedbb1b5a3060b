package access

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Permit is a connection that the policy allows, for as long as it does.
type Permit interface {
	Destination() Destination
	// Context is cancelled when a new policy denies the connection. Its holder then resets the connection and calls Close.
	Context() context.Context
	// AuthorizeRequest judges one request on the connection, or one WebSocket message. A refusal has been reported, and is an [*Error].
	AuthorizeRequest(context.Context, l7.Request, Client) (*RequestPermit, error)
	// PassUnread reports whether bytes may go over an inspected connection without being judged.
	// If so, a later policy that enforces request rules on it cancels the permit.
	PassUnread(Content) bool
	// Close says that the connection has ended. It may be called more than once.
	Close()
}

// RequestPermit is a request that the policy allows. Context and Close are like those of a [Permit].
type RequestPermit struct {
	Context context.Context
	Close   func()
	// IsInspected is false if the endpoint has no rules for requests.
	IsInspected bool
	// Protocol is the one by which it was judged or, if its endpoint only knows it as REST, the one that it seems to be in.
	// After an upgrade that is judged as REST, a WebSocket's messages need no permits.
	Protocol string
	// Subscription is set for a WebSocket message whose answers may go on for as long as the connection.
	// It is the same for two that get the same verdict.
	Subscription string
	Terms        CredentialTerms
}

// CredentialTerms are what a policy says of the secrets in one request.
type CredentialTerms struct {
	// Endpoints are those that allow the request, and have a key about credentials.
	Endpoints []*sandboxv1.NetworkEndpoint
	// Providers has each name that a credential_binding gives anywhere in the policy.
	Providers map[string]bool
}

// Client is the connection whose attempt is being judged, in a run that may hold it for a reviewer.
type Client interface {
	// BeginWait is called each time that it starts to wait.
	BeginWait()
	// IsGone reports whether its process has closed it.
	IsGone() bool
}

// Content is what goes over a connection without being judged.
type Content int

// The zero value is a connection whose every request is judged.
const (
	Opaque Content = iota + 1
	// OpaqueTLS is what tls: skip lets through.
	OpaqueTLS
)

// Destination is where a permit leads.
type Destination struct {
	Host string
	Port uint16
	// IPs are the addresses that were judged. There are none for a local site, or if only the upstream proxy can resolve Host.
	IPs []netip.Addr
	// ViaProxy is the HOST:PORT that the upstream proxy is asked for. It is empty if that is not used.
	ViaProxy   string
	Inspection policy.Inspection
	SkipsTLS   bool
	// Secrets has the names of those that are bound here. Requests are then read, whatever Inspection says.
	Secrets []string
	// IsOwnListener means that it is a server of the sandbox itself.
	IsOwnListener bool
	// AnswerEnds is when the DNS answer behind IPs ends, and Resolver stands for the settings that gave it.
	// Both are zero for an address.
	AnswerEnds time.Time
	Resolver   uint64
}

// IsRead reports whether the proxy reads the requests that are sent here.
func (d Destination) IsRead() bool { return d.Inspection != policy.NotInspected || len(d.Secrets) > 0 }

// IsByName reports whether the client must stick to Host, because other sites may share its addresses.
func (d Destination) IsByName() bool {
	_, err := netip.ParseAddr(d.Host)
	return err != nil && d.Host != policy.Localhost
}

// IsLocalSite reports whether the agent answers the requests itself, so that there is nothing to dial.
func (d Destination) IsLocalSite() bool {
	return d.Host == policy.PolicySite || d.Host == policy.InferenceSite
}

// LeadsAs reports whether two destinations are the same host, port and addresses.
func (d Destination) LeadsAs(other Destination) bool {
	isSameEndpoint := d.Host == other.Host && d.Port == other.Port && d.IsOwnListener == other.IsOwnListener
	return isSameEndpoint && d.ViaProxy == other.ViaProxy && slices.Equal(d.IPs, other.IPs)
}
