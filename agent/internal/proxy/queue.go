package proxy

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/openshell/openshell/agent/internal/http1"
)

// The limits on an HTTP client.
const (
	headerTimeout = 30 * time.Second
	idleTimeout   = 5 * time.Minute
)

// What net/http would log is a sandbox's to choose, in text and in amount.
var silent = log.New(io.Discard, "", 0)

// A queue is a listener for connections that have been accepted and identified elsewhere.
type queue struct {
	ctx   context.Context
	conns chan *handledConn
}

type connKey struct{}

// serve returns when the queue's context ends. To net/http, what was TLS is cleartext.
func (q queue) serve() {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	server := &http.Server{
		Handler: http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			request.Context().Value(connKey{}).(*handledConn).ServeHTTP(response, request)
		}),
		ConnContext:    func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		MaxHeaderBytes: http1.MaxHeadBytes, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		DisableGeneralOptionsHandler: true, ErrorLog: silent, Protocols: &protocols,
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 100, MaxReceiveBufferPerConnection: 256 << 10, MaxReceiveBufferPerStream: 128 << 10},
	}
	_ = server.Serve(q) // ends only with Accept
}

func (q queue) add(c *handledConn) {
	select {
	case q.conns <- c:
	case <-q.ctx.Done():
	}
}

func (q queue) Accept() (net.Conn, error) {
	select {
	case c := <-q.conns:
		return c, nil
	case <-q.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (queue) Addr() net.Addr { return &net.TCPAddr{} }
func (queue) Close() error   { return nil }
