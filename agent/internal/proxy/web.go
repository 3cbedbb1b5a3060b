package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// readConnect returns a CONNECT that has come whole, and the bytes after it.
func readConnect(first []byte) (_ *http.Request, early []byte) {
	head, early, whole := bytes.Cut(first, []byte("\r\n\r\n"))
	if !whole || !bytes.HasPrefix(head, []byte("CONNECT ")) {
		return nil, nil
	}
	from := bufio.NewReaderSize(bytes.NewReader(first), len(first))
	if request, err := http.ReadRequest(from); err == nil && from.Buffered() == len(early) {
		return request, early
	}
	return nil, nil
}

// greetWith takes a whole CONNECT straight to its tunnel, and all else to an HTTP server.
// passage is nil unless the CONNECT has been admitted already.
func (s *Server) greetWith(c *client, first []byte, passage *sandbox.Passage) {
	request, early := readConnect(first)
	if request == nil {
		c.unread = first
		s.proxied.add(c)
	} else if passage, server, p := s.connect(request, c, passage); p != nil {
		sayLast(c, p.wire())
		c.Close()
	} else {
		s.tunnel(c, early, server, passage)
	}
}

// handleProxied works under the client's context. The request's ends when the client half-closes.
func (s *Server) handleProxied(response http.ResponseWriter, request *http.Request, c *client) {
	if request.Method != http.MethodConnect {
		s.forward(response, request, c)
		return
	}
	passage, server, p := s.connect(request, c, nil)
	if p != nil {
		writeProblem(response, request, *p)
		return
	}
	var early []byte
	if _, buffered, err := http.NewResponseController(response).Hijack(); err != nil {
		c.abort()
	} else {
		early, _ = buffered.Peek(buffered.Reader.Buffered())
	}
	early, c.unread = slices.Concat(early, c.unread), nil
	s.tunnel(c, early, server, passage)
}

func (s *Server) admit(request *http.Request, c *client, target string, stage advisor.Stage) (*sandbox.Passage, *problem) {
	host, port, err := policy.SplitHostPort(target)
	if err != nil {
		return nil, &problem{status: http.StatusBadRequest, Error: "invalid_request_target", Detail: err.Error()}
	}
	passage, err := c.caller.Admit(c.ctx, host, port, stage)
	if err != nil {
		return nil, new(s.explain(err, request, c))
	}
	return passage, nil
}

func (s *Server) connect(request *http.Request, c *client, passage *sandbox.Passage) (_ *sandbox.Passage, _ *net.TCPConn, p *problem) {
	if passage == nil {
		if passage, p = s.admit(request, c, request.RequestURI, advisor.Connect); p != nil {
			return nil, nil, p
		}
	}
	server, err := c.dial(passage)
	if err != nil {
		passage.Close()
		return nil, nil, new(unreachable(err))
	}
	return passage, server, nil
}

var established = []byte("HTTP/1.1 200 Connection Established\r\n\r\n")

func (s *Server) tunnel(c *client, early []byte, server *net.TCPConn, passage *sandbox.Passage) {
	defer passage.Close()
	if _, err := c.Write(established); err != nil {
		c.abort() // which the rest meets as a read that fails
	}
	s.carry(c, early, server, passage)
}

func (s *Server) forward(response http.ResponseWriter, request *http.Request, c *client) {
	port, known := defaultPorts[request.URL.Scheme]
	if !known {
		writeProblem(response, request, badScheme(request.URL.Scheme))
		return
	}
	passage, p := s.admit(request, c, net.JoinHostPort(request.URL.Hostname(), cmp.Or(request.URL.Port(), port)), advisor.Forward)
	if p != nil {
		writeProblem(response, request, *p)
		return
	}
	defer passage.Close()
	to, err := c.upstreamFor(passage, request.URL)
	if err != nil {
		writeProblem(response, request, unreachable(err))
		return
	}
	if request.Header.Get("Via") == "" {
		request.Header.Set("Via", "1.1 openshell-sandbox")
	}
	s.pass(response, request, c, passage, to)
}

// upstreamFor keeps the last request's connection to its server, if this one was judged for the same addresses.
func (c *client) upstreamFor(passage *sandbox.Passage, to *url.URL) (*upstream, error) {
	if err := c.watch(passage); err != nil {
		return nil, err
	}
	if last := c.forwarding; last != nil {
		if last.address.Scheme == to.Scheme && last.passage.LeadsAs(passage) {
			return last, nil
		}
		last.close()
	}
	next := newUpstream(c, passage, nil)
	if c.forwarding = nil; to.Scheme == "https" {
		if err := next.useTLS(to.Hostname()); err != nil {
			return nil, err
		}
	}
	c.forwarding = next
	return next, nil
}
