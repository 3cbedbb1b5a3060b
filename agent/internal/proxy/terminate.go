package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"path"
	"slices"
	"strings"

	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/policy"
)

var (
	errNotForHTTP = errors.New("the client's TLS is for another protocol than HTTP")
	httpProtocols = []string{"h2", "http/1.1", "http/1.0"}
)

// A handshake holds back its answers until the ClientHello is known to be for it.
type handshake struct {
	*client
	from io.Reader
	// heard is nil once the handshake is taken up.
	heard *bytes.Buffer
}

func (h *handshake) Read(p []byte) (int, error) {
	n, err := h.from.Read(p)
	if h.heard != nil {
		if h.heard.Write(p[:n]); h.heard.Len() > guard.MaxHeldBytes {
			return 0, errNotForHTTP
		}
	}
	return n, err
}

func (h *handshake) Write(p []byte) (int, error) {
	if h.heard != nil {
		return len(p), nil
	}
	return h.client.Write(p)
}

// terminate makes the inspection the decrypted side of a TLS connection. With
// errNotForHTTP, the client has had no answer, and all that it has sent is returned.
func (i *inspection) terminate(early []byte) (sent []byte, err error) {
	unread := bytes.NewReader(early)
	h := &handshake{client: i.client, from: io.MultiReader(unread, i.client), heard: &bytes.Buffer{}}
	var violation *guard.Violation
	conn := tls.Server(h, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name, err := policy.NormalizeHost(cmp.Or(hello.ServerName, i.passage.Host))
		if err != nil || (name != i.passage.Host && i.passage.Host != policy.Localhost) {
			violation = &guard.Violation{Protocol: guard.TLS, Named: name}
			return nil, violation
		}
		if offered := hello.SupportedProtos; len(offered) > 0 && !slices.ContainsFunc(offered, func(p string) bool { return slices.Contains(httpProtocols, p) }) {
			return nil, errNotForHTTP
		}
		h.heard = nil
		return i.configFor(name, hello.ServerName)
	}})
	ctx, cancel := context.WithTimeout(i.client.ctx, headerTimeout)
	defer cancel()
	switch err = conn.HandshakeContext(ctx); {
	case violation != nil:
		i.passage.Refuse(violation.Error())
		sayLast(i, deniedAlert)
	case h.heard != nil && ctx.Err() == nil:
		return append(h.heard.Bytes(), early[len(early)-unread.Len():]...), errNotForHTTP
	case distrusts(err):
		i.passage.Refuse("it does not trust the sandbox's certificate authority; have it use $SSL_CERT_FILE, or set tls: skip on its endpoint")
	case err == nil:
		i.Conn, i.from = conn, bufio.NewReader(conn)
	}
	return nil, err
}

func (i *inspection) configFor(name, asSent string) (*tls.Config, error) {
	run := i.client.caller.Run
	leaf, err := run.Sandbox.Authority.Certify(name)
	if err != nil {
		return nil, err
	}
	if name == policy.Localhost { // the server is checked for what the client asked for
		name = cmp.Or(asSent, "127.0.0.1")
	}
	protocols := httpProtocols
	// Over HTTP/2, libcurl may ask git for more of a large push after its end, and both wait for good.
	// https://github.com/git/git/pull/1608
	if strings.HasPrefix(path.Base(i.client.caller.Program()), "git-remote-http") {
		protocols = []string{"http/1.1"}
	}
	return &tls.Config{Certificates: []tls.Certificate{*leaf}, NextProtos: protocols, SessionTicketsDisabled: true}, i.upstream.useTLS(name)
}

// distrusts goes by the text, because crypto/tls does not export the alerts that it receives.
// OpenSSL sends this one in the clear, where crypto/tls expects it encrypted.
func distrusts(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && (strings.Contains(failure.Err.Error(), "certificate") || strings.Contains(failure.Err.Error(), "bad record MAC"))
}
