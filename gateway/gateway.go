// Package gateway is the gRPC service that stores proposals, takes decisions on
// them, and pushes the merged policy to agents. It is not part of the module's Go API.
package gateway

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/localauth"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	// Over a policy's limit, so that one just past it gets the error that names the limit.
	maxRequestBytes = policy.MaxBytes + 1<<20
	// How long calls in progress get to finish once serving ends.
	stopGrace = time.Second

	handshakeTimeout = 10 * time.Second
	maxHeaderBytes   = 16 << 10
	pingPause        = 20 * time.Second
)

// Config says how a gateway runs.
type Config struct {
	// Database is a postgres:// or postgresql:// URL, or else the path of an SQLite file.
	Database string
	Network  policy.Network
	// LocalAuth says who may call on the local socket.
	LocalAuth localauth.Checker
	// KeepRevisions is how many each sandbox keeps. Zero keeps all.
	KeepRevisions uint32
	// Settings is reported by GetGatewayStatus as it is.
	Settings map[string]string
	// Logger may be nil, which discards.
	Logger *slog.Logger
	// Metrics may be nil, which means none.
	Metrics prometheus.Registerer
}

// Gateway serves one database.
type Gateway struct {
	config  Config
	logger  *slog.Logger
	store   *store.Store
	hub     *watch.Hub
	reviews *review.Service
	metrics *metrics
	health  *databaseHealth
	// How long a call waits for agents to load a revision, and to look up a host.
	rolloutWait, lookUpWait time.Duration

	// outageLog keeps a fleet that retries from flooding the log.
	outageLog rate.Sometimes

	// id is new for each process.
	id         string
	authorizer *auth.Authorizer
	leases     agentLeases
	// resyncInterval is the time between two rounds of resync, and resyncNow asks for one at once.
	resyncInterval time.Duration
	resyncNow      chan struct{}
}

// Open connects to the database and migrates it. Its errors never hold a password.
func Open(ctx context.Context, c Config) (*Gateway, error) {
	records, err := store.Open(ctx, c.Database)
	if err != nil {
		return nil, err
	}
	c.Settings = maps.Clone(c.Settings)
	g := &Gateway{
		config: c, logger: cmp.Or(c.Logger, slog.New(slog.DiscardHandler)), store: records, hub: &watch.Hub{},
		rolloutWait: 10 * time.Second, lookUpWait: 2 * time.Second, resyncInterval: time.Second,
		resyncNow: make(chan struct{}, 1), id: rand.Text(), authorizer: auth.NewAuthorizer(records),
		outageLog: rate.Sometimes{Interval: 10 * time.Second},
	}
	g.reviews = review.New(records, c.Network, g.hub, g.logger)
	g.reviews.KeepRevisions = c.KeepRevisions
	g.health = &databaseHealth{store: records, gatewayID: g.id}
	g.metrics = newMetrics(records, g.health, g.logger)
	if c.Metrics != nil {
		if err := c.Metrics.Register(g.metrics); err != nil {
			records.Close()
			return nil, err
		}
	}
	return g, nil
}

// Close releases the database, after Serve has returned.
func (g *Gateway) Close() error {
	if g.config.Metrics != nil {
		g.config.Metrics.Unregister(g.metrics)
	}
	return g.store.Close()
}

// A service answers calls for as long as one Serve lasts.
type service struct {
	openshellv1.UnsafeOpenShellServer
	controlv1.UnsafeControlServiceServer
	*Gateway
	stopping <-chan struct{}
}

// Remote is a TCP listener. Its callers need a token or a client certificate.
type Remote struct {
	net.Listener
	tls *tls.Config
}

// ErrNeedsTLS is why Listen refuses an address.
var ErrNeedsTLS = errors.New("it needs TLS")

// Listen opens a TCP listener. Its config may be nil only on loopback.
func Listen(address string, config *tls.Config) (Remote, error) {
	at, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return Remote{}, fmt.Errorf("want HOST:PORT to listen on, such as :17670: %w", err)
	} else if config == nil && !at.IP.IsLoopback() {
		return Remote{}, fmt.Errorf("%s is not on loopback, so %w", address, ErrNeedsTLS)
	}
	listener, err := net.ListenTCP("tcp", at)
	return Remote{listener, config}, err
}

// Serve answers calls on a Unix socket and on some TCP ports, which it closes. When
// ctx ends, streams end with UNAVAILABLE and Serve returns nil.
func (g *Gateway) Serve(ctx context.Context, local net.Listener, remotes ...Remote) error {
	work, ctx := errgroup.WithContext(ctx)
	s := &service{Gateway: g, stopping: ctx.Done()}
	if g.store.IsShared() {
		out := newOutbox()
		g.hub.Forward = out.add
		work.Go(func() error { s.publish(ctx, out); return nil })
		work.Go(func() error { s.listen(ctx); return nil })
	}
	work.Go(func() error { s.expire(ctx); return nil })
	work.Go(func() error { s.finishSpreading(ctx); return nil })
	work.Go(func() error { s.resync(ctx); return nil })
	work.Go(func() error { return s.serve(ctx, local, g.config.LocalAuth.ServerOptions()...) })
	for _, remote := range remotes {
		options := []grpc.ServerOption{
			grpc.ConnectionTimeout(handshakeTimeout), grpc.MaxHeaderListSize(maxHeaderBytes),
			grpc.StaticStreamWindowSize(client.WindowBytes), grpc.StaticConnWindowSize(client.WindowBytes),
			grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingPause, Timeout: pingPause}),
		}
		if remote.tls != nil {
			options = append(options, grpc.Creds(credentials.NewTLS(remote.tls)))
		}
		work.Go(func() error { return s.serve(ctx, remote, options...) })
	}
	err := work.Wait()
	last, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	_ = g.renewLease(last) // or else its lease runs out
	return err
}

func (s *service) serve(ctx context.Context, l net.Listener, options ...grpc.ServerOption) error {
	server := grpc.NewServer(append(options,
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.UnaryInterceptor(s.interceptCall),
		grpc.StreamInterceptor(s.interceptStream),
		grpc.WaitForHandlers(true))...)
	openshellv1.RegisterOpenShellServer(server, s)
	controlv1.RegisterControlServiceServer(server, s)
	grpc_health_v1.RegisterHealthServer(server, healthService{service: s})
	reflection.Register(server)

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
		defer l.Close() // in case it has not begun to serve
	}
	defer time.AfterFunc(stopGrace, server.Stop).Stop()
	server.GracefulStop()
	return err
}
