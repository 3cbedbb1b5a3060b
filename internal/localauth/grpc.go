package localauth

import (
	"context"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	grpcpeer "google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	"github.com/openshell/openshell/internal/peer"
)

// ServerOptions makes a gRPC server on a Unix socket refuse, with
// PERMISSION_DENIED, every call of a peer that the checker does not admit. It lets
// clients ping, which is how they notice a daemon that has stopped answering.
func (c Checker) ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.Creds(handshake{insecure.NewCredentials(), c}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.StaticStreamWindowSize(1 << 16), // the default size, but with no ping after each message to measure the link
		grpc.InTapHandle(func(ctx context.Context, _ *tap.Info) (context.Context, error) {
			_, err := Caller(ctx)
			return ctx, err
		}),
	}
}

// Caller returns the admitted peer of a call, or a gRPC status.
func Caller(ctx context.Context) (peer.Peer, error) {
	if remote, ok := grpcpeer.FromContext(ctx); ok {
		if info, ok := remote.AuthInfo.(authInfo); ok && info.refusal != nil {
			return peer.Peer{}, status.Error(codes.PermissionDenied, info.refusal.Error())
		} else if ok {
			return info.peer, nil
		}
	}
	return peer.Peer{}, status.Error(codes.Unauthenticated, "the caller is unknown")
}

type authInfo struct {
	peer    peer.Peer
	refusal error
}

func (authInfo) AuthType() string { return "peercred" }

type handshake struct {
	credentials.TransportCredentials
	checker Checker
}

func (h handshake) Clone() credentials.TransportCredentials { return h }

func (h handshake) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, nil, errors.New("not a Unix socket")
	}
	p, err := peer.Of(unixConn)
	if err != nil {
		return nil, nil, err
	}
	return conn, authInfo{p, h.checker.Admit(p)}, nil
}
