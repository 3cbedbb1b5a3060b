package proxy

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"time"
)

// The limits on an HTTP client.
const (
	maxHeaderBytes = 64 << 10
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
)

// What net/http would log is a sandbox's to choose, in text and in amount.
var silent = log.New(io.Discard, "", 0)

// A queue is a listener for connections that have been accepted and identified elsewhere.
type queue[Conn net.Conn] struct {
	ctx   context.Context
	conns chan Conn
}

func newQueue[Conn net.Conn](ctx context.Context) queue[Conn] {
	return queue[Conn]{ctx, make(chan Conn)}
}

type connKey struct{}

// serve returns when the queue's context ends. With nil protocols it speaks HTTP/1.
func (q queue[Conn]) serve(protocols *http.Protocols, handle func(http.ResponseWriter, *http.Request, Conn)) {
	server := &http.Server{
		Handler: http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			handle(response, request, request.Context().Value(connKey{}).(Conn))
		}),
		ConnContext:    func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		DisableGeneralOptionsHandler: true, ErrorLog: silent, Protocols: protocols,
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 100, MaxReceiveBufferPerConnection: 256 << 10, MaxReceiveBufferPerStream: 128 << 10},
	}
	_ = server.Serve(q) // ends only with Accept
}

func (q queue[Conn]) add(c Conn) {
	select {
	case q.conns <- c:
	case <-q.ctx.Done():
	}
}

func (q queue[Conn]) Accept() (net.Conn, error) {
	select {
	case c := <-q.conns:
		return c, nil
	case <-q.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (queue[Conn]) Addr() net.Addr { return &net.TCPAddr{} }
func (queue[Conn]) Close() error   { return nil }
