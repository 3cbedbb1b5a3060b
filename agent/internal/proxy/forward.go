package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

// A proxyConn is a connection to the HTTP proxy. It asks for a tunnel, or sends requests with whole URLs.
type proxyConn struct {
	http1Conn
	// scheme is that of the current origin.
	scheme string
}

var (
	defaultPorts = map[string]string{"http": "80", "https": "443"}
	established  = []byte("HTTP/1.1 200 Connection Established\r\n\r\n")
)

func serveProxied(c *client) {
	const connectBytes = 512 // most are tunnels, which need no more
	p := &proxyConn{http1Conn: http1Conn{client: c, near: plain(c.socket), from: bufio.NewReaderSize(c.socket, connectBytes)}}
	p.unread = func() []byte {
		buffered, _ := p.from.Peek(p.from.Buffered())
		return bytes.Clone(buffered)
	}
	p.serve(nil, func(request *http1.Request) bool {
		if request.Method == http.MethodConnect {
			p.tunnel(request)
			return false
		}
		if p.from.Size() == connectBytes {
			early := bytes.NewReader(p.unread())
			p.from = newReader(io.MultiReader(early, c.socket))
			_, _ = p.from.Peek(early.Len())
		}
		return p.forward(request)
	})
}

// authorize judges a connection to HOST:PORT. If that fails, it has answered the client, and returns nil.
func (p *proxyConn) authorize(request *http1.Request, endpoint, target string, stage access.Stage) *permit {
	host, port, err := policy.SplitHostPort(endpoint)
	if err != nil {
		p.refuse(problem{status: http.StatusBadRequest, Code: "invalid_request_target", Detail: err.Error()})
		return nil
	}
	permit, err := p.client.authorize(p.client.ctx, host, port, stage)
	if _, isDenied := errors.AsType[*access.Error](err); err != nil && !isDenied && stage == access.Connect {
		p.refuse(unreachable(err))
	} else if err != nil {
		p.fail(p.client.explain(err, request.Method, target))
	}
	return permit
}

func (p *proxyConn) tunnel(request *http1.Request) {
	if !p.closeOrigin() {
		return
	}
	c := p.client
	permit := p.authorize(request, request.Target, "", access.Connect)
	if permit == nil {
		return
	}
	defer permit.Close()
	up := newUpstream(permit)
	if err := up.dialFirst(nil); err != nil {
		p.refuse(unreachable(err))
		return
	}
	_, _ = c.Write(established) // if this fails, what the client has sent is still to be read
	carry(c, p.unread(), up)
}

// forward passes on one request, and reports whether another may follow.
func (p *proxyConn) forward(request *http1.Request) bool {
	scheme, authority, target := http1.SplitTarget(request.Target)
	port, isKnown := defaultPorts[scheme]
	address, err := url.Parse(scheme + "://" + authority)
	if !isKnown || err != nil {
		return p.refuse(badTarget(scheme, isKnown))
	}
	permit := p.authorize(request, net.JoinHostPort(address.Hostname(), cmp.Or(address.Port(), port)), target, access.Forward)
	if permit == nil {
		return false
	}
	request.Target = target
	request.Header = request.Header.Without("Proxy-Connection").Without("Proxy-Authorization")
	if len(request.Header.Values("Host")) == 0 {
		request.Header = append(request.Header, "Host: "+address.Host)
	}
	if permit.to.IsLocalSite() {
		p.serveLocal(request, permit)
		return false
	}
	return p.pass(request, permit, scheme == "https", permit.Close, func() error { return p.connect(permit, scheme, address.Hostname()) })
}

// connect keeps the last request's connection to its server, if this one was judged for the same addresses.
func (p *proxyConn) connect(permit *permit, scheme, serverName string) error {
	if o := p.origin; o != nil && p.scheme == scheme && o.upstream.permit.to.LeadsAs(permit.to) && !o.hasRetired() {
		return nil
	}
	if !p.closeOrigin() {
		return errAborted
	}
	up := newUpstream(permit)
	if scheme == "https" {
		if err := up.useTLS(serverName, nil); err != nil {
			return err
		}
	}
	far, err := up.dial(p.client.ctx, permit, func() {})
	if err != nil {
		return err
	}
	p.scheme = scheme
	p.useOrigin(up, far, true)
	return nil
}

// serveLocal has the agent answer a request itself, as the connection's last.
func (p *proxyConn) serveLocal(request *http1.Request, permit *permit) {
	defer permit.Close()
	if !p.closeOrigin() {
		return
	}
	request.Header = append(request.Header.Without("Connection"), "Connection: close")
	sent := slices.Concat(request.Head(), p.unread())
	serveByHandler(newInspection(p.client, sent, newUpstream(permit)), false)
}
