package secrets

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io"
	"net/url"
	"slices"
	"strings"
)

// shortestForm keeps a value such as "test" from being taken out of every page that has the word.
const shortestForm = 8

// A form is one way of writing a secret, with the same way of writing its placeholder. The two are equally long, so no length changes.
type form struct{ secret, masked []byte }

// formsOf returns those in which a request can carry a value. masked is as long as that.
func formsOf(value, masked string) (forms []form) {
	if len(value) < shortestForm {
		return nil
	}
	escapeSlashes := func(text string) string { return strings.ReplaceAll(escapeJSON(text), "/", `\/`) }
	var seen []string
	for _, escape := range []func(string) string{asIs, url.QueryEscape, url.PathEscape, escapeJSON, escapeSlashes} {
		if escaped := escape(value); !slices.Contains(seen, escaped) {
			seen = append(seen, escaped)
			forms = append(forms, form{[]byte(escaped), []byte(masked + strings.Repeat("0", len(escaped)-len(masked)))})
		}
	}
	// In Base64 it looks different after each third byte. Its first and last characters depend on what is around it.
	for offset := range 3 {
		core := func(text string) []byte {
			encoded := base64.RawStdEncoding.EncodeToString(append(make([]byte, offset), text...))
			return []byte(encoded[(offset*8+5)/6 : (offset+len(text))*8/6])
		}
		forms = append(forms, form{core(value), core(masked)})
	}
	return forms
}

// Scrubber takes secrets out of a stream. It is not safe for concurrent use.
type Scrubber struct {
	// forms are looked up for each piece, since a stream may outlast a value.
	forms func() []form
	// held is the end of the last piece, which may be the start of a secret.
	held []byte
	// hasFound is set once it has changed anything.
	hasFound bool
}

// NewScrubber returns one for what follows the request on its connection.
func (x *Exchange) NewScrubber() *Scrubber { return &Scrubber{forms: x.forms} }

func (x *Exchange) forms() []form {
	forms := slices.Clip(x.sent)
	for _, s := range x.bound {
		if k := s.known.Load(); k != nil && len(forms) == 0 {
			forms = slices.Clip(k.forms)
		} else if k != nil {
			forms = append(forms, k.forms...)
		}
	}
	return forms
}

// Next takes a piece of the stream, which it may change, and returns what can be passed on.
// It holds back only an end that a secret starts with, and nothing of the last piece.
func (s *Scrubber) Next(piece []byte, isLast bool) []byte {
	if len(s.held) > 0 {
		piece, s.held = append(s.held, piece...), nil
	}
	forms := s.forms()
	if !isLast {
		end := safeEnd(piece, forms)
		piece, s.held = piece[:end], bytes.Clone(piece[end:])
	}
	s.hasFound = replaceIn(piece, forms) || s.hasFound
	return piece
}

// safeEnd returns where a text can be cut, so that no secret which it has, or which may begin in it, is cut in two.
func safeEnd(text []byte, forms []form) int {
	end := len(text)
	for _, f := range forms {
		end = min(end, startOfPartial(text, f.secret))
	}
	for i := 0; i < len(forms) && end < len(text); i++ {
		secret := forms[i].secret
		from := max(end-len(secret)+1, 0)
		if at := bytes.Index(text[from:], secret); at >= 0 && from+at < end {
			end, i = from+at, -1
		}
	}
	return end
}

func replaceIn(text []byte, forms []form) (hasFound bool) {
	for _, f := range forms {
		for rest := text; ; {
			at := bytes.Index(rest, f.secret)
			if at < 0 {
				break
			}
			rest, hasFound = rest[at+copy(rest[at:], f.masked):], true
		}
	}
	return hasFound
}

// startOfPartial returns where the longest end of a text begins that a secret starts with, or else the text's length.
func startOfPartial(text, secret []byte) int {
	for at := max(len(text)-len(secret)+1, 0); at < len(text); at++ {
		if text[at] == secret[0] && bytes.HasPrefix(secret, text[at:]) {
			return at
		}
	}
	return len(text)
}

// ScrubText returns a header's value, or the like, without secrets.
func (x *Exchange) ScrubText(text string) string {
	if len(text) < shortestForm {
		return text
	}
	if scrubbed := []byte(text); replaceIn(scrubbed, x.forms()) {
		return string(scrubbed)
	}
	return text
}

// Reader returns a stream without its secrets.
func (s *Scrubber) Reader(from io.Reader) io.Reader { return &scrubbedReader{scrubber: s, from: from} }

type scrubbedReader struct {
	scrubber *Scrubber
	from     io.Reader
	// isAtBoundary is nil, or is told of each piece, and reports whether a message has ended with it.
	isAtBoundary func(piece []byte) bool
	ready        []byte
	err          error
}

func (r *scrubbedReader) Read(p []byte) (int, error) {
	for len(r.ready) == 0 && r.err == nil && len(p) > 0 {
		var n int
		n, r.err = r.from.Read(p)
		isLast := errors.Is(r.err, io.EOF) || (r.isAtBoundary != nil && r.isAtBoundary(p[:n]))
		r.ready = r.scrubber.Next(p[:n], isLast) // it is in p only if it fits there
	}
	n := copy(p, r.ready)
	if r.ready = r.ready[n:]; len(r.ready) > 0 {
		return n, nil
	}
	return n, r.err
}
