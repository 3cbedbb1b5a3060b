package guard

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
)

// A replay shows crypto/tls what the client sent, and drops its answers.
type replay struct {
	net.Conn
	sent io.Reader
}

func (r replay) Read(p []byte) (int, error) { return r.sent.Read(p) }
func (replay) Write(p []byte) (int, error)  { return len(p), nil }

func checkHello(t *tape, name string) error {
	const tlsMajorVersion = 3
	var verdict error = &Violation{Protocol: TLS}
	// With another version it may be some protocol's length field, and is TLS only if it parses.
	if t.recorded[1] != tlsMajorVersion {
		verdict = nil
	}
	t.rewind()
	config := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		verdict = checkAuthority(TLS, hello.ServerName, name)
		return nil, errors.ErrUnsupported
	}}
	if err := tls.Server(replay{sent: t}, config).Handshake(); errors.Is(err, errTooLong) {
		return &Violation{Protocol: TLS}
	}
	return verdict
}
