package login

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/openshell/openshell/internal/credential"
)

// TokenID returns the id of the secret at a path in a login.
func TokenID(at string) string { return "login " + at }

// textAt returns "" unless there is a string at a path.
func textAt(content []byte, at string) (text string) {
	for key := range strings.SplitSeq(at, ".") {
		parsed, _ := parse(content)
		content = parsed[key]
	}
	_ = json.Unmarshal(content, &text)
	return text
}

// withTextAt returns an object with a string at a path.
func withTextAt(content []byte, at, text string) []byte {
	parsed, err := parse(content)
	if err != nil {
		parsed = object{}
	}
	if key, rest, isNested := strings.Cut(at, "."); isNested {
		parsed[key] = withTextAt(parsed[key], rest, text)
	} else {
		parsed[key], _ = json.Marshal(text) // it is text
	}
	encoded, _ := json.Marshal(parsed) // its parts are valid
	return encoded
}

func isPlaceholder(text, at string) bool { return strings.Contains(text, credential.Tag(TokenID(at))) }

// mask returns a login with placeholders. One that cannot be parsed, as while it is being written, might hide a token anywhere.
func (p *Pair) mask(content []byte) []byte {
	if _, err := parse(content); err != nil && content != nil && len(p.Tokens) > 0 {
		return []byte("{}")
	}
	for _, at := range p.Tokens {
		token := textAt(content, at)
		if token == "" || isPlaceholder(token, at) {
			continue
		}
		placeholder := credential.Placeholder(TokenID(at), token)
		content = bytes.ReplaceAll(content, []byte(`"`+token+`"`), []byte(`"`+placeholder+`"`))
		if textAt(content, at) != placeholder { // it is written with escapes
			content = withTextAt(content, at, placeholder)
		}
	}
	return content
}

// unmask puts the tokens back, but only at their own paths. Elsewhere the host's coding agent might send them to any server.
func (p *Pair) unmask(inRun, onHost []byte) ([]byte, error) {
	for _, at := range p.Tokens {
		if !isPlaceholder(textAt(inRun, at), at) {
			continue
		}
		token := p.tokenIn(onHost, at)
		if token == "" {
			return nil, errLoggedOut
		}
		inRun = withTextAt(inRun, at, token)
	}
	return inRun, nil
}

var errLoggedOut = errors.New("it has a placeholder for a token that the host no longer has")

func (p *Pair) tokenIn(onHost []byte, at string) string {
	if token := p.issued[at]; token != "" {
		return token
	}
	return textAt(onHost, at)
}

// Token returns the one at a path, or "".
func (p *Pair) Token(host File, at string) (string, error) {
	onHost, err := host.read()
	return p.tokenIn(onHost.content, at), err
}

// Issue takes tokens that a server has given the run, by their paths. Those of a new login reach the host when the
// run writes their placeholders into its file. Those of a refresh do at once, since the host's are then void.
func (p *Pair) Issue(host File, tokens map[string]string, isRefresh bool) error {
	if p.issued == nil {
		p.issued = map[string]string{}
	}
	maps.Copy(p.issued, tokens)
	if !isRefresh {
		return nil
	}
	onHost, err := host.read()
	if err != nil {
		return fmt.Errorf("read it on the host: %w", err)
	}
	content := onHost.content
	for at, token := range tokens {
		content = withTextAt(content, at, token)
	}
	if err := host.replaceIfStill(onHost, version{content, time.Now()}); err != nil {
		return fmt.Errorf("%w: %w", ErrNotSaved, err)
	}
	if bytes.Equal(p.onHost, onHost.content) { // the run writes its own file, which this must not replace
		p.onHost = content
	}
	p.issued = nil
	return nil
}
