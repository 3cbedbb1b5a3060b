package secrets

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/policy"
)

const (
	refreshField  = "refresh_token"
	maxGrantBytes = 256 << 10
)

// Login is a coding agent's subscription, whose tokens an OAuth server issues and refreshes.
type Login struct {
	// TokenURLs are that server's endpoints, each as a host and a path.
	TokenURLs []string
	// IDs has the id of the binding for each field of the server's answer that is a token.
	IDs map[string]string
	// Keep takes new tokens by their fields. After a refresh the old ones may be void, so it must then tell the host at once.
	Keep func(tokens map[string]string, isRefresh bool)
}

// A grant is a request for a login's tokens.
type grant struct{ isRefresh bool }

// AsksForTokens reports whether the answer must be awaited even if the client leaves, or the host would lose its login.
func (x *Exchange) AsksForTokens() bool { return x != nil && x.grant != nil }

func (s *Store) withID(id string) *secret {
	if at := slices.IndexFunc(s.secrets, func(each *secret) bool { return each.ID == id }); at >= 0 {
		return s.secrets[at]
	}
	return nil
}

// putInGrant puts the refresh token into the one field that takes it.
func (x *Exchange) putInGrant(ctx context.Context) error {
	login := x.store.Login
	if login == nil || x.Method != http.MethodPost || x.Body == nil {
		return nil
	}
	request, err := policy.ParseRequest(x.Method, x.Target)
	if err != nil || !slices.Contains(login.TokenURLs, x.To.Host+strings.ToLower(strings.TrimRight(request.Path, "/"))) {
		return nil //nolint:nilerr // it gets no token, and is an ordinary request
	}
	x.grant, x.Header = &grant{}, x.Header.With("Accept-Encoding", "identity")
	body, err := x.Body.Read(maxGrantBytes)
	if err != nil {
		return fmt.Errorf("the request for a login's tokens cannot be read: %w", err)
	}
	refresh := x.store.withID(login.IDs[refreshField])
	sent, with := fieldOf(body, x.mediaType() == formType)
	isOwnPath := request.RawPath == "" && request.Query == ""
	if !slices.Contains(x.usable, refresh) || !isPlaceholder(sent, refresh.tag) || !isOwnPath {
		return nil
	}
	refresh.isStale.Store(true) // the host may just have used the last one up
	k, err := x.use(ctx, refresh)
	if err == nil {
		x.NewBody, x.grant.isRefresh = with(k.Text), true
	}
	return err
}

// fieldOf returns the refresh token in a form or a JSON object, and a way to write the same with another.
func fieldOf(body []byte, isForm bool) (sent string, with func(token string) []byte) {
	if isForm {
		fields, _ := url.ParseQuery(string(body)) // what is left out is not sent
		return fields.Get(refreshField), func(token string) []byte {
			fields.Set(refreshField, token)
			return []byte(fields.Encode())
		}
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(body, &fields) != nil || json.Unmarshal(fields[refreshField], &sent) != nil {
		return "", nil
	}
	return sent, func(token string) []byte {
		fields[refreshField], _ = json.Marshal(token) // it is text
		encoded, _ := json.Marshal(fields)            // its parts are valid
		return encoded
	}
}

// keepTokens takes the new tokens out of an answer. They become values of their secrets, which the answer is then searched for.
func (x *Exchange) keepTokens(answer *Answer) error {
	body, err := io.ReadAll(io.LimitReader(answer.Body, maxGrantBytes))
	if err != nil {
		return err
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(body, &fields) != nil {
		return errors.New("its answer to a request for a login's tokens is not a JSON object")
	}
	login, tokens := x.store.Login, map[string]string{}
	for field, id := range login.IDs {
		var token string
		if json.Unmarshal(fields[field], &token) == nil && token != "" {
			tokens[field] = token
			fields[field], _ = json.Marshal(credential.Placeholder(id, token)) // it is text
		}
	}
	login.Keep(tokens, x.grant.isRefresh)
	for field := range tokens {
		s := x.store.withID(login.IDs[field])
		s.isStale.Store(true)
		_, _ = s.current(context.Background()) // if this fails, so does its use
	}
	body, _ = json.Marshal(fields) // its parts are valid
	answer.Body, answer.Length = bytes.NewReader(body), int64(len(body))
	return nil
}
