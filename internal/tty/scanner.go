package tty

import (
	"bytes"
	"unicode/utf8"
)

const (
	bell     = 0x07
	cancel   = 0x18
	escape   = 0x1b
	c1Offset = 0x40 // a C1 control is ESC and the byte that is this much lower

	pasteStart, pasteEnd = "\x1b[200~", "\x1b[201~"

	maxTokenBytes = 2048
)

type tokenKind int

const (
	// A fragment is a part of a sequence that came slowly, or that is too long to keep.
	fragment tokenKind = iota
	character
	sequence
	// pasted is a character between the marks of a bracketed paste.
	pasted
)

// A token is a piece of what a terminal is sent, or sends. Its bytes last until the scanner is fed again.
type token struct {
	kind  tokenKind
	bytes []byte
}

type scanState int

const (
	inText scanState = iota
	inRune
	afterEscape
	inIntermediates
	inControlSequence
	inString
	afterEscapeInString
	inOperands // the bytes after SS3, or those of an X10 mouse report
	inPaste
)

// A scanner splits a stream into characters and the escape sequences of ECMA-48, however its reads are cut.
type scanner struct {
	// isInput says that the stream comes from a terminal. Then a string ends only with its
	// terminator, because its text may be the command's, as in a report of the window's title.
	isInput bool

	state      scanState
	pending    []byte
	isCut      bool // the start of the sequence has been emitted
	endsAtBell bool
	operands   int
}

func (s *scanner) feed(data []byte, emit func(token)) {
	for _, b := range data {
		s.advance(b, emit)
		if len(s.pending) >= maxTokenBytes {
			s.flush(emit)
		}
	}
}

// flush emits the start of an unfinished sequence. The rest is still taken as a part of it.
func (s *scanner) flush(emit func(token)) {
	if len(s.pending) > 0 && s.state != inPaste {
		emit(token{fragment, s.pending})
		s.pending, s.isCut = s.pending[:0], true
	}
}

// abandon gives up on an unfinished sequence, such as the Escape key by itself.
func (s *scanner) abandon(emit func(token)) { s.end(fragment, emit) }

func (s *scanner) end(kind tokenKind, emit func(token)) {
	if s.isCut {
		kind = fragment
	}
	if len(s.pending) > 0 {
		emit(token{kind, s.pending})
	}
	s.state, s.pending, s.isCut = inText, s.pending[:0], false
}

func (s *scanner) advance(b byte, emit func(token)) {
	switch {
	case s.state == inRune && utf8.RuneStart(b):
		s.end(character, emit)
	case b == escape && (s.state == afterEscape || s.state == inIntermediates || s.state == inControlSequence):
		s.abandon(emit)
	case s.state == afterEscapeInString && b != '\\' && !s.isInput:
		s.pending = s.pending[:max(len(s.pending)-1, 0)]
		s.abandon(emit)
		s.state, s.pending = afterEscape, append(s.pending, escape)
	}
	s.pending = append(s.pending, b)
	switch s.state {
	case inText:
		s.begin(b, emit)
	case inRune:
		s.continueRune(emit)
	case afterEscape:
		s.introduce(b, emit)
	case inIntermediates:
		if b >= '0' || b == cancel {
			s.end(sequence, emit)
		}
	case inControlSequence:
		if b >= '@' || b == cancel {
			s.endControlSequence(emit)
		}
	case inString, afterEscapeInString:
		s.continueString(b, emit)
	case inOperands:
		if s.operands--; s.operands == 0 {
			s.end(sequence, emit)
		}
	case inPaste:
		s.continuePaste(emit)
	}
}

func isC1(r rune) bool { return 0x80 <= r && r <= 0x9f }

func (s *scanner) begin(b byte, emit func(token)) {
	switch {
	case b == escape:
		s.state = afterEscape
	case isC1(rune(b)):
		s.introduce(b-c1Offset, emit)
	case b >= utf8.RuneSelf && utf8.RuneStart(b):
		s.state = inRune
	default:
		s.end(character, emit)
	}
}

func (s *scanner) continueRune(emit func(token)) {
	if !utf8.FullRune(s.pending) {
		return
	}
	if r, _ := utf8.DecodeRune(s.pending); isC1(r) {
		s.introduce(byte(r)-c1Offset, emit)
		return
	}
	s.end(character, emit)
}

// introduce takes the byte after ESC.
func (s *scanner) introduce(b byte, emit func(token)) {
	switch {
	case b == '[':
		s.state = inControlSequence
	case b == ']', b == 'P', b == 'X', b == '^', b == '_':
		s.state, s.endsAtBell = inString, b == ']'
	case b == 'O' && s.isInput:
		s.state, s.operands = inOperands, 1
	case ' ' <= b && b < '0':
		s.state = inIntermediates
	default:
		s.end(sequence, emit)
	}
}

func (s *scanner) endControlSequence(emit func(token)) {
	body, _ := controlSequence(s.pending)
	if s.isInput && body == "M" {
		s.state, s.operands = inOperands, 3
		return
	}
	s.end(sequence, emit)
	if s.isInput && body == "200~" {
		s.state = inPaste
	}
}

func (s *scanner) continueString(b byte, emit func(token)) {
	const terminator = '\\' + c1Offset
	hasEightBitStart := s.pending[0] != escape && !s.isCut // elsewhere, that byte is a part of a character
	switch {
	case s.state == afterEscapeInString && b == '\\', b == bell && s.endsAtBell, b == terminator && hasEightBitStart,
		b == cancel && !s.isInput:
		s.end(sequence, emit)
	case b == escape:
		s.state = afterEscapeInString
	default:
		s.state = inString
	}
}

func (s *scanner) continuePaste(emit func(token)) {
	for len(s.pending) > 0 && !bytes.HasPrefix([]byte(pasteEnd), s.pending) {
		emit(token{pasted, s.pending[:1]})
		s.pending = append(s.pending[:0], s.pending[1:]...)
	}
	if string(s.pending) == pasteEnd {
		s.end(sequence, emit)
	}
}

// controlSequence returns what follows CSI.
func controlSequence(b []byte) (body string, found bool) { return afterIntroducer(b, '[') }

// afterIntroducer cuts off ESC and a letter, or the C1 control that stands for the two.
func afterIntroducer(b []byte, letter byte) (rest string, found bool) {
	const utf8Lead = 0xc2
	for _, start := range [][]byte{{escape, letter}, {letter + c1Offset}, {utf8Lead, letter + c1Offset}} {
		if rest, found := bytes.CutPrefix(b, start); found {
			return string(rest), true
		}
	}
	return "", false
}
