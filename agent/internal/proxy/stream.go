package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"
)

// A stream is a socket, or the decrypted side of TLS over one.
type stream struct {
	net.Conn
	socket *socket
}

func plain(s *socket) stream { return stream{s, s} }

func (s stream) tls() (*tls.Conn, bool) {
	conn, ok := s.Conn.(*tls.Conn)
	return conn, ok
}

// CloseWrite ends the stream in good order.
func (s stream) CloseWrite() error {
	if conn, ok := s.tls(); ok {
		_ = conn.CloseWrite() // if this fails, so does the next
	}
	return s.socket.CloseWrite()
}

// passEnd ends one stream as another has ended, so that its peer can tell a whole transfer from a cut one.
// err is what ended the copy between them, and may be nil for io.EOF.
func passEnd(ctx context.Context, to, from stream, err error) {
	_, fromTLS := from.tls()
	_, toTLS := to.tls()
	isEOF := err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	// TLS ends with an alert, after which its socket is not read any more.
	lacksAlert := fromTLS && from.socket.gotFIN.Load()
	switch {
	case to.socket.writeFailed(): // nobody is left to tell, and what it sent last is still to be read
	case isEOF && !lacksAlert:
		_ = to.CloseWrite()
	case isEOF && toTLS:
		_ = to.socket.CloseWrite()
	default:
		to.socket.resetAfterDelivery(ctx)
	}
}

// closeBoth closes two sockets once both copies between them have ended. Whoever
// has sent bytes that the other did not take gets a reset, as it would from that one.
func closeBoth(ctx context.Context, a, b *socket) {
	for _, pair := range [...][2]*socket{{a, b}, {b, a}} {
		if own, other := pair[0], pair[1]; other.writeFailed() {
			own.resetAfterDelivery(ctx)
		} else {
			own.Close()
		}
	}
}

// answerAndClose sends an answer, and reads on for a moment: to close over unread bytes would send a reset in its place.
func answerAndClose(to stream, answer []byte) {
	_ = to.SetDeadline(time.Now().Add(time.Second))
	_, _ = to.Write(answer)
	_ = to.CloseWrite()
	_, _ = io.Copy(io.Discard, to)
	to.socket.Close()
}
