// Package llm asks a model about proposals.
package llm

import (
	"errors"
	"net/http"
	"net/url"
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
