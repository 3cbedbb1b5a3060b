package policy

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"
)

// Request is an HTTP request in the form that is both judged and sent on.
type Request struct {
	Method string
	// Path is canonical. It has %2F for a slash that was encoded.
	Path string
	// Query is as it was sent, without its question mark.
	Query string
}

const (
	maxMethodLength = 32
	encodedSlash    = "%2F"
	upperHex        = "0123456789ABCDEF"
)

// ParseRequest takes a method, and a path with an optional query. Its errors quote neither.
func ParseRequest(method, target string) (*Request, error) {
	if len(method) > maxMethodLength || !httpguts.ValidHeaderFieldName(method) {
		return nil, errors.New("the method is not a word such as GET")
	}
	if strings.ContainsFunc(target, func(r rune) bool { return r <= ' ' || r == 0x7f || r == '#' }) {
		return nil, errors.New("the target has a space, a control character or a #")
	}
	raw, query, _ := strings.Cut(target, "?")
	path, err := canonicalPath(raw)
	if err != nil {
		return nil, err
	}
	return &Request{strings.ToUpper(method), path, query}, nil
}

// canonicalPath leaves a server nothing to interpret: no dot segment, no
// parameter, no repeated slash, and one spelling of each byte.
func canonicalPath(raw string) (string, error) {
	switch {
	case !strings.HasPrefix(raw, "/"):
		return "", errors.New("the path does not start with /")
	case len(raw) > maxPathLength:
		return "", fmt.Errorf("the path is over the limit of %d bytes", maxPathLength)
	case strings.ContainsFunc(raw, func(r rune) bool { return r >= utf8.RuneSelf }):
		return "", errors.New("the path has a byte outside ASCII that is not percent-encoded")
	}
	var kept []string
	var endsInSlash bool
	for written := range strings.SplitSeq(raw[1:], "/") {
		segment, err := url.PathUnescape(written)
		if err != nil || strings.ContainsFunc(segment, func(r rune) bool { return r < ' ' || r == 0x7f }) {
			return "", errors.New("the path has a bad % escape, or an encoded control character")
		}
		segment, _, _ = strings.Cut(segment, ";")
		switch endsInSlash = segment == "" || isDots(segment); {
		case segment == ".." && len(kept) == 0:
			return "", errors.New("the path goes above the root")
		case segment == "..":
			kept = kept[:len(kept)-1]
		case endsInSlash:
		case hidesDots(segment):
			return "", errors.New("the path has . or .. beside an encoded slash or a backslash")
		default:
			kept = append(kept, escapeSegment(segment))
		}
	}
	if endsInSlash {
		kept = append(kept, "")
	}
	path := "/" + strings.Join(kept, "/")
	if len(path) > maxPathLength {
		return "", fmt.Errorf("once encoded, the path is over the limit of %d bytes", maxPathLength)
	}
	return path, nil
}

func isDots(segment string) bool { return segment == "." || segment == ".." }

// Some servers decode a slash before they resolve dots, and some take a backslash for one.
func hidesDots(segment string) bool {
	return strings.Contains(segment, ".") && slices.ContainsFunc(strings.FieldsFunc(segment, func(r rune) bool { return r == '/' || r == '\\' }), isDots)
}

func staysPlain(b byte) bool {
	return 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' || '0' <= b && b <= '9' || strings.IndexByte("-._~!$&'()*+,;=:@", b) >= 0
}

func appendEscape(out []byte, b byte) []byte { return append(out, '%', upperHex[b>>4], upperHex[b&15]) }

func escapeSegment(segment string) string {
	out := make([]byte, 0, len(segment))
	for _, b := range []byte(segment) {
		if staysPlain(b) {
			out = append(out, b)
		} else {
			out = appendEscape(out, b)
		}
	}
	return string(out)
}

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
