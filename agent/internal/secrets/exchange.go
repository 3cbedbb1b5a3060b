package secrets

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/policy"
)

// Request is one that the policy has allowed.
type Request struct {
	To access.Destination
	// IsVerified means that it goes over TLS, to a server that must prove its name.
	IsVerified bool
	// Authority is what it has as its host, and Target is its path with an optional query.
	Method, Authority, Target string
	Header                    http1.Header
	// Body is nil if there is none. Length is negative if it is unknown.
	Body   l7.Body
	Length int64
	Terms  access.CredentialTerms
}

// Exchange is a request as it is sent to a bound host, and what its answer must be searched for.
type Exchange struct {
	Request
	// NewBody is nil unless it is sent in place of the request's own.
	NewBody []byte

	store *Store
	// bound are the secrets of the host, and usable those that may go into this request.
	bound, usable, used []*secret
	places              []string
	// sent are the forms of secrets that only this request has.
	sent []form
	// isSigned means that it has been signed for AWS.
	isSigned bool
	// grant is nil unless the request asks for the login's tokens.
	grant *grant
}

// Error is why a request cannot have its secret. It has no value in it.
type Error struct{ error }

// Prepare puts secrets into a request. It returns nil if none is bound to the request's host.
func (s *Store) Prepare(ctx context.Context, r Request) (*Exchange, error) {
	if len(r.To.Secrets) == 0 {
		return nil, nil
	}
	x := &Exchange{Request: r, store: s, bound: s.boundTo(r.To.Host, r.To.Port)}
	x.Header = slices.Clone(r.Header)
	for _, each := range x.bound {
		if x.whyNot(each) == "" {
			x.usable = append(x.usable, each)
		}
		if each.known.Load() == nil { // an earlier agent may have sent it, and the answer may have it
			_, _ = each.current(ctx) // a request that uses it fails below
		}
	}
	for _, endpoint := range r.Terms.Endpoints {
		for _, rewrite := range credential.RewritesOf(endpoint) {
			if s.Confirms != nil && s.Confirms(rewrite) {
				x.places = append(x.places, rewrite.Place)
			}
		}
	}
	x.acceptOnlySearchable()
	for _, step := range []func(context.Context) error{x.putInHeaders, x.putInTarget, x.putInGrant, x.putInBody, x.signForAWS} {
		if err := step(ctx); err != nil {
			return nil, &Error{err}
		}
	}
	return x, nil
}

// whyNot says why a secret may not go into a request, or returns "".
func (r Request) whyNot(s *secret) string {
	to := credential.Host{Name: r.To.Host, Port: r.To.Port}
	var named []string
	for _, endpoint := range r.Terms.Endpoints {
		if provider := endpoint.GetCredentialBinding().GetProvider(); provider != "" {
			named = append(named, provider)
		}
	}
	isSelectedElsewhere := r.Terms.Providers[s.Provider] || r.Terms.Providers[s.Name]
	switch {
	case r.To.IsOwnListener:
		return "the server is the sandbox's own"
	case !credential.Covers(s.Hosts, to.Name, to.Port):
		return "it is not bound to this host and port"
	case !r.IsVerified && !to.TakesClearText() && to.Name != policy.InferenceSite:
		return "a secret is never sent in clear text"
	case (len(named) > 0 || isSelectedElsewhere) && !slices.ContainsFunc(named, s.isNamed):
		return "the policy's credential_binding does not select it here"
	}
	return ""
}

// use returns a secret's value, and counts it among those that the request carries.
func (x *Exchange) use(ctx context.Context, s *secret) (*known, error) {
	k, err := s.current(ctx)
	if err == nil && k.Text == "" {
		err = fmt.Errorf("%s is gone", s.Name)
	}
	if err == nil && !slices.Contains(x.used, s) {
		x.used = append(x.used, s)
	}
	return k, err
}

// Used returns the names of the secrets that the request carries.
func (x *Exchange) Used() (names []string) {
	for _, each := range x.used {
		if !slices.Contains(names, each.Name) {
			names = append(names, each.Name)
		}
	}
	return names
}

func (x *Exchange) putInHeaders(ctx context.Context) error {
	for _, s := range x.usable {
		if s.IsUnasked {
			k, err := x.use(ctx, s)
			if err != nil {
				return err
			}
			x.Header = x.Header.With(credential.Authorization, "Bearer "+k.Text)
		}
	}
	for i, line := range x.Header {
		name, value := http1.SplitField(line)
		for _, s := range x.usable {
			if !slices.ContainsFunc(s.Headers, func(declared string) bool { return strings.EqualFold(declared, name) }) {
				continue
			}
			fill := slotFor(value, s.tag)
			if fill == nil {
				continue
			}
			k, err := x.use(ctx, s)
			if err != nil {
				return err
			}
			value = fill(k.Text)
			x.Header[i] = name + ": " + value
			if _, isBasic := basicLogin(value); isBasic || len(k.Text) < shortestForm {
				x.noteSent(s, value, fill(credential.Mask(s.ID, k.Text)))
			}
		}
	}
	return nil
}

// noteSent has answers searched for a header's value. Of Basic it takes just the login, which a server may quote alone.
func (x *Exchange) noteSent(s *secret, value, masked string) {
	if _, isBasic := basicLogin(value); isBasic {
		value, masked = value[len("Basic "):], masked[len("Basic "):]
	}
	if len(value) >= shortestForm {
		sent := form{[]byte(value), []byte(masked)}
		x.sent = append(x.sent, sent)
		s.addForm(sent)
	}
}

func basicLogin(value string) (login string, isBasic bool) {
	scheme, encoded, _ := strings.Cut(value, " ")
	if !strings.EqualFold(scheme, "Basic") {
		return "", false
	}
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
	return string(decoded), err == nil
}

// slotFor returns nil unless a header's value has a placeholder where a credential belongs: at its end, or as
// the user or the password of Basic. Elsewhere a server may quote it in another form, such as a scheme in lower case.
func slotFor(value, tag string) (fill func(secret string) string) {
	if login, isBasic := basicLogin(value); isBasic {
		encode := func(user, password string) string {
			return value[:len("Basic ")] + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
		}
		switch user, password, _ := strings.Cut(login, ":"); {
		case isPlaceholder(password, tag):
			return func(secret string) string { return encode(user, secret) }
		case isPlaceholder(user, tag):
			return func(secret string) string { return encode(secret, password) }
		}
		return nil
	}
	rest := strings.TrimSuffix(value, `"`)
	start := strings.LastIndexAny(rest, ` =:"`) + 1
	if !isPlaceholder(rest[start:], tag) {
		return nil
	}
	return func(secret string) string { return value[:start] + secret + value[len(rest):] }
}

// isPlaceholder goes by the tag, so that one that was made for an earlier value still works.
func isPlaceholder(word, tag string) bool {
	return strings.HasSuffix(strings.TrimRight(word, "0"), strings.TrimRight(tag, "0"))
}

// Stray is a placeholder that has gone out as it is.
type Stray struct{ Name, Why string }

// Strays returns the placeholders that the headers of a request still have.
func (s *Store) Strays(r Request) (strays []Stray) {
	if s == nil {
		return nil
	}
	for name, value := range r.Header.All {
		if login, isBasic := basicLogin(value); isBasic {
			value = login
		}
		if !strings.Contains(value, credential.Marker) {
			continue
		}
		for _, each := range s.secrets {
			if !strings.Contains(value, each.tag) {
				continue
			}
			why := r.whyNot(each)
			if why == "" {
				why = fmt.Sprintf("it is not in a header that takes it, but in %.40s", http.CanonicalHeaderKey(name))
			}
			strays = append(strays, Stray{each.Name, why})
		}
	}
	return strays
}
