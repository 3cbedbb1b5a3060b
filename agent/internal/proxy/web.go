package proxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

// The proxy's limits on a client.
const (
	maxHeaderBytes = 64 << 10
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
)

// web is the HTTP proxy. As a listener it yields the clients that have been identified.
type web struct {
	*Server
	clients chan *client
}

type clientKey struct{}

// What net/http would log is a sandbox's to choose, in text and in amount.
var silent = log.New(io.Discard, "", 0)

func newWeb(s *Server) *web { return &web{s, make(chan *client)} }

func (w *web) serve() {
	server := &http.Server{
		Handler: w, MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		DisableGeneralOptionsHandler: true, ErrorLog: silent,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, clientKey{}, c) },
	}
	_ = server.Serve(w) // ends only with Accept
}

func (w *web) take(c *client) {
	select {
	case w.clients <- c:
	case <-c.ctx.Done():
	}
}

func (w *web) Accept() (net.Conn, error) {
	select {
	case c := <-w.clients:
		return c, nil
	case <-w.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (*web) Addr() net.Addr { return &net.TCPAddr{} }
func (*web) Close() error   { return nil }

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// ServeHTTP works under the client's context. The request's ends when the client half-closes.
func (w *web) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	c := request.Context().Value(clientKey{}).(*client)
	stage, target := advisor.Connect, request.RequestURI
	if request.Method != http.MethodConnect {
		port, known := defaultPorts[request.URL.Scheme]
		if !known {
			writeProblem(response, badScheme(request.URL.Scheme))
			return
		}
		stage, target = advisor.Forward, net.JoinHostPort(request.URL.Hostname(), cmp.Or(request.URL.Port(), port))
	}
	host, port, err := policy.SplitHostPort(target)
	if err != nil {
		writeProblem(response, problem{status: http.StatusBadRequest, Error: "invalid_request_target", Detail: err.Error()})
		return
	}
	passage, err := c.caller.Admit(c.ctx, host, port, stage)
	if refusal, ok := errors.AsType[*sandbox.Refusal](err); ok {
		writeProblem(response, denied(request, refusal, w.review(c.caller.Run.Sandbox.Name)))
		return
	} else if err != nil {
		writeProblem(response, unreachable(err))
		return
	}
	defer passage.Close()
	if stage == advisor.Connect {
		tunnel(response, c, passage)
	} else {
		forward(response, request, c, passage)
	}
}

func tunnel(response http.ResponseWriter, c *client, passage *sandbox.Passage) {
	server, err := c.dial(passage)
	if err != nil {
		writeProblem(response, unreachable(err))
		return
	}
	_, buffered, err := http.NewResponseController(response).Hijack()
	if err == nil {
		_, err = c.Write([]byte("HTTP/1.1 200 Connection Established\r\n\r\n"))
	}
	if err != nil {
		reset(server)
		c.abort()
		return
	}
	early, _ := buffered.Peek(buffered.Reader.Buffered())
	join(c, bytes.Clone(early), server, passage)
}

// forward makes a connection for each request, since each is judged.
func forward(response http.ResponseWriter, request *http.Request, c *client, passage *sandbox.Passage) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	// A client that has stopped sending may still wait for its answer, or be gone.
	defer context.AfterFunc(request.Context(), func() { time.AfterFunc(headerTimeout, cancel) })()
	proxy := &httputil.ReverseProxy{
		Rewrite: rewrite,
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return c.dial(passage) },
			DisableKeepAlives: true, DisableCompression: true, TLSHandshakeTimeout: headerTimeout,
		},
		FlushInterval: -1,
		ErrorLog:      silent,
		ErrorHandler: func(response http.ResponseWriter, _ *http.Request, err error) {
			writeProblem(response, unreachable(err))
		},
	}
	response.Header()["Content-Type"] = nil // or one would be guessed
	_ = http.NewResponseController(response).EnableFullDuplex()
	proxy.ServeHTTP(response, request.WithContext(ctx))
}

// rewrite undoes what a reverse proxy does for its own site's sake.
func rewrite(r *httputil.ProxyRequest) {
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := r.In.Header[name]; ok {
			r.Out.Header[name] = values
		}
	}
	// After any other upgrade, the client could name another host unseen.
	if !strings.EqualFold(r.Out.Header.Get("Upgrade"), "websocket") {
		r.Out.Header.Del("Upgrade")
		r.Out.Header.Del("Connection")
	}
	if r.Out.Header.Get("Via") == "" {
		r.Out.Header.Set("Via", "1.1 openshell-sandbox")
	}
}
