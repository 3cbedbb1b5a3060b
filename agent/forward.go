package agent

import (
	"context"
	"errors"
	"io"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/policy"
)

// Forward passes the calls on a Unix socket to the remote gateway, as the agent's own, until
// ctx ends. So the host's users need no credential to start a run, and gain none to approve with.
func (a *Agent) Forward(ctx context.Context, l net.Listener) error {
	server := grpc.NewServer(append(a.config.LocalAuth.ServerOptions(), grpc.MaxRecvMsgSize(policy.MaxBytes+1<<20), grpc.UnknownServiceHandler(a.forward))...)
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(l); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// forward takes each call for one request and a stream of answers. An Empty keeps the fields that it does not know.
func (a *Agent) forward(_ any, from grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(from)
	var message emptypb.Empty
	if err := from.RecvMsg(&message); err != nil {
		return err
	}
	to, err := a.gateway.Gateway.NewStream(from.Context(), &grpc.StreamDesc{ServerStreams: true}, method)
	if err == nil {
		err = to.SendMsg(&message)
	}
	for err == nil {
		var answer emptypb.Empty
		if err = to.RecvMsg(&answer); err == nil {
			err = from.SendMsg(&answer)
		}
	}
	switch failure := status.Convert(err); {
	case errors.Is(err, io.EOF):
		return nil
	case client.IsDatabaseUnavailable(err):
		return err
	case failure.Code() == codes.Unavailable: // reworded, or the caller would take it for its own failure to dial
		return status.Error(codes.Unavailable, "the agent cannot reach its gateway: "+client.CauseOf(failure))
	case failure.Code() == codes.PermissionDenied:
		return status.Error(codes.PermissionDenied, failure.Message()+"; this host calls as its agent, so to act as yourself, see: openshell gateway add --help")
	}
	return err
}
