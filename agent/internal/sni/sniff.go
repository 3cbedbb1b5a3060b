package sni

import (
	"bytes"
	"errors"
	"regexp"

	"golang.org/x/net/http/httpguts"
)

type start int

const (
	startsOther start = iota
	startsTLS
	startsHTTP1
	startsHTTP2
	// Postgres asks in the clear whether it may go on with TLS or GSSAPI.
	asksForTLS
)

const (
	alertRecord, handshakeRecord = 0x15, 0x16
	clientHello                  = 1
	blanks                       = " \t\r\n\v\f"
)

var (
	// Wider than the standard, because servers are. The second form is HTTP/0.9's.
	requestLine = regexp.MustCompile(`(?i)^\S+\s.*\sHTTP/\d\S*$|^GET\s+https?://`)
	// What could still have become one, had it not run past the limit.
	longRequestLine = regexp.MustCompile(`(?i)^(\S+\s+(/|\*|[a-z]+://|$)|$)`)
)

// sniff reads no more than it needs to tell what a message is.
func sniff(t *replayBuffer) start {
	first, err := t.ReadByte()
	switch {
	case err != nil:
		return startsOther
	case first == alertRecord || first == handshakeRecord:
		return sniffRecord(t, first)
	case first == 0:
		return sniffPostgres(t)
	}
	_ = t.UnreadByte() // cannot fail after ReadByte
	return sniffLine(t)
}

func sniffRecord(t *replayBuffer, kind byte) start {
	var rest [5]byte // version, length, and the first byte inside
	for i := range rest {
		var err error
		if rest[i], err = t.ReadByte(); err != nil || rest[0] >= 0x10 {
			return startsOther
		}
	}
	// Some servers skip an empty record, or a warning, to get to the hello.
	length := int(rest[2])<<8 | int(rest[3])
	if kind == alertRecord && length == 2 || kind == handshakeRecord && (length == 0 || rest[4] == clientHello) {
		return startsTLS
	}
	return startsOther
}

func sniffPostgres(t *replayBuffer) start {
	for _, want := range []byte{0, 0, 8, 0x04, 0xd2, 0x16} {
		if got, err := t.ReadByte(); err != nil || got != want {
			return startsOther
		}
	}
	if _, err := t.ReadByte(); err != nil {
		return startsOther
	}
	return asksForTLS
}

func sniffLine(t *replayBuffer) start {
	for inMethod, begun := true, false; ; {
		next, err := t.ReadByte()
		isBlank := bytes.IndexByte([]byte(blanks), next) >= 0
		switch {
		case errors.Is(err, errTooLong) && longRequestLine.Match(bytes.TrimLeft(t.recorded, blanks)):
			return startsHTTP1
		case err != nil:
			return startsOther
		case next == '\n' && begun:
			return classifyLine(bytes.Trim(t.recorded[:t.parsed()], blanks))
		case isBlank:
			inMethod = inMethod && !begun
		case inMethod && !httpguts.IsTokenRune(rune(next)):
			return startsOther
		default:
			begun = true
		}
	}
}

func classifyLine(line []byte) start {
	switch {
	case string(line) == "PRI * HTTP/2.0":
		return startsHTTP2
	case requestLine.Match(line):
		return startsHTTP1
	}
	return startsOther
}
