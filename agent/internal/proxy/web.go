package proxy

import (
	"bytes"
	"cmp"
	"net"
	"net/http"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// handleProxied works under the client's context. The request's ends when the client half-closes.
func (s *Server) handleProxied(response http.ResponseWriter, request *http.Request, c *client) {
	stage, target := advisor.Connect, request.RequestURI
	if request.Method != http.MethodConnect {
		port, known := defaultPorts[request.URL.Scheme]
		if !known {
			writeProblem(response, request, badScheme(request.URL.Scheme))
			return
		}
		stage, target = advisor.Forward, net.JoinHostPort(request.URL.Hostname(), cmp.Or(request.URL.Port(), port))
	}
	host, port, err := policy.SplitHostPort(target)
	if err != nil {
		writeProblem(response, request, problem{status: http.StatusBadRequest, Error: "invalid_request_target", Detail: err.Error()})
		return
	}
	passage, err := c.caller.Admit(c.ctx, host, port, stage)
	if err != nil {
		writeProblem(response, request, s.explain(err, request, c))
		return
	}
	defer passage.Close()
	if stage == advisor.Connect {
		s.tunnel(response, request, c, passage)
	} else {
		s.forward(response, request, c, passage)
	}
}

func (s *Server) tunnel(response http.ResponseWriter, request *http.Request, c *client, passage *sandbox.Passage) {
	server, err := c.dial(passage)
	if err != nil {
		writeProblem(response, request, unreachable(err))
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
	s.carry(c, bytes.Clone(early), server, passage)
}

// forward makes a connection for each request, since each may be for another host.
func (s *Server) forward(response http.ResponseWriter, request *http.Request, c *client, passage *sandbox.Passage) {
	to, err := newUpstream(c, passage, nil), c.watch(passage)
	defer to.close()
	if err == nil && request.URL.Scheme == "https" {
		err = to.useTLS(request.URL.Hostname())
	}
	if err != nil {
		writeProblem(response, request, unreachable(err))
		return
	}
	if request.Header.Get("Via") == "" {
		request.Header.Set("Via", "1.1 openshell-sandbox")
	}
	s.pass(response, request, c, passage, to)
}
