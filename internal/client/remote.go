package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
)

const defaultPort = "17670"

// WindowBytes is the size of the flow-control window.
// It is fixed, because to size the window gRPC would answer every small call with a ping.
const WindowBytes = 1 << 20

// Remote says how to reach a gateway over TCP.
type Remote struct {
	// Endpoints are the URLs of gateways that share a database, with commas between.
	Endpoints string
	// TLS is from [pki.Files.Config], or nil for the system's authorities.
	TLS *tls.Config
	// Token is sent with each call. If it is empty, the one in TokenFile is, if that is not nil.
	Token     string
	TokenFile *TokenFile
}

// Addresses returns each HOST:PORT, and whether they are cleartext.
func (r Remote) Addresses() (addresses []string, cleartext bool, err error) {
	for i, endpoint := range strings.Split(r.Endpoints, ",") {
		parsed, err := url.Parse(strings.TrimSpace(endpoint))
		if err != nil || !isEndpoint(parsed) {
			return nil, false, errors.New("a gateway's endpoint must be a URL such as " +
				"https://gateway.example.com:17670, with no path or password")
		}
		ip, _ := netip.ParseAddr(parsed.Hostname())
		if i > 0 && cleartext != (parsed.Scheme == "http") {
			return nil, false, errors.New("a gateway's endpoints must all be https, or all http")
		}
		cleartext = parsed.Scheme == "http"
		if cleartext && !ip.IsLoopback() && parsed.Hostname() != "localhost" {
			return nil, false, fmt.Errorf("%s is not on loopback, so it must be https", parsed.Redacted())
		}
		addresses = append(addresses, net.JoinHostPort(parsed.Hostname(), cmp.Or(parsed.Port(), defaultPort)))
	}
	return addresses, cleartext, nil
}

func isEndpoint(u *url.URL) bool {
	isWeb := u.Scheme == "https" || u.Scheme == "http"
	return isWeb && u.Hostname() != "" && u.User == nil && strings.Trim(u.RequestURI(), "/") == ""
}

// NewRemoteGateway connects on first use to any one of the endpoints, and to another when that is lost.
func NewRemoteGateway(r Remote) (*Gateway, error) {
	addresses, cleartext, err := r.Addresses()
	if err != nil {
		return nil, err
	}
	var state resolver.State
	for _, i := range rand.Perm(len(addresses)) {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: addresses[i], ServerName: addresses[i]})
	}
	list := manual.NewBuilderWithScheme("gateways")
	list.InitialState(state)
	security := newTLS(r.TLS)
	if cleartext {
		security = insecure.NewCredentials()
	}
	options := []grpc.DialOption{
		grpc.WithResolvers(list), grpc.WithTransportCredentials(security),
		grpc.WithStaticStreamWindowSize(WindowBytes), grpc.WithStaticConnWindowSize(WindowBytes),
		grpc.WithKeepaliveParams(pings),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay: 200 * time.Millisecond, Multiplier: 1.6, Jitter: 0.5, MaxDelay: 10 * time.Second,
			},
			MinConnectTimeout: connectTimeout,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)),
	}
	if r.Token != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer(func() string { return r.Token })))
	} else if r.TokenFile != nil {
		options = append(options, grpc.WithPerRPCCredentials(bearer(r.TokenFile.Token)))
	}
	return gatewayOn(grpc.NewClient("gateways:///"+addresses[0], options...))
}

// Backoff spaces out the tries of one loop, so that a fleet does not return all at once. The zero value is ready.
type Backoff struct {
	// Longest is ten seconds if it is zero.
	Longest time.Duration
	ceiling time.Duration
}

// Wait pauses for a random time, whose ceiling doubles with each call.
func (b *Backoff) Wait(ctx context.Context) {
	b.ceiling = min(max(2*b.ceiling, 200*time.Millisecond), cmp.Or(b.Longest, 10*time.Second))
	select {
	case <-time.After(b.ceiling/2 + rand.N(b.ceiling/2)):
	case <-ctx.Done():
	}
}

// Reset makes the next pause short again. Call it after a success.
func (b *Backoff) Reset() { b.ceiling = 0 }
