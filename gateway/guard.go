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
	"github.com/openshell/openshell/internal/client"
)

func (g *Gateway) guardCall(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (response any, err error) {
	defer g.finish(ctx, info.FullMethod, &err)
	if ctx, err = g.gate.Admit(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	if err := g.checkRequest(ctx, info.FullMethod, request.(proto.Message)); err != nil {
		return nil, err
	}
	return handle(ctx, request)
}

func (g *Gateway) checkRequest(ctx context.Context, method string, request proto.Message) error {
	if err := checkWire(request); err != nil {
		return err
	}
	return g.gate.CheckScope(ctx, method, request)
}

func (g *Gateway) guardStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) (err error) {
	defer g.finish(stream.Context(), info.FullMethod, &err)
	ctx, err := g.gate.Admit(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	ctx, stop := access.WhileValid(ctx)
	defer stop()
	if err = handle(server, guardedStream{stream, ctx, g, info.FullMethod}); ctx.Err() != nil && stream.Context().Err() == nil {
		return status.Error(codes.Unauthenticated, "the credential has been revoked, or has expired")
	}
	return err
}

type guardedStream struct {
	grpc.ServerStream
	ctx     context.Context
	gateway *Gateway
	method  string
}

func (s guardedStream) Context() context.Context { return s.ctx }

func (s guardedStream) RecvMsg(request any) error {
	if err := s.ServerStream.RecvMsg(request); err != nil {
		return err
	}
	return s.gateway.checkRequest(s.ctx, s.method, request.(proto.Message))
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
	case store.IsUnavailable(*err):
		g.outageLog.Do(func() { g.logger.Warn("calls fail", "method", method, "error", *err) })
		*err = client.DatabaseUnavailable((*err).Error())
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
