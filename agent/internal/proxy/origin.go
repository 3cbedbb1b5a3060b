package proxy

import (
	"bufio"
	"bytes"
	"net/http"
	"sync"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/agent/internal/secrets"
)

// maxPipelined is how many requests of one connection may wait for their responses. More wait to be sent.
const maxPipelined = 64

// A pendingResponse is one that a server owes.
type pendingResponse struct {
	method string
	// closes means that its request asked for the connection to be closed.
	closes bool
	done   func()
	// switched is nil unless the request asked for an upgrade. It gets whether the server agreed.
	switched chan bool
	// exchange is nil unless a secret is bound to its host.
	exchange *secrets.Exchange
}

func (p *pendingResponse) finish() {
	p.done()
	if p.switched != nil {
		close(p.switched)
	}
}

// An origin is an HTTP/1 connection to a server. It copies the responses to the client, and then the way that the stream ends.
type origin struct {
	client    *client
	upstream  *upstream
	near, far stream
	// isShared means that the client's connection leads to other servers too. So it outlasts this one, if that closes while idle.
	isShared bool

	// stopped is closed once nothing more is copied. endedClient says by then whether the end was passed on to the client.
	stopped     chan struct{}
	endedClient bool
	// switchedWith is what the server had sent of another protocol when it stopped.
	switchedWith []byte
	// last is the exchange of the latest response, or nil. Whatever follows that is searched for its secrets.
	last *secrets.Exchange

	mu      sync.Mutex
	changed sync.Cond
	pending []*pendingResponse
	// isRetired means that it takes no more requests, and has ended without the client noticing.
	isRetired bool
	isStopped bool
}

// useOrigin makes a connection the one that requests are sent to.
func (h *http1Conn) useOrigin(up *upstream, far stream, isShared bool) {
	o := &origin{client: h.client, upstream: up, near: h.near, far: far, isShared: isShared, stopped: make(chan struct{})}
	o.changed.L = &o.mu
	h.origin = o
	go o.copyResponses()
}

// expect is called before a request is sent. It returns false if the origin has retired.
func (o *origin) expect(response *pendingResponse) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.pending) >= maxPipelined {
		o.changed.Wait()
	}
	switch {
	case o.isRetired:
		return false
	case o.isStopped: // the client has been told, and its request fails as it would outside
		response.finish()
	default:
		o.pending = append(o.pending, response)
	}
	return true
}

// isIdle reports whether no response is owed. That holds for a nil origin.
func (o *origin) isIdle() bool {
	if o == nil {
		return true
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.pending) == 0
}

func (o *origin) hasRetired() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.isRetired
}

// retire waits for the responses that are owed, and closes the connection, unless it has ended by itself.
func (o *origin) retire() {
	o.mu.Lock()
	for len(o.pending) > 0 {
		o.changed.Wait()
	}
	o.isRetired = !o.isStopped
	isRetired := o.isRetired
	o.mu.Unlock()
	if isRetired {
		o.far.Close()
	}
	<-o.stopped
}

func (o *origin) copyResponses() {
	defer o.stop()
	from := newReader(o.far)
	for mayRetire := o.isShared; ; {
		_, err := from.Peek(1)
		response, isRetired := o.next(mayRetire)
		switch {
		case isRetired:
			o.far.Close()
			return
		case response == nil, err != nil: // such as a 408, or the end
			o.upstream.reportMissingCertificate(err)
			o.copyRest(from, err)
			return
		case o.isRefusedByProxy(from):
			o.copyRest(from, errAborted)
			return
		}
		after, err := o.copyResponse(from, response)
		if after == http1.OtherProtocol && response.switched != nil && err == nil {
			o.switchProtocols(from, response)
			return
		}
		if err != nil || after == http1.Rest || after == http1.OtherProtocol {
			o.copyRest(from, err)
			return
		}
		mayRetire = o.isShared && after != http1.Close && !response.closes
		o.pop().finish()
	}
}

func (o *origin) copyResponse(from *bufio.Reader, response *pendingResponse) (http1.After, error) {
	if o.last = response.exchange; o.last == nil {
		return http1.CopyResponse(o.near, from, response.method)
	}
	b := buffers.Get().(*buffer)
	defer buffers.Put(b)
	after, err := http1.FilterResponse(o.near, from, response.method, o.last, b[:])
	o.upstream.permit.noteUnsearchable(err)
	return after, err
}

// next returns the response that is owed first. If none is, what the server has done ends the connection.
func (o *origin) next(mayRetire bool) (response *pendingResponse, isRetired bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.pending) > 0 {
		return o.pending[0], false
	}
	o.isRetired = o.isRetired || mayRetire
	return nil, o.isRetired
}

func (o *origin) pop() *pendingResponse {
	o.mu.Lock()
	defer o.mu.Unlock()
	first := o.pending[0]
	o.pending = o.pending[1:]
	o.changed.Broadcast()
	return first
}

// isRefusedByProxy reports whether the upstream proxy asks for a password, which is not the client's to give.
func (o *origin) isRefusedByProxy(from *bufio.Reader) bool {
	if o.upstream.permit.plainProxy() == nil || o.upstream.tls != nil {
		return false
	}
	if start, _ := from.Peek(len("HTTP/1.1 407")); !bytes.HasSuffix(start, []byte(" 407")) {
		return false
	}
	o.upstream.permit.unreachable(egress.Refused(http.StatusProxyAuthRequired))
	return true
}

// switchProtocols leaves the connection to whoever waits for the response.
func (o *origin) switchProtocols(from *bufio.Reader, response *pendingResponse) {
	buffered, _ := from.Peek(from.Buffered())
	o.switchedWith = buffered
	response.switched <- true
	o.pop().finish()
}

// copyRest copies all that the server still sends, unless err has ended its stream already, and passes on the end.
func (o *origin) copyRest(from *bufio.Reader, err error) {
	if err == nil && o.last != nil {
		err = copyBuffered(o.near, o.last.NewScrubber().Reader(from))
	} else if err == nil {
		err = copyBuffered(o.near, from)
	}
	o.endedClient = true
	passEnd(o.client.ctx, o.near, o.far, err)
}

func (o *origin) stop() {
	o.mu.Lock()
	unanswered := o.pending
	o.pending, o.isStopped = nil, true
	o.changed.Broadcast()
	o.mu.Unlock()
	for _, response := range unanswered {
		response.finish()
	}
	close(o.stopped)
}
