package gateway

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/pki"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (s *service) CreateToken(
	ctx context.Context, request *controlv1.CreateTokenRequest,
) (*controlv1.CreateTokenResponse, error) {
	const longestMs = 100 * 366 * 24 * 3600 * 1000
	who := pki.Identity{Name: request.GetTokenName(), Role: pki.Role(request.GetRole()), Sandboxes: request.GetSandboxes()}
	if err := who.Check(); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	} else if ms := request.GetDurationMs(); ms < 0 || ms > longestMs {
		return nil, status.Error(codes.InvalidArgument, "a token may last up to 100 years, or for good")
	}
	secret, hash := auth.NewSecret()
	token := store.Token{
		Hash: hash, Name: who.Name, Role: string(who.Role), Sandboxes: who.Sandboxes, CreatedBy: actorOf(ctx),
		CreatedAtMs: time.Now().UnixMilli(),
	}
	if request.GetDurationMs() > 0 {
		token.ExpiresAtMs = token.CreatedAtMs + request.GetDurationMs()
	}
	err := s.store.Update(ctx, func(tx store.Tx) error { return tx.InsertToken(token) })
	if errors.Is(err, store.ErrNotFound) {
		return nil, status.Errorf(codes.AlreadyExists, "there is a token named %q; revoke it, or take another name", who.Name)
	} else if err != nil {
		return nil, err
	}
	s.logger.Info("token created", "name", who.Name, "role", who.Role, "sandboxes", who.Sandboxes, "actor", token.CreatedBy)
	return &controlv1.CreateTokenResponse{Token: tokenMessage(token), Secret: secret}, nil
}

func (s *service) ListTokens(
	ctx context.Context, request *controlv1.ListTokensRequest,
) (*controlv1.ListTokensResponse, error) {
	response := &controlv1.ListTokensResponse{}
	return response, s.store.View(ctx, func(tx store.Tx) error {
		tokens := list[store.Token, *controlv1.Token]{
			name: "tokens", unpaged: store.Everything, convert: tokenMessage,
			read: tx.Tokens,
		}
		var err error
		response.Tokens, response.NextPageToken, err = tokens.page(request)
		return err
	})
}

func (s *service) RevokeToken(
	ctx context.Context, request *controlv1.RevokeTokenRequest,
) (*controlv1.RevokeTokenResponse, error) {
	name, hash, err := request.GetTokenName(), "", store.ErrNotFound
	if pki.IsName(name) {
		err = s.store.Update(ctx, func(tx store.Tx) (err error) {
			hash, err = tx.RevokeToken(name, time.Now().UnixMilli())
			return err
		})
	}
	if errors.Is(err, store.ErrNotFound) {
		return nil, status.Errorf(codes.NotFound, "there is no token named %.80q, or it is revoked already", name)
	} else if err != nil {
		return nil, err
	}
	s.authorizer.Drop(hash)
	s.logger.Info("token revoked", "name", name, "actor", actorOf(ctx))
	return &controlv1.RevokeTokenResponse{}, nil
}

func tokenMessage(k store.Token) *controlv1.Token {
	return &controlv1.Token{
		Name: k.Name, Role: k.Role, Sandboxes: k.Sandboxes, CreatedBy: k.CreatedBy, CreatedAtMs: k.CreatedAtMs,
		ExpiresAtMs: k.ExpiresAtMs, RevokedAtMs: k.RevokedAtMs,
	}
}
