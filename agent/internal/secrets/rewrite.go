package secrets

import (
	"context"
	"encoding/json"
	"errors"
	"mime"
	"net/url"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/l7"
)

// The functions here put secrets into other places than headers, where a binding or a confirmed policy asks for that.

// MaxRewrittenBytes bounds a body or a WebSocket message that gets a secret. A larger one goes on as it is.
const MaxRewrittenBytes = 256 << 10

const formType = "application/x-www-form-urlencoded"

// takers returns the secrets that may go into a place. Those without a header are not for sending.
func (x *Exchange) takers(place string) (takers []*secret) {
	for _, s := range x.usable {
		if slices.Contains(s.Places, place) || (slices.Contains(x.places, place) && len(s.Headers) > 0) {
			takers = append(takers, s)
		}
	}
	return takers
}

// replace puts in the secrets whose placeholders a text has, each as escape writes it.
func (x *Exchange) replace(ctx context.Context, place, text string, escape func(string) string) (string, error) {
	for _, s := range x.takers(place) {
		if !strings.Contains(text, s.tag) {
			continue
		}
		k, err := x.use(ctx, s)
		if err != nil {
			return "", err
		}
		longestFirst := func(a, b string) int { return len(b) - len(a) }
		for _, placeholder := range slices.SortedFunc(slices.Values(k.placeholders), longestFirst) {
			text = strings.ReplaceAll(text, placeholder, escape(k.Text))
		}
	}
	return text, nil
}

func (x *Exchange) putInTarget(ctx context.Context) (err error) {
	if !strings.Contains(x.Target, credential.Marker) {
		return nil
	}
	path, query, hasQuery := strings.Cut(x.Target, "?")
	leavesSegment := false
	escapeSegment := func(value string) string {
		leavesSegment = leavesSegment || strings.ContainsAny(value, `/\`) || strings.Trim(value, ".") == ""
		return url.PathEscape(value)
	}
	if path, err = x.replace(ctx, credential.InPath, path, escapeSegment); err != nil {
		return err
	}
	if leavesSegment {
		return errors.New("a secret with a slash, or of dots alone, would change the path that was judged")
	}
	if query, err = x.replace(ctx, credential.InQuery, query, url.QueryEscape); err != nil {
		return err
	}
	if x.Target = path; hasQuery {
		x.Target += "?" + query
	}
	return nil
}

func (x *Exchange) mediaType() string {
	mediaType, _, _ := mime.ParseMediaType(x.Header.Get("Content-Type"))
	return mediaType
}

func asIs(value string) string { return value }

func escapeJSON(value string) string {
	quoted, _ := json.Marshal(value) // it is text
	return string(quoted[1 : len(quoted)-1])
}

func (x *Exchange) putInBody(ctx context.Context) error {
	if x.Body == nil || x.NewBody != nil || len(x.takers(credential.InBody)) == 0 {
		return nil
	}
	var escape func(string) string
	switch mediaType := x.mediaType(); {
	case x.Length > MaxRewrittenBytes || x.Header.Get("Content-Encoding") != "":
		return nil
	case mediaType == formType:
		escape = url.QueryEscape
	case mediaType == "application/json" || strings.HasSuffix(mediaType, "+json"):
		escape = escapeJSON
	case strings.HasPrefix(mediaType, "text/"):
		escape = asIs
	default:
		return nil
	}
	body, err := x.Body.Read(MaxRewrittenBytes)
	if errors.Is(err, l7.ErrTooLarge) {
		return nil
	} else if err != nil {
		return err
	}
	rewritten, err := x.replace(ctx, credential.InBody, string(body), escape)
	if err == nil && rewritten != string(body) {
		x.NewBody = []byte(rewritten)
	}
	return err
}

// RewritesMessages reports whether the text that follows this upgrade on its WebSocket may get secrets.
func (x *Exchange) RewritesMessages() bool { return len(x.takers(credential.InWebSocket)) > 0 }

// PutInMessage returns a WebSocket message with its secrets, and their names.
func (x *Exchange) PutInMessage(ctx context.Context, text []byte) (_ []byte, used []string, _ error) {
	message, escape := &Exchange{usable: x.usable, places: x.places}, asIs
	if json.Valid(text) {
		escape = escapeJSON
	}
	rewritten, err := message.replace(ctx, credential.InWebSocket, string(text), escape)
	return []byte(rewritten), message.Used(), err
}
