package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/internal/text"
)

// A server may close a connection that stays unused, and a request on it would not be tried again.
const spareLife = time.Second

// An upstream is the server's side of one client's requests. It dials only the addresses that were judged.
type upstream struct {
	client  *client
	passage *sandbox.Passage
	address url.URL
	tls     *tls.Config // nil for cleartext
	// wantsCertificate is set once the server has asked for the client's.
	wantsCertificate atomic.Bool

	spare     atomic.Pointer[net.TCPConn]
	spareEnds time.Time

	mu        sync.Mutex
	transport *http.Transport
}

// newUpstream takes a connection that is dialled already, or nil.
func newUpstream(c *client, passage *sandbox.Passage, spare *net.TCPConn) *upstream {
	u := &upstream{client: c, passage: passage, address: url.URL{Scheme: "http", Host: text.Endpoint(passage.Host, passage.Port)}}
	u.spare.Store(spare)
	u.spareEnds = time.Now().Add(spareLife)
	return u
}

func (u *upstream) useTLS(serverName string) error {
	roots, err := u.client.caller.Run.Roots()
	u.address.Scheme, u.tls = "https", &tls.Config{
		ServerName: serverName, RootCAs: roots,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			u.wantsCertificate.Store(true)
			return &tls.Certificate{}, nil
		},
	}
	return err
}

func (u *upstream) plainProxy() *host.Detour {
	if u.tls != nil {
		return nil
	}
	return u.passage.PlainProxy()
}

func (u *upstream) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, release := u.spare.Swap(nil), func() {}
	if conn != nil && (time.Now().After(u.spareEnds) || !isEstablished(conn)) {
		conn.Close()
		conn = nil
	}
	if conn == nil {
		if release = u.client.caller.Reserve(); release == nil {
			return nil, errors.New("the sandbox is at its limit of connections")
		}
		var err error
		if proxy := u.plainProxy(); proxy != nil {
			conn, err = proxy.Dial(ctx)
		} else {
			conn, err = u.passage.Dial(ctx)
		}
		if err != nil {
			release()
			return nil, err
		}
	}
	return serverConn{conn, release, context.AfterFunc(u.client.ctx, func() { reset(conn); release() })}, nil
}

// A serverConn ends with its client at the latest.
type serverConn struct {
	*net.TCPConn
	release func()
	detach  func() bool
}

func (c serverConn) Close() error {
	c.detach()
	c.release()
	return c.TCPConn.Close()
}

// RoundTrip speaks the client's version of HTTP, which is the same for all of its requests. Over TLS, HTTP/2 may fall back.
func (u *upstream) RoundTrip(request *http.Request) (*http.Response, error) {
	u.mu.Lock()
	if u.transport == nil {
		var protocols http.Protocols
		protocols.SetHTTP1(request.ProtoMajor == 1 || u.tls != nil)
		protocols.SetHTTP2(request.ProtoMajor == 2)
		protocols.SetUnencryptedHTTP2(request.ProtoMajor == 2 && u.tls == nil)
		u.transport = &http.Transport{
			DialContext: u.dial, TLSClientConfig: u.tls, Protocols: &protocols, DisableCompression: true, MaxIdleConnsPerHost: 8,
			TLSHandshakeTimeout: headerTimeout, ExpectContinueTimeout: time.Second, IdleConnTimeout: idleTimeout, MaxResponseHeaderBytes: 1 << 20,
			HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 1 << 20, MaxReceiveBufferPerConnection: 16 << 20},
		}
		if proxy := u.plainProxy(); proxy != nil {
			u.transport.Proxy, u.transport.Protocols = http.ProxyURL(proxy.URL), nil
		}
	}
	u.mu.Unlock()
	if u.plainProxy() == nil {
		return u.transport.RoundTrip(request)
	}
	if request.URL.Opaque != "" { // a proxy needs the whole URL
		request.URL.Opaque = "//" + request.URL.Host + request.URL.Opaque
	}
	answer, err := u.transport.RoundTrip(request)
	if err == nil && answer.StatusCode == http.StatusProxyAuthRequired {
		answer.Body.Close()
		return nil, host.Refused(answer.StatusCode)
	}
	return answer, err
}

func (u *upstream) explain(err error) problem {
	if _, forged := errors.AsType[*tls.CertificateVerificationError](err); forged {
		return problem{status: http.StatusBadGateway, Error: "upstream_certificate_invalid", Detail: text.Printable(err.Error())}
	}
	if u.wantsCertificate.Load() {
		err = fmt.Errorf("the server asked for a client certificate, which cannot be shown on an inspected endpoint; set tls: skip on it (%w)", err)
	}
	return unreachable(err)
}

func (u *upstream) close() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.transport != nil {
		u.transport.CloseIdleConnections()
	}
}
