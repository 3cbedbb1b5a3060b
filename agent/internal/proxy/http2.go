package proxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/internal/l7"
)

// How long part of an answer of known length may wait for more. Others are flushed at once.
const flushInterval = 5 * time.Millisecond

// A handledConn is a connection whose requests net/http reads: any with HTTP/2, and any to a local site.
type handledConn struct {
	stream
	inspection *inspection
	read       func([]byte) (int, error)
	readEnded  atomic.Bool
	transport  *http.Transport
	// lastDialled is the transport's latest connection, or nil.
	lastDialled atomic.Pointer[socket]
	// closed is closed by Close. handling is held for reading by each request.
	closed   chan struct{}
	close    func()
	handling sync.RWMutex
}

func (h *handledConn) Read(p []byte) (int, error) {
	n, err := h.read(p)
	if err != nil {
		h.readEnded.Store(true)
	}
	return n, err
}

// Close is called by net/http.
func (h *handledConn) Close() error {
	defer h.close()
	return h.stream.Close()
}

// serveByHandler returns when the connection and its requests have ended.
func serveByHandler(i *inspection, isHTTP2 bool) {
	h := &handledConn{stream: i.near, inspection: i, read: i.from.Read, closed: make(chan struct{})}
	h.close = sync.OnceFunc(func() { close(h.closed) })
	if isHTTP2 {
		h.read = newPathEscaper(i.from).Read
	}
	h.transport = h.newTransport()
	i.client.session.proxy.handled.add(h)
	select {
	case <-h.closed:
	case <-i.client.ctx.Done():
	}
	h.handling.Lock()
	defer h.handling.Unlock()
	h.transport.CloseIdleConnections()
	_, upstreams := i.client.sockets()
	for _, upstream := range upstreams {
		upstream.Close()
	}
}

// dial gives the transport the connection that was made for the client, and after that new ones.
func (h *handledConn) dial(context.Context, string, string) (_ net.Conn, err error) {
	up := h.inspection.upstream
	far := up.take()
	if far.socket != nil && !far.socket.isEstablished() {
		far.Close()
		far = stream{}
	}
	if far.socket == nil {
		far, err = up.dialAgain(up.client.ctx)
	}
	h.lastDialled.Store(far.socket)
	return far.Conn, err
}

func (h *handledConn) newTransport() *http.Transport {
	up := h.inspection.upstream
	t := &http.Transport{
		DialContext: h.dial, DialTLSContext: h.dial, DisableCompression: true, MaxIdleConnsPerHost: 8,
		ExpectContinueTimeout: time.Second, IdleConnTimeout: idleTimeout, MaxResponseHeaderBytes: 1 << 20,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 1 << 20, MaxReceiveBufferPerConnection: 16 << 20},
	}
	if proxy := up.permit.plainProxy(); proxy != nil && up.tls == nil {
		t.Proxy = http.ProxyURL(proxy.URL)
		return t
	}
	t.Protocols = new(http.Protocols)
	t.Protocols.SetHTTP1(up.tls != nil)
	t.Protocols.SetHTTP2(true)
	t.Protocols.SetUnencryptedHTTP2(up.tls == nil)
	return t
}

// ServeHTTP judges one request, and streams it and its answer.
func (h *handledConn) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	if !h.handling.TryRLock() {
		panic(http.ErrAbortHandler)
	}
	defer h.handling.RUnlock()
	c, permit := h.inspection.client, h.inspection.upstream.permit
	_, _, target := http1.SplitTarget(request.RequestURI)
	if request.ProtoMajor == 2 {
		target = unescapePath(request.RequestURI)
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(request.Context()))
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	wanted, cut := request.Context(), cancel
	if request.ProtoMajor == 1 { // its context ends with a half-close, and the connection is all that it has
		wanted, cut = ctx, c.abort
	}
	body := &handledBody{reservation: reservation{client: c}, request: request, controller: http.NewResponseController(response), source: request.Body}
	release := sync.OnceFunc(body.release)
	defer release()
	message := l7.Request{Method: request.Method, Target: target, Header: l7.EachHeader(request.Header)}
	if request.ContentLength != 0 {
		message.Body = body
	}
	allowed, err := permit.authorizeRequest(wanted, message, append([]string{request.Host}, request.Header["Host"]...), cut)
	if err != nil {
		body.discardRest()
		h.fail(response, request, err)
		return
	}
	defer allowed.Close()
	x, err := h.putSecretsInHandled(wanted, request, message, allowed.Terms)
	if err != nil {
		body.discardRest()
		h.fail(response, request, err)
		return
	}
	request.Body = body.whole()
	if x != nil {
		scrubbing := scrubbingResponse{response, x}
		defer scrubbing.scrubHeader()
		response, target = scrubbing, x.Target
	}
	if x != nil && x.NewBody != nil {
		request.Body, request.ContentLength = io.NopCloser(bytes.NewReader(x.NewBody)), int64(len(x.NewBody))
	}
	if permit.to.IsLocalSite() {
		local, stop := c.whileConnected(ctx)
		defer stop()
		defer context.AfterFunc(wanted, stop)()
		c.session.serveLocal(permit.to.Host, response, request.WithContext(local), x)
		return
	}
	// A request that was sent in full must still arrive if its client has closed the connection after it.
	sent := make(chan struct{})
	markSent := sync.OnceFunc(func() {
		release()
		close(sent)
	})
	trace := &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { markSent() }}
	defer markSent()
	defer context.AfterFunc(wanted, func() {
		if h.readEnded.Load() {
			<-sent
		}
		if !x.AsksForTokens() {
			cancel()
		}
	})()
	h.forward(response, request.WithContext(httptrace.WithClientTrace(ctx, trace)), target, x)
}

// forward passes on an HTTP/2 request. x is nil unless a secret is bound to its host.
func (h *handledConn) forward(response http.ResponseWriter, request *http.Request, target string, x *secrets.Exchange) {
	up := h.inspection.upstream
	proxy := &httputil.ReverseProxy{
		Transport: h.transport, FlushInterval: flushInterval, BufferPool: bufferPool{}, ErrorLog: silent,
		Rewrite: func(r *httputil.ProxyRequest) { rewrite(r, up, target) },
	}
	proxy.ErrorHandler = func(_ http.ResponseWriter, _ *http.Request, err error) {
		up.reportMissingCertificate(err)
		up.permit.noteUnsearchable(err)
		_, _, asSent := http1.SplitTarget(request.RequestURI) // target may have a secret
		h.fail(response, request, up.client.explain(err, request.Method, asSent))
	}
	isAnswering := false
	proxy.ModifyResponse = func(answer *http.Response) error {
		if h.transport.Proxy != nil && answer.StatusCode == http.StatusProxyAuthRequired {
			up.permit.unreachable(egress.Refused(answer.StatusCode))
			return errAborted
		}
		if answer.ContentLength == 0 { // gRPC's errors are headers that must end the stream
			proxy.FlushInterval = 0
		}
		if x != nil {
			if err := filterHandled(x, answer); err != nil {
				return err
			}
		}
		isAnswering = true
		return nil
	}
	// ReverseProxy panics if the answer breaks off. The client gets what has come of it first.
	defer func() {
		if isAnswering && request.Context().Err() == nil {
			_ = http.NewResponseController(response).Flush()
			h.dieWithServer()
		}
	}()
	response.Header()["Content-Type"], response.Header()["Date"] = nil, nil // or net/http would add its own
	proxy.ServeHTTP(response, request)
	isAnswering = false
}

// fail answers a request that was denied. One that has failed gets no answer, which a client could take for the server's.
func (h *handledConn) fail(response http.ResponseWriter, request *http.Request, err error) {
	if refusal, ok := errors.AsType[*problem](err); ok {
		writeProblem(response, request, *refusal)
		return
	}
	if request.Context().Err() == nil {
		h.dieWithServer()
	}
	panic(http.ErrAbortHandler)
}

// dieWithServer ends the client's connection as the server's has ended, if no other to the server is left.
// Clients retry after that, but not after a reset stream.
func (h *handledConn) dieWithServer() {
	c := h.inspection.client
	if _, upstreams := c.sockets(); slices.ContainsFunc(upstreams, (*socket).isEstablished) {
		return
	}
	// net/http sends what a handler has flushed a moment later, and does not say when.
	const quietTime = 50 * time.Millisecond
	awaitProgress(c.ctx, quietTime, func() (progress uint64, done bool) { return c.info().Bytes_acked, false })
	if last := h.lastDialled.Load(); last != nil && last.gotFIN.Load() {
		_ = c.CloseWrite()
	} else {
		c.resetAfterDelivery(c.ctx)
	}
}

// rewrite undoes what a reverse proxy does for its own site's sake.
func rewrite(r *httputil.ProxyRequest, up *upstream, target string) {
	endpoint := up.permit.endpoint()
	path, query, hasQuery := strings.Cut(target, "?")
	r.Out.Host, r.Out.Trailer = cmp.Or(r.In.Host, endpoint), r.In.Trailer
	r.Out.URL = &url.URL{Scheme: "http", Host: endpoint, Opaque: path, RawQuery: query, ForceQuery: hasQuery}
	if up.tls != nil {
		r.Out.URL.Scheme = "https"
	}
	// With two slashes, Opaque starts with a host. That makes the whole URL that a proxy needs, and HTTP/2 takes it off again.
	if strings.HasPrefix(path, "//") || (up.tls == nil && up.permit.plainProxy() != nil) {
		r.Out.URL.Opaque = "//" + r.Out.Host + path
	}
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := r.In.Header[name]; ok {
			r.Out.Header[name] = values
		}
	}
}

type bufferPool struct{}

func (bufferPool) Get() []byte  { return buffers.Get().(*buffer)[:] }
func (bufferPool) Put(b []byte) { buffers.Put((*buffer)(b)) }
