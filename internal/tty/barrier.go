package tty

import (
	"bytes"
	"crypto/rand"
	"strings"
)

// A barrier tells when a terminal has replied to all that it was sent before. It is a random series of the two
// queries that every terminal knows, so the command cannot have the same replies sent ahead of time.
type barrier struct {
	// wanted has the last letter of each reply, and got those of the replies so far.
	wanted, got []byte
	replies     [][]byte
}

// newBarrier returns a barrier, and the queries to send.
func newBarrier() (_ *barrier, queries string) {
	const length = 32
	b := &barrier{wanted: make([]byte, length)}
	rand.Read(b.wanted)
	for i, random := range b.wanted {
		if random%2 == 0 {
			b.wanted[i], queries = 'c', queries+"\x1b[c" // DA1
		} else {
			b.wanted[i], queries = 'n', queries+"\x1b[5n" // DSR
		}
	}
	return b, queries
}

// take keeps a token if it may be one of the barrier's replies. It returns an earlier one that turns out to be the command's.
func (b *barrier) take(t token) (isTaken bool, earlier []byte) {
	body, _ := controlSequence(t.bytes)
	isReply := body == "0n" || (strings.HasPrefix(body, "?") && strings.HasSuffix(body, "c"))
	if t.kind != sequence || !isReply || b.isPassed() {
		return false, nil
	}
	b.got, b.replies = append(b.got, body[len(body)-1]), append(b.replies, bytes.Clone(t.bytes))
	if len(b.got) > len(b.wanted) {
		earlier, b.got, b.replies = b.replies[0], b.got[1:], b.replies[1:]
	}
	return true, earlier
}

func (b *barrier) isPassed() bool { return bytes.Equal(b.got, b.wanted) }
