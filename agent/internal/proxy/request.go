package proxy

import (
	"context"
	"errors"
	"net/http"
	"net/http/httputil"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

// How long part of an answer of known length may wait for more. Others are flushed at once.
const flushInterval = 5 * time.Millisecond

// pass judges one request, and streams it and its answer.
func (s *Server) pass(response http.ResponseWriter, request *http.Request, c *client, passage *sandbox.Passage, to *upstream) {
	ctx, cancel := whileWanted(request, c)
	defer cancel()
	cut := cancel
	if request.ProtoMajor == 1 { // the connection is all that the request has
		cut = c.abort
	}
	exchange, err := passage.Ask(ctx, request.Method, targetOf(request), cut)
	if err != nil {
		writeProblem(response, request, s.explain(err, request, c))
		return
	}
	defer exchange.Close()
	if passage.IsLocal() {
		s.local.serve(response, request.WithContext(ctx), passage, c.caller.Run)
		return
	}
	proxy := &httputil.ReverseProxy{
		Transport: to, FlushInterval: flushInterval, BufferPool: bufferPool{}, ErrorLog: silent,
		Rewrite: func(r *httputil.ProxyRequest) { rewrite(r, to, exchange.Request) },
		ErrorHandler: func(response http.ResponseWriter, _ *http.Request, err error) {
			writeProblem(response, request, to.explain(err))
		},
	}
	proxy.ModifyResponse = func(answer *http.Response) error {
		if answer.ContentLength == 0 { // gRPC's errors are headers that must end the stream
			proxy.FlushInterval = 0
		}
		return nil
	}
	response.Header()["Content-Type"] = nil // or one would be guessed
	_ = http.NewResponseController(response).EnableFullDuplex()
	proxy.ServeHTTP(response, request.WithContext(ctx))
}

func (s *Server) explain(err error, request *http.Request, c *client) problem {
	if refusal, ok := errors.AsType[*sandbox.Refusal](err); ok {
		p := denied(request, refusal, s.review(c.caller.Run.Sandbox.Name))
		if s.local.TakesProposals && p.Guidance != "" {
			p.Guidance, p.NextSteps = p.Guidance+localGuidance, localSteps
		}
		return p
	}
	return unreachable(err)
}

// targetOf returns the path and query as they were sent.
func targetOf(request *http.Request) string {
	_, rest, isWhole := strings.Cut(request.RequestURI, "://")
	if !isWhole || request.URL.Scheme == "" {
		return request.RequestURI
	}
	at := strings.IndexAny(rest+"/", "/?#")
	return "/" + strings.TrimPrefix(rest[at:], "/")
}

// rewrite undoes what a reverse proxy does for its own site's sake. judged is nil if the endpoint is not inspected.
func rewrite(r *httputil.ProxyRequest, to *upstream, judged *policy.Request) {
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery, r.Out.Trailer = to.address.Scheme, to.address.Host, r.In.URL.RawQuery, r.In.Trailer
	if judged != nil {
		r.Out.Method, r.Out.URL.Opaque, r.Out.URL.RawQuery = judged.Method, judged.Path, judged.Query
	}
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := r.In.Header[name]; ok {
			r.Out.Header[name] = values
		}
	}
	// After any other upgrade, the client could send requests unseen.
	if !strings.EqualFold(r.Out.Header.Get("Upgrade"), "websocket") {
		r.Out.Header.Del("Upgrade")
		r.Out.Header.Del("Connection")
	}
}

type bufferPool struct{}

func (bufferPool) Get() []byte  { return buffers.Get().(*buffer)[:] }
func (bufferPool) Put(b []byte) { buffers.Put((*buffer)(b)) }

// whileWanted returns a context that ends soon after the client has given up on a request.
// The request's own ends as soon as an HTTP/1 client stops sending, although it may still wait for its answer.
func whileWanted(request *http.Request, c *client) (context.Context, context.CancelFunc) {
	const goneInterval = 2 * time.Second
	ctx, cancel := context.WithCancel(c.ctx)
	stop := context.AfterFunc(request.Context(), func() {
		defer cancel()
		for ticks := time.Tick(goneInterval); request.ProtoMajor == 1; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				if c.isGone() {
					return
				}
			}
		}
	})
	return ctx, func() {
		stop()
		cancel()
	}
}
