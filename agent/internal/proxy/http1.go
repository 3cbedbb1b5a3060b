package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/policy"
)

// An http1Conn judges the HTTP/1 requests of one client, and passes them on as they were sent.
// One goroutine sends the requests, and one copies the responses of the current server.
type http1Conn struct {
	client *client
	near   stream
	from   *bufio.Reader
	// unread takes all that has been read from near, but not used.
	unread func() []byte
	// origin is nil until there is a server.
	origin *origin
}

// serveInspectedHTTP1 serves a connection that leads to one server.
func serveInspectedHTTP1(i *inspection) {
	h := &http1Conn{client: i.client, near: i.near, from: i.from, unread: i.unread}
	up, permit := i.upstream, i.upstream.permit
	if far := up.take(); far.socket != nil {
		h.useOrigin(up, far, false)
	}
	h.serve(permit, func(request *http1.Request) bool {
		return h.pass(request, permit, up.tls != nil, func() {}, func() error {
			if h.origin != nil {
				return nil
			}
			far, err := up.dial(h.client.ctx, permit, func() {})
			if err == nil {
				h.useOrigin(up, far, false)
			}
			return err
		})
	})
}

// serve calls handle for each request, until that returns false or the client has no more.
// A malformed request is recorded for permit, unless that is nil.
func (h *http1Conn) serve(permit *permit, handle func(*http1.Request) bool) {
	for {
		request, err := h.readRequest()
		if flaw, ok := errors.AsType[*http1.Malformed](err); ok {
			if permit != nil {
				permit.refuse(flaw.Why)
			}
			h.refuse(malformed(flaw))
			return
		}
		if err != nil {
			h.finish(err)
			return
		}
		if !handle(request) {
			return
		}
	}
}

func (h *http1Conn) readRequest() (*http1.Request, error) {
	for {
		_ = h.near.SetReadDeadline(time.Now().Add(idleTimeout))
		_, err := h.from.Peek(1)
		if err == nil {
			break
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, err
		}
		if h.origin.isIdle() {
			return nil, io.EOF
		}
	}
	_ = h.near.SetReadDeadline(time.Now().Add(headerTimeout))
	defer h.near.SetReadDeadline(time.Time{}) //nolint:errcheck // a closed connection fails its next read
	return http1.ReadRequest(h.from, http1.MaxHeadBytes)
}

// pass judges a request, and sends it to the origin that connect provides.
// It calls done when the request is over, and reports whether another may follow.
func (h *http1Conn) pass(request *http1.Request, permit *permit, isTLS bool, done func(), connect func() error) bool {
	c := h.client
	_, authority, target := http1.SplitTarget(request.Target)
	body := &http1Body{reservation{client: c}, h, request}
	defer body.release()
	message := messageOf(request, target, body)
	allowed, err := permit.authorizeRequest(c.ctx, message, []string{authority, request.Header.Get("Host")}, c.abort)
	if err != nil {
		done()
		return h.fail(err)
	}
	x, err := putSecretsInHTTP1(request, message, permit, isTLS, allowed.Terms)
	if err != nil {
		allowed.Close()
		done()
		return h.fail(err)
	}
	// A server may answer before it has the whole request, which a new policy must still be able to cut.
	var halves atomic.Int32
	halfDone := func() {
		if halves.Add(1) == 2 {
			allowed.Close()
			done()
		}
	}
	defer halfDone()
	pending := &pendingResponse{method: request.Method, closes: request.Closes(), done: halfDone, exchange: x}
	proxy := permit.plainProxy()
	isWebSocket := message.Transport == policy.WebSocketUpgrade
	if isWebSocket && allowed.Protocol == policy.GraphQL { // its messages must be readable
		request.Header = request.Header.Without("Sec-WebSocket-Extensions")
	}
	if !isWebSocket && (allowed.IsInspected || proxy != nil || x != nil) { // after it, the client could send requests unseen
		request.Header = request.Header.Without("Upgrade")
	}
	if request.Header.Get("Upgrade") != "" {
		pending.switched = make(chan bool, 1)
	}
	// An origin may retire just now, and then connect makes another.
	for isQueued := false; !isQueued; isQueued = h.origin.expect(pending) {
		if err := connect(); err != nil {
			pending.done()
			return h.fail(c.explain(err, request.Method, target))
		}
	}
	if proxy != nil && h.origin.upstream.tls == nil {
		addressToProxy(request, target, permit)
	}
	if x != nil && x.NewBody != nil {
		err = request.ForwardWith(h.origin.far, h.from, x.NewBody)
	} else {
		err = request.Forward(h.origin.far, h.from)
	}
	if err != nil {
		if flaw, ok := errors.AsType[*http1.Malformed](err); ok {
			permit.refuse(flaw.Why)
		}
		h.finish(err)
		return false
	}
	body.release()
	if pending.switched == nil || !<-pending.switched {
		return true
	}
	<-h.origin.stopped
	if isWebSocket && (allowed.Protocol != policy.REST || x != nil) {
		h.serveWebSocket(permit, message, x, h.origin.switchedWith)
	} else if isWebSocket || permit.PassUnread(access.Opaque) {
		_, _ = h.near.Write(h.origin.switchedWith) // if this fails, so does the next write
		tunnel{c, permit, h.near, h.origin.far, bytes.NewReader(h.unread())}.join()
	}
	return false
}

// messageOf returns a request as it is judged.
func messageOf(request *http1.Request, target string, body *http1Body) l7.Request {
	message := l7.Request{Method: request.Method, Target: target, Header: request.Header.All}
	if request.Length() != 0 {
		message.Body = body
	}
	if l7.IsWebSocket(request.Header.Values("Upgrade")) {
		message.Transport = policy.WebSocketUpgrade
	}
	return message
}

// addressToProxy makes a request one for the upstream proxy.
func addressToProxy(request *http1.Request, target string, permit *permit) {
	request.Target = "http://" + strings.TrimSuffix(permit.endpoint(), ":80") + target
	request.Header = request.Header.Without("Proxy-Authorization")
	if credentials := permit.plainProxy().Authorization(); credentials != "" {
		request.Header = append(request.Header, "Proxy-Authorization: "+credentials)
	}
}

// fail answers a request that was refused. One that has failed gets no answer, which a client could take for the server's.
func (h *http1Conn) fail(err error) bool {
	if refusal, ok := errors.AsType[*problem](err); ok {
		return h.refuse(*refusal)
	}
	if h.closeOrigin() {
		h.near.socket.resetAfterDelivery(h.client.ctx)
	}
	return false
}

// refuse answers the last request after all earlier ones, and closes the connection. It returns false.
func (h *http1Conn) refuse(p problem) bool {
	if h.closeOrigin() {
		answerAndClose(h.near, p.wire())
	}
	return false
}

// closeOrigin lets the current server answer what it has been sent, and closes it.
// It returns false if the client's connection has ended with it.
func (h *http1Conn) closeOrigin() bool {
	o := h.origin
	if o == nil {
		return true
	}
	h.origin = nil
	o.retire()
	if o.endedClient {
		closeBoth(h.client.ctx, h.near.socket, o.far.socket)
	}
	return !o.endedClient
}

// finish tells the server how the client's requests have ended, and waits for its last bytes.
func (h *http1Conn) finish(err error) {
	o := h.origin
	if errors.Is(err, io.EOF) && o.isIdle() {
		if h.closeOrigin() {
			h.near.Close()
		}
		return
	}
	if o == nil {
		return
	}
	passEnd(h.client.ctx, o.far, h.near, err)
	<-o.stopped
	if !o.endedClient {
		_ = h.near.CloseWrite()
	}
	closeBoth(h.client.ctx, h.near.socket, o.far.socket)
}

func malformed(flaw *http1.Malformed) problem {
	return problem{status: flaw.Status, Code: "invalid_request", Detail: "the request was not passed on: " + flaw.Why}
}
