package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Request is what is judged of an HTTP request. The request itself goes on as it was sent,
// so it is allowed only if every reading that a server might give it is.
type Request struct {
	Method string
	// Path is canonical: it has no dot segment, parameter or repeated slash. It has %2F for a slash that was encoded.
	Path string
	// Query is as it was sent, without its question mark.
	Query string
	// RawPath is the path as it was sent. It is empty if that is Path.
	RawPath string
	// MethodOverrides and TargetOverrides are what the request asks a server to take in place of
	// its method and its target, with spaces between. See [Request.AddHeader].
	MethodOverrides, TargetOverrides string
	Transport                        Transport
	// Message is nil until the request has been read in the protocol that a [Decision] asks for.
	Message *Message
}

const (
	maxMethodLength = 32
	maxOverrides    = 4
	encodedSlash    = "%2F"
	upperHex        = "0123456789ABCDEF"
)

// ParseRequest takes a method, and a path with an optional query. Its errors quote neither.
func ParseRequest(method, target string) (*Request, error) {
	if !isMethod(method) {
		return nil, errors.New("the method is not a word such as GET")
	}
	raw, query, err := splitTarget(target)
	if err != nil {
		return nil, err
	}
	r := &Request{Method: strings.ToUpper(method), Path: canonicalPath(raw), Query: query}
	if raw != r.Path {
		r.RawPath = raw
	}
	for parameter := range strings.FieldsFuncSeq(query, func(r rune) bool { return r == '&' || r == ';' }) {
		name, value, _ := strings.Cut(parameter, "=")
		name, _ = url.QueryUnescape(name) // a server cannot read a bad escape either
		value, _ = url.QueryUnescape(value)
		if !overridesMethod(name) && name != "_method" && name != "$httpMethod" {
			continue
		}
		if err := r.addMethodOverrides(value); err != nil {
			return nil, err
		}
	}
	return r, nil
}

func isMethod(word string) bool {
	return len(word) <= maxMethodLength && httpguts.ValidHeaderFieldName(word)
}

// splitTarget returns a target's path and query. It fails if the path's readings cannot be listed.
func splitTarget(target string) (path, query string, err error) {
	if strings.ContainsFunc(target, func(r rune) bool { return r <= ' ' || r == 0x7f || r == '#' }) {
		return "", "", errors.New("the target has a space, a control character or a #")
	}
	path, query, _ = strings.Cut(target, "?")
	switch {
	case !strings.HasPrefix(path, "/") && target != "*":
		return "", "", errors.New("the path does not start with /")
	case len(path) > maxPathLength:
		return "", "", fmt.Errorf("the path is over the limit of %d bytes", maxPathLength)
	case unicodeEscape.MatchString(path):
		return "", "", errors.New("the path has a %u escape, which servers disagree on")
	}
	_, err = readingsOf(path)
	return path, query, err
}

// AddHeader takes note of a header with which a server can be made to act on another method or path than
// the request's own, such as X-HTTP-Method-Override. It ignores all other headers. Its errors quote no value.
func (r *Request) AddHeader(name, value string) error {
	switch {
	case overridesMethod(name):
		return r.addMethodOverrides(value)
	case isHeader(name, "X-Original-URL"), isHeader(name, "X-Rewrite-URL"):
		return r.addTargetOverride(value)
	}
	return nil
}

func overridesMethod(name string) bool {
	return isHeader(name, "X-HTTP-Method-Override") || isHeader(name, "X-HTTP-Method") || isHeader(name, "X-Method-Override")
}

// isHeader compares two names as CGI does, to which an underscore is a hyphen.
func isHeader(name, wanted string) bool {
	return len(name) == len(wanted) && strings.EqualFold(strings.ReplaceAll(name, "_", "-"), wanted)
}

func (r *Request) addMethodOverrides(list string) error {
	for method := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || r <= ' ' }) {
		if !isMethod(method) {
			return errors.New("the method override is not a word such as GET")
		}
		if err := addOverride(&r.MethodOverrides, strings.ToUpper(method)); err != nil {
			return err
		}
	}
	return nil
}

func (r *Request) addTargetOverride(target string) error {
	if _, rest, isURL := strings.Cut(target, "://"); isURL && !strings.HasPrefix(target, "/") {
		_, rest, _ = strings.Cut(rest, "/")
		target = "/" + rest
	}
	target = cmp.Or(target, "/")
	if _, _, err := splitTarget(target); err != nil {
		return fmt.Errorf("in a header that overrides the target, %w", err)
	}
	return addOverride(&r.TargetOverrides, target)
}

func addOverride(list *string, override string) error {
	if len(strings.Fields(*list)) == maxOverrides {
		return fmt.Errorf("the request overrides its method or target more than %d times", maxOverrides)
	}
	*list = strings.TrimSpace(*list + " " + override)
	return nil
}

func staysPlain(b byte) bool {
	return 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' || '0' <= b && b <= '9' || strings.IndexByte("-._~!$&'()*+,;=:@", b) >= 0
}

func appendEscape(out []byte, b byte) []byte { return append(out, '%', upperHex[b>>4], upperHex[b&15]) }

// canonicalPattern spells a rule's path as requests are spelt, or a deny rule for /caf%c3%a9 would never match.
func canonicalPattern(pattern string) string {
	out := make([]byte, 0, len(pattern))
	for i := 0; i < len(pattern); i++ {
		b := pattern[i]
		if decoded, err := url.PathUnescape(pattern[i:min(i+3, len(pattern))]); b == '%' && err == nil {
			if b, i = decoded[0], i+2; !staysPlain(b) {
				out = appendEscape(out, b)
			} else if b == '*' || b == ',' {
				out = append(out, '\\', b)
			} else {
				out = append(out, b)
			}
		} else if staysPlain(b) || strings.IndexByte(`/?[]{}\`, b) >= 0 {
			out = append(out, b)
		} else {
			out = appendEscape(out, b)
		}
	}
	return string(out)
}
