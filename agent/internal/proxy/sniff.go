package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"net"
	"os"
	"regexp"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A protocol is what a client's first bytes show it to speak.
type protocol int

const (
	speaksOther protocol = iota
	speaksTLS
	speaksHTTP
	speaksNothing // it has closed without a word
)

var (
	requestStart = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)^[a-z][a-z_-]{0,31} (/|\* |https?://)`) })
	couldGoOn    = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`(?i)^[a-z][a-z_-]{0,31}( (\*|h(t(t(ps?(:/?)?)?)?)?)?)?$`)
	})
)

// sniff tells the protocol from a stream's first bytes, and consumes none. It waits for the first byte until the deadline
// that conn has, and then at most sniffTimeout for those that decide.
func sniff(conn net.Conn, from *bufio.Reader, sniffTimeout time.Duration) protocol {
	const handshakeRecord = 0x16
	defer conn.SetReadDeadline(time.Time{}) //nolint:errcheck // a closed connection fails its next read
	first, err := from.Peek(1)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return speaksOther
	case err != nil:
		return speaksNothing
	case first[0] == handshakeRecord:
		return speaksTLS
	}
	for err = conn.SetReadDeadline(time.Now().Add(sniffTimeout)); err == nil; _, err = from.Peek(from.Buffered() + 1) {
		if start, _ := from.Peek(from.Buffered()); !couldGoOn().Match(start) {
			if requestStart().Match(start) {
				return speaksHTTP
			}
			break
		}
	}
	return speaksOther
}

// awaitFirstByte returns, having consumed nothing, when the client has sent something or closed, or
// when the server has greeted it in another protocol than HTTP; the client's read deadline is then in the past.
func awaitFirstByte(c *client, from *bufio.Reader, server *socket) (serverLeft bool) {
	raw, err := server.tcp.SyscallConn()
	if err != nil {
		return true
	}
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		var greeting [9]byte
		var n int
		var peekErr error
		err := raw.Read(func(fd uintptr) bool {
			n, _, peekErr = unix.Recvfrom(int(fd), greeting[:], unix.MSG_PEEK)
			return !errors.Is(peekErr, unix.EAGAIN) && !errors.Is(peekErr, unix.EINTR)
		})
		const settingsFrame = "\x04\x00\x00\x00\x00\x00" // type, flags and stream: an HTTP/2 server does not wait for its client
		if err == nil && (n < len(greeting) || string(greeting[3:]) != settingsFrame) {
			server.keepError(peekErr)
			serverLeft = n <= 0 || bytes.HasPrefix(greeting[:], []byte("HTTP/")) // such as a 408
			_ = c.SetReadDeadline(time.Now())
		}
	}()
	_, _ = from.Peek(1)
	_ = server.SetReadDeadline(time.Now())
	<-watched
	_ = server.SetReadDeadline(time.Time{})
	return serverLeft
}
