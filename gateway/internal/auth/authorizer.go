package auth

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"
	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	grpcpeer "google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/localauth"
	"github.com/openshell/openshell/internal/pki"
)

const (
	// secretPrefix lets a secret scanner find a token.
	secretPrefix = "osh_"
	// How far the clocks of gateways may differ.
	clockSlack  = 10 * time.Minute
	cachedNames = 100_000
)

// NewSecret returns a token, and what is stored of it. It is random, so a fast hash is enough.
func NewSecret() (secret, hash string) {
	secret = secretPrefix + rand.Text() + rand.Text()
	return secret, hashOf(secret)
}

func hashOf(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// Authorizer authenticates callers, and checks their role and their sandboxes. It is safe for concurrent use.
type Authorizer struct {
	store *store.Store
	names *lru.Cache[string, string] // of sandboxes, by id; they never change

	mu     sync.Mutex
	tokens map[string]knownToken // by hash
	// checked is when DropRevoked last succeeded. Only it uses this.
	checked time.Time
}

type knownToken struct {
	Caller
	revoke context.CancelFunc
}

// NewAuthorizer returns an authorizer that looks up tokens in a store.
func NewAuthorizer(s *store.Store) *Authorizer {
	names, _ := lru.New[string, string](cachedNames) // fails only for a size below 1
	return &Authorizer{store: s, names: names, tokens: map[string]knownToken{}, checked: time.Now()}
}

// Authorize checks that the caller's role may make a call, and returns a context for CallerOf.
func (a *Authorizer) Authorize(ctx context.Context, method string) (context.Context, error) {
	if method == openCall {
		return ctx, nil
	}
	caller, err := a.identify(ctx)
	rule, listed := calls[method]
	switch {
	case err != nil:
		return nil, err
	case !caller.ends.IsZero() && time.Now().After(caller.ends):
		return nil, status.Errorf(codes.Unauthenticated, "%s has expired", caller.Actor())
	case !listed || !rule.lets(caller.Role):
		return nil, status.Errorf(codes.PermissionDenied, "%s has the role %s, which may not call %s", caller.Actor(),
			caller.Role, path.Base(method))
	}
	return context.WithValue(ctx, callerKey{}, caller), nil
}

// identify authenticates the caller. It prefers a token to a certificate, which may be a whole team's.
func (a *Authorizer) identify(ctx context.Context) (Caller, error) {
	from, known := grpcpeer.FromContext(ctx)
	if !known {
		return Caller{}, status.Error(codes.Unauthenticated, "the caller is unknown")
	}
	if _, isLocal := from.LocalAddr.(*net.UnixAddr); isLocal {
		local, err := localauth.Caller(ctx)
		return Caller{Identity: pki.Identity{Role: pki.Admin}, Peer: local}, err
	}
	for _, header := range metadata.ValueFromIncomingContext(ctx, "authorization") {
		if scheme, secret, _ := strings.Cut(header, " "); strings.EqualFold(scheme, "bearer") {
			return a.byToken(ctx, hashOf(secret))
		}
	}
	if info, _ := from.AuthInfo.(credentials.TLSInfo); len(info.State.VerifiedChains) > 0 {
		leaf := info.State.VerifiedChains[0][0]
		who, err := pki.IdentityOf(leaf)
		if err != nil {
			return Caller{}, status.Errorf(codes.Unauthenticated,
				"the client certificate is not one of this gateway's kind: %v", err)
		}
		return Caller{Identity: who, by: "cert", ends: leaf.NotAfter}, nil
	}
	return Caller{}, status.Error(codes.Unauthenticated, "this gateway needs a token or a client certificate")
}

func (a *Authorizer) byToken(ctx context.Context, hash string) (Caller, error) {
	a.mu.Lock()
	known, ok := a.tokens[hash]
	a.mu.Unlock()
	if ok {
		return known.Caller, nil
	}
	var token store.Token
	err := a.store.View(ctx, func(tx store.Tx) (err error) {
		token, err = tx.Token(hash)
		return err
	})
	if errors.Is(err, store.ErrNotFound) {
		return Caller{}, status.Error(codes.Unauthenticated, "the token is unknown, or has been revoked")
	} else if failure, ok := errors.AsType[*store.UnavailableError](err); ok { // a stranger is told no details
		return Caller{}, client.DatabaseUnavailable(failure.Cause + ", so no token can be checked")
	} else if err != nil {
		return Caller{}, status.Error(codes.Unavailable, "the gateway cannot check tokens just now")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	known, ok = a.tokens[hash]
	if !ok {
		known.Caller = Caller{
			Identity: pki.Identity{Name: token.Name, Role: pki.Role(token.Role), Sandboxes: token.Sandboxes}, by: "token",
		}
		known.revoked, known.revoke = context.WithCancel(context.Background())
		if token.ExpiresAtMs > 0 {
			known.ends = time.UnixMilli(token.ExpiresAtMs)
		}
		a.tokens[hash] = known
	}
	return known.Caller, nil
}

// Drop forgets a token that has been revoked, and ends its streams.
func (a *Authorizer) Drop(hash string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if known, ok := a.tokens[hash]; ok {
		known.revoke()
		delete(a.tokens, hash)
	}
}

// DropRevoked drops the tokens that any gateway has revoked lately.
func (a *Authorizer) DropRevoked(ctx context.Context) error {
	began := time.Now()
	return a.store.View(ctx, func(tx store.Tx) error {
		hashes, err := tx.RevokedHashes(a.checked.Add(-clockSlack).UnixMilli())
		for _, hash := range hashes {
			a.Drop(hash)
		}
		if err == nil {
			a.checked = began
		}
		return err
	})
}

// CheckScope refuses an agent's request about a sandbox that is not its own.
func (a *Authorizer) CheckScope(ctx context.Context, method string, request proto.Message) error {
	caller := CallerOf(ctx)
	if caller.Role != pki.Agent || calls[method].unscoped {
		return nil
	}
	// A call that has both goes by the name.
	if named, ok := request.(interface{ GetName() string }); ok {
		return caller.Permit(named.GetName())
	}
	var id string
	if byID, ok := request.(interface{ GetSandboxId() string }); ok {
		id = byID.GetSandboxId()
	}
	name, known := a.names.Get(id)
	if !known && uuid.Validate(id) == nil {
		err := a.store.View(ctx, func(tx store.Tx) error {
			sandbox, err := tx.Sandbox(store.ByID(id))
			name = sandbox.Name
			return err
		})
		if errors.Is(err, store.ErrNotFound) {
			return status.Errorf(codes.NotFound, "there is no sandbox with the id %q", id)
		} else if err != nil {
			return err
		}
		a.names.Add(id, name)
	}
	return caller.Permit(name)
}
