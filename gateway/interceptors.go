package gateway

import (
	"cmp"
	"context"
	"errors"
	"path"
	"runtime/debug"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/client"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// interceptCall authorises and checks a call before its handler runs, and turns its error into a status.
func (g *Gateway) interceptCall(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler,
) (response any, err error) {
	defer g.finish(ctx, info.FullMethod, &err)
	if ctx, err = g.authorizer.Authorize(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	if err := g.checkRequest(ctx, info.FullMethod, request.(proto.Message)); err != nil {
		return nil, err
	}
	return handle(store.WithPriority(ctx, priorities[info.FullMethod]), request)
}

func (g *Gateway) checkRequest(ctx context.Context, method string, request proto.Message) error {
	if err := checkWire(request); err != nil {
		return err
	}
	return g.authorizer.CheckScope(ctx, method, request)
}

// interceptStream does the same for a stream, which it also ends when the caller's credential does.
func (g *Gateway) interceptStream(
	server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler,
) (err error) {
	defer g.finish(stream.Context(), info.FullMethod, &err)
	ctx, err := g.authorizer.Authorize(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	ctx, stop := auth.WhileValid(ctx)
	defer stop()
	err = handle(server, checkedStream{stream, ctx, g, info.FullMethod})
	if ctx.Err() != nil && stream.Context().Err() == nil {
		return status.Error(codes.Unauthenticated, "the credential has been revoked, or has expired")
	}
	return err
}

// A checkedStream checks each request that it receives.
type checkedStream struct {
	grpc.ServerStream
	ctx     context.Context
	gateway *Gateway
	method  string
}

func (s checkedStream) Context() context.Context { return s.ctx }

func (s checkedStream) RecvMsg(request any) error {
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
	_, isStatus := status.FromError(*err)
	forCaller, isForCaller := errors.AsType[*review.Error](*err)
	switch {
	case isStatus:
	case isForCaller:
		*err = statusOf(forCaller)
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

var statusCodes = map[review.Code]codes.Code{
	review.Invalid:     codes.InvalidArgument,
	review.NotFound:    codes.NotFound,
	review.WrongState:  codes.FailedPrecondition,
	review.Conflict:    codes.Aborted,
	review.Unconfirmed: codes.Unavailable,
}

// statusOf returns the gRPC status of a review error. A proposal that is stale is named in its details.
func statusOf(failure *review.Error) error {
	plain := status.New(cmp.Or(statusCodes[failure.Code], codes.Internal), failure.Message)
	if failure.StaleID == "" {
		return plain.Err()
	}
	detailed, err := plain.WithDetails(&openshellv1.DraftChunkApproval{ChunkId: failure.StaleID})
	if err != nil {
		return plain.Err()
	}
	return detailed.Err()
}

// actorOf names the caller for the history.
func actorOf(ctx context.Context) string { return auth.CallerOf(ctx).Actor() }
