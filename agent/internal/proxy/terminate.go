package proxy

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/sni"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

var (
	errNotForHTTP = errors.New("the client's TLS is for another protocol than HTTP")
	httpProtocols = []string{"h2", "http/1.1", "http/1.0"}
)

// A handshake is the client's socket under crypto/tls. It drops the answers until the ClientHello has been taken up.
type handshake struct {
	*socket
	from io.Reader
	// heard is nil once the handshake is taken up.
	heard *bytes.Buffer
}

func (h *handshake) Read(p []byte) (int, error) {
	n, err := h.from.Read(p)
	if h.heard == nil {
		return n, err
	}
	h.heard.Write(p[:n])
	if h.heard.Len() > sni.MaxHeldBytes {
		return 0, errNotForHTTP
	}
	return n, err
}

func (h *handshake) Write(p []byte) (int, error) {
	if h.heard != nil {
		return len(p), nil
	}
	return h.socket.Write(p)
}

// terminate makes the inspection the decrypted side of a TLS connection. With errNotForHTTP,
// the client has had no answer, and the inspection is as it was. After any other error, it is over.
func (i *inspection) terminate() error {
	c, permit := i.client, i.upstream.permit
	early := bytes.NewReader(i.unread())
	h := &handshake{socket: c.socket, from: io.MultiReader(early, c.socket), heard: &bytes.Buffer{}}
	var refused error // for its server name, or by the server
	conn := tls.Server(h, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		config, err := i.configFor(hello)
		if err == nil {
			h.heard, i.certified = nil, time.Now()
		} else if !errors.Is(err, errNotForHTTP) {
			refused = err
		}
		_ = c.SetReadDeadline(time.Now().Add(headerTimeout)) // the server's time is not the client's
		return config, err
	}})
	_ = c.SetReadDeadline(time.Now().Add(headerTimeout))
	err := conn.Handshake()
	_ = c.SetReadDeadline(time.Time{})
	switch {
	case refused != nil:
		i.refuseHandshake(refused)
	case h.heard != nil && !errors.Is(err, os.ErrDeadlineExceeded):
		_, _ = early.WriteTo(h.heard) // a buffer takes everything
		i.early.Reset(h.heard.Bytes())
		i.from.Reset(io.MultiReader(i.early, c.socket))
		return errNotForHTTP
	case distrusts(err):
		permit.refuse("it does not trust the sandbox's certificate authority; " + permit.trustAdvice())
	case errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET):
		i.reportHangUp()
	case err == nil:
		i.near.Conn = conn
		i.from.Reset(conn)
	}
	return err
}

// refuseHandshake fails the client's handshake, as the server's has failed, or because it names another host.
func (i *inspection) refuseHandshake(cause error) {
	const handshakeFailure, badCertificate = 40, 42
	if violation, ok := errors.AsType[*sni.Violation](cause); ok {
		i.upstream.permit.refuse(violation.Error())
		answerAndClose(i.near, deniedAlert)
	} else if _, ok := errors.AsType[*tls.CertificateVerificationError](cause); ok {
		answerAndClose(i.near, fatalAlert(badCertificate))
	} else if errors.Is(cause, io.EOF) || errors.Is(cause, io.ErrUnexpectedEOF) {
		answerAndClose(i.near, nil)
	} else if !errors.Is(cause, unix.ECONNRESET) {
		answerAndClose(i.near, fatalAlert(handshakeFailure))
	}
}

// configFor shakes hands with the real server first. So the client gets the protocol, or the failure, that it would get outside.
func (i *inspection) configFor(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	permit := i.upstream.permit
	name, err := policy.NormalizeHost(cmp.Or(hello.ServerName, permit.to.Host))
	if err != nil || (name != permit.to.Host && permit.to.Host != policy.Localhost) {
		return nil, &sni.Violation{Protocol: sni.TLS, Named: name}
	}
	protocols := slices.DeleteFunc(slices.Clone(hello.SupportedProtos), func(p string) bool { return !slices.Contains(httpProtocols, p) })
	if len(protocols) == 0 && len(hello.SupportedProtos) > 0 {
		return nil, errNotForHTTP
	}
	// Over HTTP/2, libcurl may ask git for more of a large push after its end, and both wait for good.
	// https://github.com/git/git/pull/1608
	if strings.HasPrefix(path.Base(i.client.subject.Program), "git-remote-http") {
		protocols = slices.DeleteFunc(protocols, func(p string) bool { return p == "h2" })
	}
	config := &tls.Config{NextProtos: protocols, SessionTicketsDisabled: true}
	if err := i.addCertificate(config, hello, name); err != nil {
		return nil, err
	}
	if permit.to.IsLocalSite() {
		return config, nil
	}
	if name == policy.Localhost { // the server is checked for what the client asked for
		name = cmp.Or(hello.ServerName, "127.0.0.1")
	}
	if err := i.upstream.useTLS(name, protocols); err != nil {
		return nil, err
	}
	chosen, err := i.upstream.secureFirst(i.client.ctx)
	config.NextProtos = slices.DeleteFunc(slices.Clone(protocols), func(p string) bool { return p != chosen })
	return config, err
}

// addCertificate falls back to an RSA key, and to the suites that need one. Those without forward
// secrecy do no harm here, as the client's connection never leaves the machine.
func (i *inspection) addCertificate(config *tls.Config, hello *tls.ClientHelloInfo, name string) error {
	leaf, err := i.client.session.Certify(name)
	if err != nil {
		return err
	}
	nameless := *hello // the name has been checked, and a loopback server may go by any
	nameless.ServerName = ""
	if nameless.SupportsCertificate(leaf) != nil {
		if leaf, err = i.client.session.CertifyRSA(name); err != nil {
			return err
		}
		for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
			if strings.Contains(suite.Name, "RSA_WITH_AES") || strings.Contains(suite.Name, "RSA_WITH_CHACHA20") {
				config.CipherSuites = append(config.CipherSuites, suite.ID)
			}
		}
	}
	config.Certificates = []tls.Certificate{*leaf}
	return nil
}

// reportHangUp names a client that has left without a word as soon as it had the certificate. Some refuse one
// in that way, but so a client also drops a spare connection, which is why this counts as no denial.
func (i *inspection) reportHangUp() {
	const soon = time.Second
	if time.Since(i.certified) < soon && !i.client.session.hasTrusted(i.client.subject.Program) {
		i.upstream.permit.report(access.Unreachable, "the program hung up when it got the certificate, so it may not trust the sandbox's authority; "+i.upstream.permit.trustAdvice())
	}
}

func (p *permit) trustAdvice() string {
	if len(p.to.Secrets) > 0 {
		return "have it use $SSL_CERT_FILE, or pass the real secret with --env VAR, or set tls: skip"
	}
	return "have it use $SSL_CERT_FILE, or set tls: skip on its endpoint"
}

// noteTrust records that a program has sent something inside TLS.
func (s *Session) noteTrust(program string) {
	const maxPrograms = 1024
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.trusting) < maxPrograms {
		s.trusting[program] = true
	}
}

func (s *Session) hasTrusted(program string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.trusting[program]
}

// distrusts goes by the text, because crypto/tls does not export the alerts that it receives.
// OpenSSL sends this one in the clear, where crypto/tls expects it encrypted.
func distrusts(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && (strings.Contains(failure.Err.Error(), "certificate") || strings.Contains(failure.Err.Error(), "bad record MAC"))
}
