// Package client connects to the gateway and the agent. It is not part of the
// module's Go API.
package client

import (
	"context"
	"io"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/openshell/openshell/internal/peer"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A full list of proposals, or a long history, is far past gRPC's default.
const maxResponseBytes = 512 << 20

// windowBytes is enough for a Unix socket. With a fixed window, gRPC sends no ping after each message to measure the link.
const windowBytes = 1 << 20

const connectTimeout = 10 * time.Second

// pings end the calls to a daemon that has been silent for 14 seconds. Calls have no deadline of their own,
// so one that is at work may take as long as it needs. gRPC pings at most every 10 seconds.
var pings = keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 4 * time.Second}

// Gateway has the calls of both of the gateway's services.
type Gateway struct {
	openshellv1.OpenShellClient
	controlv1.ControlServiceClient
	*grpc.ClientConn
}

// Agent has the agent's calls.
type Agent struct {
	agentv1.AgentServiceClient
	agentv1.PrivateCopyServiceClient
	agentv1.TrustServiceClient
	agentv1.RunServiceClient
	io.Closer
}

// NewGateway connects on first use, and again whenever the connection is lost.
// While nothing listens, calls fail with UNAVAILABLE.
func NewGateway(socket string) (*Gateway, error) { return gatewayOn(newConn(socket)) }

func gatewayOn(conn *grpc.ClientConn, err error) (*Gateway, error) {
	if err != nil {
		return nil, err
	}
	return &Gateway{openshellv1.NewOpenShellClient(pagingConn{conn}), controlv1.NewControlServiceClient(pagingConn{conn}), conn}, nil
}

// NewAgent is like NewGateway.
func NewAgent(socket string) (*Agent, error) {
	conn, err := newConn(socket)
	if err != nil {
		return nil, err
	}
	return &Agent{
		agentv1.NewAgentServiceClient(conn), agentv1.NewPrivateCopyServiceClient(conn), agentv1.NewTrustServiceClient(conn),
		agentv1.NewRunServiceClient(conn), conn,
	}, nil
}

func newConn(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return peer.Dial(ctx, socket) }),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: connectTimeout,
		}),
		grpc.WithKeepaliveParams(pings),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)))
}
