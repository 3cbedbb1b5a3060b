package fileview

import (
	"errors"

	"github.com/openshell/openshell/agent/internal/login"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

func (l *runLogin) tokenPaths() (paths []string) {
	for _, token := range l.tokens {
		paths = append(paths, token.GetAt())
	}
	return paths
}

// LoginTokens returns those that the run has placeholders for, the endpoints that issue them, and the path of their file.
func (v *View) LoginTokens() (tokens []*agentv1.LoginToken, urls []string, path string) {
	if v.loginOverlay() == "" {
		return nil, nil, ""
	}
	return v.login.tokens, v.login.tokenURLs, v.login.path
}

// ShowsRealLogin reports whether the run has a login whose tokens it would otherwise see placeholders for.
func (v *View) ShowsRealLogin() bool {
	return v.login != nil && len(v.login.tokens) > 0 && v.loginOverlay() == "" && len(v.LoginGrants(nil)) > 0
}

// withLogin calls use with the login locked.
func (v *View) withLogin(use func(pair *login.Pair, host login.File) error) error {
	shared := v.lockLogin()
	if shared == nil {
		return errors.New("the run has no login")
	}
	defer shared.mu.Unlock()
	shared.pair.Keys, shared.pair.Tokens = v.login.keys, v.login.tokenPaths()
	return v.useHostLogin(func(host login.File) error { return use(&shared.pair, host) })
}

// ReadToken returns one of the login's, or "" if there is none or the preset has been revoked.
func (v *View) ReadToken(at string) (token string, _ error) {
	err := v.withLogin(func(pair *login.Pair, host login.File) (err error) {
		if v.login.isHeld {
			token, err = pair.Token(host, at)
		}
		return err
	})
	return token, err
}

// KeepTokens takes those that a server has issued, by their paths in the file. See [login.Pair.Issue].
func (v *View) KeepTokens(tokens map[string]string, isRefresh bool) error {
	return v.withLogin(func(pair *login.Pair, host login.File) error {
		if !v.login.isHeld && !isRefresh {
			return nil
		}
		return pair.Issue(host, tokens, isRefresh)
	})
}
