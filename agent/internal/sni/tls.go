package sni

import (
	"crypto/tls"
	"errors"
	"io"
	"net"

	"golang.org/x/crypto/cryptobyte"
)

// A replay shows crypto/tls what the client sent, and drops its answers.
type replay struct {
	net.Conn
	sent io.Reader
}

func (r replay) Read(p []byte) (int, error) { return r.sent.Read(p) }
func (replay) Write(p []byte) (int, error)  { return len(p), nil }

func checkHello(t *replayBuffer, name string) error {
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

// checkHelloStart judges the server names in a ClientHello that is not whole yet.
// A router that reads a hello as it arrives, as nginx does, would act on them.
func checkHelloStart(start []byte, name string) error {
	const recordHeaderBytes, beforeSessionID, serverName = 5, 4 + 2 + 32, 0
	var hello, skipped cryptobyte.String
	for len(start) > recordHeaderBytes {
		end := min(len(start), recordHeaderBytes+int(start[3])<<8+int(start[4]))
		if start[0] == handshakeRecord {
			hello = append(hello, start[recordHeaderBytes:end]...)
		}
		start = start[end:]
	}
	reachesExtensions := hello.Skip(beforeSessionID) && hello.ReadUint8LengthPrefixed(&skipped) &&
		hello.ReadUint16LengthPrefixed(&skipped) && hello.ReadUint8LengthPrefixed(&skipped) && hello.Skip(2)
	var kind, length uint16
	for reachesExtensions && hello.ReadUint16(&kind) && hello.ReadUint16(&length) {
		// Like such a router, this trusts no length around the name but its own.
		names := hello
		var named cryptobyte.String
		if kind == serverName && names.Skip(2+1) && names.ReadUint16LengthPrefixed(&named) {
			if err := checkAuthority(TLS, string(named), name); err != nil {
				return err
			}
		}
		reachesExtensions = hello.Skip(int(length))
	}
	return nil
}
