// Package gateway is the gRPC service that stores proposals, takes decisions on
// them, and pushes the merged policy to agents. It is not part of the module's Go API.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	// Over a policy's limit, so that one just past it gets the error that names the limit.
	maxRequestBytes = policy.MaxBytes + 1<<20
	// How long calls in progress get to finish once serving ends.
	stopGrace = time.Second
)

// Config says how a gateway runs.
type Config struct {
	// Database is a postgres:// or postgresql:// URL, or else the path of an SQLite file.
	Database string
	Network  policy.Network
	// Door says who may call.
	Door peer.Door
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
	desk    *review.Desk
	metrics *metrics
	// How long a call waits for agents to load a revision, and to look up a host.
	rolloutWait, lookUpWait time.Duration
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
		rolloutWait: 10 * time.Second, lookUpWait: 2 * time.Second,
	}
	g.desk = review.New(records, c.Network, g.hub)
	g.metrics = newMetrics(records, g.logger)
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

// Serve answers calls on a Unix socket, which it closes. When ctx ends, streams
// end with UNAVAILABLE and Serve returns nil.
func (g *Gateway) Serve(ctx context.Context, l net.Listener) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	server := grpc.NewServer(append(g.config.Door.ServerOptions(),
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.UnaryInterceptor(g.guardCall),
		grpc.StreamInterceptor(g.guardStream),
		grpc.WaitForHandlers(true))...)
	s := &service{Gateway: g, stopping: ctx.Done()}
	openshellv1.RegisterOpenShellServer(server, s)
	controlv1.RegisterControlServiceServer(server, s)
	healthServer := health.NewServer()
	for name := range server.GetServiceInfo() {
		healthServer.SetServingStatus(name, grpc_health_v1.HealthCheckResponse_SERVING)
	}
	grpc_health_v1.RegisterHealthServer(server, healthServer)
	reflection.Register(server)

	stopped := make(chan struct{})
	context.AfterFunc(ctx, func() {
		defer close(stopped)
		healthServer.Shutdown()
		defer time.AfterFunc(stopGrace, server.Stop).Stop()
		server.GracefulStop()
	})
	var expiring sync.WaitGroup
	expiring.Go(func() { s.expire(ctx) })
	err := server.Serve(l)
	cancel()
	expiring.Wait()
	<-stopped
	if errors.Is(err, grpc.ErrServerStopped) {
		return nil
	}
	return err
}
