package proxy

import (
	"errors"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"

	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/policy"
)

// An Alias is a server outside that a local site stands for.
type Alias struct {
	// URL takes the place of Prefix in a request's path.
	URL    *url.URL
	Prefix string
	// Requests are the only ones that are passed on, each as a method and a path. Headers are the only ones that they keep.
	Requests, Headers []string
	Transport         http.RoundTripper
}

// serveLocal answers a request to a site of the agent's own. x is nil unless a secret is bound to that.
func (s *Session) serveLocal(host string, response http.ResponseWriter, request *http.Request, x *secrets.Exchange) {
	switch alias := s.proxy.Inference; {
	case host == policy.PolicySite:
		s.PolicySite.ServeHTTP(response, request)
	case alias == nil:
		http.Error(response, "the daemon has no model; it needs OPENSHELL_INFERENCE_URL and OPENSHELL_INFERENCE_MODEL", http.StatusServiceUnavailable)
	case !slices.Contains(alias.Requests, request.Method+" "+request.URL.EscapedPath()):
		http.Error(response, host+" serves only: "+strings.Join(alias.Requests, ", "), http.StatusNotFound)
	default:
		alias.forward(response, request, x)
	}
}

func (a *Alias) forward(response http.ResponseWriter, request *http.Request, x *secrets.Exchange) {
	proxy := &httputil.ReverseProxy{Transport: a.Transport, ErrorLog: silent}
	proxy.Rewrite = func(r *httputil.ProxyRequest) {
		r.Out.URL, r.Out.Host, r.Out.Header = a.URL.JoinPath(strings.TrimPrefix(r.In.URL.Path, a.Prefix)), "", http.Header{}
		for _, name := range a.Headers {
			r.Out.Header[name] = r.In.Header[name]
		}
	}
	proxy.ModifyResponse = func(answer *http.Response) error {
		// Such an answer may quote a part of the key, which is not the sandbox's to fix.
		if answer.StatusCode == http.StatusUnauthorized || answer.StatusCode == http.StatusForbidden {
			return errors.ErrUnsupported
		}
		if x == nil {
			return nil
		}
		return filterHandled(x, answer)
	}
	proxy.ErrorHandler = func(response http.ResponseWriter, _ *http.Request, _ error) {
		http.Error(response, "the model's server did not answer, or refused the daemon's key", http.StatusBadGateway)
	}
	proxy.ServeHTTP(response, request)
}

// A nextStep is a call that a coding agent can make about a refusal.
type nextStep struct {
	Action string `json:"action"`
	Method string `json:"method"`
	URL    string `json:"url"`
}

const localGuidance = ` To ask for other or more access, POST {"intent_summary": "why", "operations": [{"addRule": {"ruleName": "NAME", "rule":` +
	` {"endpoints": [{"host": "HOST", "port": 443}], "binaries": [{"path": "PROGRAM"}]}}}]} to http://policy.local/v1/proposals,` +
	` and then GET http://policy.local/v1/proposals/ID/wait for the decision. Do not look for a way around the policy.`

var localSteps = []nextStep{
	{"inspect_policy", http.MethodGet, "http://policy.local/v1/policy/current"},
	{"inspect_recent_denials", http.MethodGet, "http://policy.local/v1/denials?last=10"},
	{"submit_proposal", http.MethodPost, "http://policy.local/v1/proposals"},
}
