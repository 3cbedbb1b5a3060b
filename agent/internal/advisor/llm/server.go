// Package llm asks a model about proposals, and lets sandboxes that have a rule for it use the same server.
package llm

import (
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// Server is an OpenAI-compatible one.
type Server struct {
	URL        *url.URL
	Model, Key string
	Timeout    time.Duration
	transport  *http.Transport
	// refusesMaxTokens is set once the server has asked for max_completion_tokens instead.
	refusesMaxTokens atomic.Bool
}

// NewServer returns nil without an address.
func NewServer(address, model, key string, timeout time.Duration) (*Server, error) {
	if address == "" {
		return nil, nil
	}
	parsed, err := url.Parse(strings.TrimSpace(address))
	switch {
	case err != nil || parsed.Host == "" || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.User != nil || parsed.RawQuery != "":
		return nil, errors.New("OPENSHELL_INFERENCE_URL must be a URL such as http://127.0.0.1:11434/v1; a key goes in OPENSHELL_INFERENCE_API_KEY")
	case model == "":
		return nil, errors.New("OPENSHELL_INFERENCE_URL needs OPENSHELL_INFERENCE_MODEL, the name of a model on that server")
	case strings.Trim(parsed.Path, "/") == "":
		parsed.Path = "/v1"
	}
	transport := &http.Transport{DisableCompression: true, IdleConnTimeout: time.Minute}
	return &Server{URL: parsed, Model: model, Key: strings.TrimSpace(key), Timeout: timeout, transport: transport}, nil
}

func (s *Server) authorize(request *http.Request) {
	if s.Key != "" {
		request.Header.Set("Authorization", "Bearer "+s.Key)
	}
}

// The key may open more, such as stored files, than a sandbox was meant to have.
var offered = []string{"POST /v1/chat/completions", "POST /v1/completions", "POST /v1/embeddings", "POST /v1/responses", "GET /v1/models"}

// ServeHTTP passes on a sandbox's request, with the key in place of whatever it has sent.
func (s *Server) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	switch {
	case s == nil:
		http.Error(response, "the daemon has no model; it needs OPENSHELL_INFERENCE_URL and OPENSHELL_INFERENCE_MODEL", http.StatusServiceUnavailable)
		return
	case !slices.Contains(offered, request.Method+" "+request.URL.EscapedPath()):
		http.Error(response, "inference.local serves only: "+strings.Join(offered, ", "), http.StatusNotFound)
		return
	}
	proxy := &httputil.ReverseProxy{
		Transport: s.transport, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL, r.Out.Host, r.Out.Header = s.URL.JoinPath(strings.TrimPrefix(r.In.URL.Path, "/v1")), "", http.Header{}
			for _, name := range []string{"Accept", "Content-Type", "User-Agent"} {
				r.Out.Header[name] = r.In.Header[name]
			}
			s.authorize(r.Out)
		},
		ModifyResponse: func(answer *http.Response) error {
			if answer.StatusCode == http.StatusUnauthorized || answer.StatusCode == http.StatusForbidden { // such an answer may quote the key
				return errors.ErrUnsupported
			}
			return nil
		},
		ErrorHandler: func(response http.ResponseWriter, _ *http.Request, _ error) {
			http.Error(response, "the model's server did not answer, or refused the daemon's key", http.StatusBadGateway)
		},
	}
	proxy.ServeHTTP(response, request)
}
