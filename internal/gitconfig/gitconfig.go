// Package gitconfig reads git's configuration files as git does, and follows no include.
// It is not part of the module's Go API.
package gitconfig

import (
	"bytes"
	"errors"
	"strings"
)

// MaxBytes is the size of the largest file that callers read.
const MaxBytes = 4 << 20

// maxSectionBytes bounds the name of a section, which each of its entries repeats.
const maxSectionBytes = 1024

// ErrSyntax means that git would refuse a file, or might read it otherwise than this package.
var ErrSyntax = errors.New("not a valid git configuration")

// Entry is one setting.
type Entry struct {
	// Section and Key are in lower case. Subsection is as written.
	Section, Subsection, Key string
	// Value is "true" for a key that stands alone.
	Value string
	// Start and End are where the key and its value are in the file, with the end of their last line.
	Start, End int
}

// Name returns the entry's name as `git config` takes it.
func (e Entry) Name() string {
	if e.Subsection == "" {
		return e.Section + "." + e.Key
	}
	return e.Section + "." + e.Subsection + "." + e.Key
}

// Last returns the value of the last entry with a name, or "".
func Last(entries []Entry, name string) (value string) {
	for _, entry := range entries {
		if entry.Name() == name {
			value = entry.Value
		}
	}
	return value
}

// Parse returns a file's entries in order. With an error, it returns those before it.
func Parse(text []byte) ([]Entry, error) {
	// Git ends a name at a NUL, so that one in a subsection would hide the real key.
	if bytes.IndexByte(text, 0) >= 0 {
		return nil, ErrSyntax
	}
	s := &scanner{text: text}
	if mark := []byte("\ufeff"); bytes.HasPrefix(text, mark) {
		s.at = len(mark)
	}
	var entries []Entry
	var header Entry
	for s.at < len(text) {
		entry, ok := header, true
		entry.Start = s.at
		switch c := s.next(); {
		case isSpace(c):
		case c == '#' || c == ';':
			s.skipLine()
		case c == '[':
			var name string
			name, ok = s.header()
			header.Section, header.Subsection, _ = strings.Cut(name, ".")
			ok = ok && len(name) <= maxSectionBytes && name != header.Section+"." // git tells an empty subsection from none
		case isLetter(c):
			s.at = entry.Start
			entry.Key, entry.Value, ok = s.setting()
			entry.End = s.at
			if ok {
				entries = append(entries, entry)
			}
		default:
			ok = false
		}
		if !ok {
			return entries, ErrSyntax
		}
	}
	return entries, nil
}

type scanner struct {
	text []byte
	at   int
}

// next returns a newline for CR LF, and past the end.
func (s *scanner) next() byte {
	if s.at == len(s.text) {
		return '\n'
	}
	if bytes.HasPrefix(s.text[s.at:], []byte("\r\n")) {
		s.at++
	}
	s.at++
	return s.text[s.at-1]
}

func (s *scanner) skipLine() {
	for c := s.next(); c != '\n'; {
		c = s.next()
	}
}

// word returns a name in lower case, and the byte after it.
func (s *scanner) word(withDots bool) (string, byte) {
	var name []byte
	c := s.next()
	for isKeyByte(c) || (withDots && c == '.') {
		name = append(name, c)
		c = s.next()
	}
	return strings.ToLower(string(name)), c
}

// header reads what follows a "[", and returns the section and subsection with a dot between them.
func (s *scanner) header() (string, bool) {
	word, c := s.word(true)
	name := []byte(word)
	if c == ']' {
		return string(name), len(name) > 0
	}
	if !isSpace(c) {
		return "", false
	}
	for isSpace(c) && c != '\n' {
		c = s.next()
	}
	if c != '"' {
		return "", false
	}
	name = append(name, '.')
	for c = s.next(); c != '"'; c = s.next() {
		if c == '\\' {
			c = s.next()
		}
		if c == '\n' {
			return "", false
		}
		name = append(name, c)
	}
	return string(name), s.next() == ']'
}

func (s *scanner) setting() (key, value string, ok bool) {
	key, c := s.word(false)
	for c == ' ' || c == '\t' {
		c = s.next()
	}
	if c != '=' {
		return key, "true", c == '\n'
	}
	value, ok = s.value()
	return key, value, ok
}

func (s *scanner) value() (string, bool) {
	var value []byte
	isQuoted, kept := false, 0 // kept is the length without the white space at the end
	for {
		c := s.next()
		switch {
		case c == '\n':
			return string(value[:kept]), !isQuoted
		case isSpace(c) && !isQuoted:
			if len(value) > 0 {
				value = append(value, c)
			}
			continue
		case (c == '#' || c == ';') && !isQuoted:
			s.skipLine()
			return string(value[:kept]), true
		case c == '"':
			isQuoted = !isQuoted
		case c == '\\':
			c = s.next()
			if at := strings.IndexByte(`tbn\"`, c); at >= 0 {
				value = append(value, "\t\b\n\\\""[at])
			} else if c != '\n' {
				return "", false
			}
		default:
			value = append(value, c)
		}
		kept = len(value)
	}
}

func isSpace(c byte) bool   { return c == ' ' || c == '\t' || c == '\n' || c == '\r' }
func isLetter(c byte) bool  { return ('a' <= c && c <= 'z') || ('A' <= c && c <= 'Z') }
func isKeyByte(c byte) bool { return isLetter(c) || ('0' <= c && c <= '9') || c == '-' }
