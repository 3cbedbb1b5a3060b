package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/policy"
)

var (
	errAborted          = errors.New("the connection was cut")
	errWantsCertificate = errors.New("it asked for a client certificate, which needs tls: skip on its endpoint")
	errSandboxedServer  = errors.New("a secret is bound to this port, and its server is in a sandbox")
	errAtLimit          = errors.New("the sandbox is at its limit of connections")
)

// An upstream makes a client's connections to one server. It dials only addresses that were judged.
type upstream struct {
	client *client
	permit *permit
	tls    *tls.Config // nil for cleartext
	// wantsCertificate is set once the server has asked for the client's.
	wantsCertificate atomic.Bool

	mu sync.Mutex
	// first was dialled before the client was answered. Its socket is nil once it has been taken.
	first stream
}

func newUpstream(permit *permit) *upstream {
	return &upstream{client: permit.client, permit: permit}
}

// dialFirst connects to the server, unless only requests are served. It gives up when the client does,
// which closes abandoned if it has not been accepted yet.
func (u *upstream) dialFirst(abandoned <-chan struct{}) error {
	if u.permit.to.IsLocalSite() || u.permit.plainProxy() != nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(u.client.ctx)
	defer cancel(nil)
	if abandoned != nil {
		go func() {
			select {
			case <-abandoned:
				cancel(errGaveUp)
			case <-ctx.Done():
			}
		}()
	}
	conn, err := u.connect(ctx, u.permit)
	if err == nil {
		u.first = plain(u.client.addUpstream(conn, func() {}))
	}
	return err
}

// connect dials for a permit, and reports a server that does not answer.
func (u *upstream) connect(ctx context.Context, permit *permit) (conn *net.TCPConn, err error) {
	ctx, stop := u.client.whileConnected(ctx)
	defer stop()
	u.client.dialling.Store(new(time.Now()))
	defer u.client.dialling.Store(nil)
	switch proxy := u.client.session.proxy.Upstream; {
	case permit.plainProxy() != nil && u.tls == nil:
		conn, err = proxy.Dial(ctx)
	case permit.to.ViaProxy != "":
		conn, err = proxy.Tunnel(ctx, permit.to.ViaProxy)
	default:
		conn, err = egress.Dial(ctx, permit.to.IPs, permit.to.Port)
	}
	if err == nil && u.leadsIntoSandbox(permit, conn) {
		conn.Close()
		conn, err = nil, errSandboxedServer
	}
	switch cause := context.Cause(ctx); {
	case err == nil:
	case cause == nil:
		u.client.session.Policy.Forget(permit.to.Host)
		permit.unreachable(err)
	case errors.Is(cause, errGaveUp):
		u.client.reportIfSilent()
	default:
		err = errAborted
	}
	return conn, err
}

// leadsIntoSandbox reports whether a connection that may carry secrets has reached a run's own server.
func (u *upstream) leadsIntoSandbox(permit *permit, conn *net.TCPConn) bool {
	if len(permit.to.Secrets) == 0 || permit.to.Host != policy.Localhost {
		return false
	}
	return u.client.session.IsSandboxed(conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort())
}

// take returns the first connection, once.
func (u *upstream) take() stream {
	u.mu.Lock()
	defer u.mu.Unlock()
	first := u.first
	u.first = stream{}
	return first
}

// useTLS makes later connections TLS, in which the server must prove a name. protocols are offered by ALPN.
func (u *upstream) useTLS(serverName string, protocols []string) error {
	roots, err := u.client.session.Roots()
	if err != nil {
		return err
	}
	u.tls = &tls.Config{
		ServerName: serverName, RootCAs: roots, NextProtos: protocols,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			u.wantsCertificate.Store(true)
			return &tls.Certificate{}, nil
		},
	}
	return nil
}

// secureFirst shakes hands on the first connection, and returns the protocol that the server has chosen.
func (u *upstream) secureFirst(ctx context.Context) (protocol string, err error) {
	if u.first, err = u.secure(ctx, u.first.socket); err != nil {
		return "", err
	}
	conn, _ := u.first.tls()
	return conn.ConnectionState().NegotiatedProtocol, nil
}

func (u *upstream) secure(ctx context.Context, s *socket) (stream, error) {
	if u.tls == nil {
		return plain(s), nil
	}
	ctx, stop := u.client.whileConnected(ctx)
	defer stop()
	conn := tls.Client(s, u.tls)
	if err := conn.HandshakeContext(ctx); err != nil {
		s.reset()
		if ctx.Err() == nil {
			u.permit.unreachable(u.explain(err))
		}
		return stream{}, err
	}
	return stream{conn, s}, nil
}

// explain adds what a server's failure may have to do with the inspection.
func (u *upstream) explain(err error) error {
	if u.wantsCertificate.Load() {
		return errWantsCertificate
	}
	return err
}

// reportMissingCertificate takes an error from after the handshake, which is when TLS 1.3 refuses a client.
func (u *upstream) reportMissingCertificate(err error) {
	if err != nil && !errors.Is(err, io.EOF) && u.wantsCertificate.Load() {
		u.permit.unreachable(errWantsCertificate)
	}
}

// dialAgain makes a further connection. It is judged anew, because the name may lead elsewhere by now.
func (u *upstream) dialAgain(ctx context.Context) (stream, error) {
	permit, err := u.client.authorize(ctx, u.permit.to.Host, u.permit.to.Port, u.permit.stage)
	if err != nil {
		return stream{}, err
	}
	return u.dial(ctx, permit, permit.Close)
}

// dial makes a connection that counts towards the sandbox's limit. It calls onClose when that has ended, or has failed.
func (u *upstream) dial(ctx context.Context, permit *permit, onClose func()) (stream, error) {
	release := u.client.session.Reserve()
	if release == nil {
		onClose()
		return stream{}, errAtLimit
	}
	closed := func() {
		release()
		onClose()
	}
	conn, err := u.connect(ctx, permit)
	if err != nil {
		closed()
		return stream{}, err
	}
	return u.secure(ctx, u.client.addUpstream(conn, closed))
}
