package gateway

import (
	"context"
	"errors"
	"path"
	"runtime/debug"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/access"
	"github.com/openshell/openshell/gateway/internal/store"
)

// The only workspace.
const workspace = "default"

func (g *Gateway) guardCall(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (response any, err error) {
	defer g.finish(ctx, info.FullMethod, &err)
	if ctx, err = g.gate.Admit(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	if err := g.gate.CheckScope(ctx, info.FullMethod, request.(proto.Message)); err != nil {
		return nil, err
	}
	if scoped, ok := request.(interface{ GetWorkspace() string }); ok && scoped.GetWorkspace() != "" && scoped.GetWorkspace() != workspace {
		return nil, status.Errorf(codes.NotFound, "there is no workspace %.80q; the only one is %q", scoped.GetWorkspace(), workspace)
	}
	if scoped, ok := request.(interface{ GetGlobal() bool }); ok && scoped.GetGlobal() {
		return nil, status.Error(codes.InvalidArgument, "there is no global policy; name a sandbox")
	}
	return handle(ctx, request)
}

func (g *Gateway) guardStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) (err error) {
	defer g.finish(stream.Context(), info.FullMethod, &err)
	ctx, err := g.gate.Admit(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	ctx, stop := access.WhileValid(ctx)
	defer stop()
	if err = handle(server, guardedStream{stream, ctx, g.gate, info.FullMethod}); ctx.Err() != nil && stream.Context().Err() == nil {
		return status.Error(codes.Unauthenticated, "the credential has been revoked, or has expired")
	}
	return err
}

type guardedStream struct {
	grpc.ServerStream
	ctx    context.Context
	gate   *access.Gate
	method string
}

func (s guardedStream) Context() context.Context { return s.ctx }

func (s guardedStream) RecvMsg(request any) error {
	if err := s.ServerStream.RecvMsg(request); err != nil {
		return err
	}
	return s.gate.CheckScope(s.ctx, s.method, request.(proto.Message))
}

// finish, when deferred, turns a handler's panic or error into a status.
func (g *Gateway) finish(ctx context.Context, method string, err *error) {
	if cause := recover(); cause != nil {
		g.logger.Error("call panicked", "method", method, "panic", cause, "stack", string(debug.Stack()))
		*err = status.Error(codes.Internal, "the gateway failed; its log says why")
	}
	switch _, isStatus := status.FromError(*err); {
	case isStatus:
	case ctx.Err() != nil:
		*err = status.FromContextError(ctx.Err()).Err()
	case errors.Is(*err, store.ErrConflict):
		g.logger.Warn("call aborted", "method", method, "error", *err)
		*err = status.Error(codes.Aborted, store.ErrConflict.Error())
	default:
		g.logger.Error("call failed", "method", method, "error", *err)
		*err = status.Errorf(codes.Internal, "the gateway failed: %v", *err)
	}
	g.metrics.calls.WithLabelValues(path.Base(method), status.Code(*err).String()).Inc()
}

// actorOf names the caller for the history.
func actorOf(ctx context.Context) string { return access.CallerOf(ctx).Actor() }
