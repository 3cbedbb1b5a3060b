package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

const (
	// An audit must not stall another protocol whose first bytes look like a method.
	auditPatience = 100 * time.Millisecond
	// Inside TLS the server's greeting cannot be seen, so a silent client may be waiting for one.
	greetingPatience = time.Second
)

// An inspection is a connection whose requests are judged. As a net.Conn it is the client's side, decrypted.
type inspection struct {
	net.Conn
	from     *bufio.Reader
	client   *client
	passage  *sandbox.Passage
	upstream *upstream
}

func (i *inspection) Read(p []byte) (int, error) { return i.from.Read(p) }

// CloseWrite lets net/http deliver a refusal to a client that is still sending.
func (i *inspection) CloseWrite() error { return i.Conn.(halfCloser).CloseWrite() }

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// carry serves a connection that has been allowed and dialled, and closes both ends.
// early is what has been read from the client already.
func (s *Server) carry(c *client, early []byte, server *net.TCPConn, passage *sandbox.Passage) {
	if server == nil {
		s.carryRequests(c, early, passage)
		return
	} else if passage.Inspection == policy.NotInspected {
		s.join(c, progress{early: early}, server, passage)
		return
	}
	defer c.Close()
	defer server.Close()
	unread := bytes.NewReader(early)
	i := &inspection{Conn: c, from: bufio.NewReader(io.MultiReader(unread, c)), client: c, passage: passage}
	if awaitFirstWord(c, i.from, server) && i.from.Buffered() == 0 {
		return
	}
	opens := readOpening(c, i.from, i.patience())
	held, _ := i.from.Peek(i.from.Buffered())
	early = append(bytes.Clone(held), early[len(early)-unread.Len():]...)
	i.upstream = newUpstream(c, passage, server)
	defer i.upstream.close()

	content := sandbox.Opaque
	switch {
	case opens == opensTLS && passage.SkipsTLS:
		content = sandbox.OpaqueTLS
	case opens == opensTLS:
		var err error
		if early, err = i.terminate(early); err == nil {
			s.serveInsideTLS(i)
		}
		if !errors.Is(err, errNotForHTTP) {
			return
		}
	case opens == opensHTTP:
		s.serveRequests(i)
		return
	case opens == opensNothing:
		return
	}
	if passage.PassUnread(content) {
		s.join(c, progress{early: early}, server, passage)
	} else {
		i.refuse(opens == opensTLS)
	}
}

// carryRequests is carry where nothing has been dialled: for a local site, and for plain HTTP through the upstream proxy.
func (s *Server) carryRequests(c *client, early []byte, passage *sandbox.Passage) {
	defer c.Close()
	unread := bytes.NewReader(early)
	i := &inspection{Conn: c, from: bufio.NewReader(io.MultiReader(unread, c)), client: c, passage: passage, upstream: newUpstream(c, passage, nil)}
	defer i.upstream.close()
	_ = c.SetReadDeadline(time.Now().Add(idleTimeout))
	opens := readOpening(c, i.from, headerTimeout)
	if opens == opensTLS && passage.IsLocal() {
		held, _ := i.from.Peek(i.from.Buffered())
		if _, err := i.terminate(append(bytes.Clone(held), early[len(early)-unread.Len():]...)); err != nil {
			return
		}
		_ = i.SetReadDeadline(time.Now().Add(idleTimeout))
		opens = readOpening(i, i.from, headerTimeout)
	}
	if opens == opensHTTP {
		s.serveRequests(i)
	}
}

func (i *inspection) patience() time.Duration {
	if i.passage.Inspection == policy.Audited {
		return auditPatience
	}
	return headerTimeout
}

func (s *Server) serveRequests(i *inspection) {
	s.inspections.add(i)
	<-i.client.ctx.Done()
}

func (s *Server) serveInsideTLS(i *inspection) {
	wait := idleTimeout
	if i.Conn.(*tls.Conn).ConnectionState().NegotiatedProtocol == "" {
		wait = max(greetingPatience, i.patience())
	}
	_ = i.SetReadDeadline(time.Now().Add(wait))
	switch opens := readOpening(i, i.from, i.patience()); {
	case opens == opensHTTP:
		s.serveRequests(i)
	case opens == opensNothing:
	case i.passage.PassUnread(sandbox.Opaque):
		i.bridge()
	default:
		i.refuse(false)
	}
}

// refuse says why, in the way that a client is most likely to show.
func (i *inspection) refuse(asAlert bool) {
	const why = "its endpoint enforces request rules, and this is not HTTP"
	i.passage.Refuse(why)
	answer := problem{status: http.StatusForbidden, Error: "unsupported_l7_protocol", Detail: why}.wire()
	if asAlert {
		answer = deniedAlert
	}
	sayLast(i, answer)
}

// bridge carries another protocol than HTTP between the two TLS connections of an audit.
func (i *inspection) bridge() {
	plain, err := i.upstream.dial(i.client.ctx, "", "")
	if err != nil {
		return
	}
	server := tls.Client(plain, i.upstream.tls)
	defer server.Close()
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		if pour(i, server) != nil {
			i.client.abort()
		}
		_ = i.CloseWrite()
	}()
	if i.passage.ByName() {
		err = guard.Pass(server, i, i.passage.Host)
	}
	if violation, ok := errors.AsType[*guard.Violation](err); ok {
		i.passage.Refuse(violation.Error())
	}
	if err != nil || pour(server, i) != nil {
		i.client.abort()
	}
	_ = server.CloseWrite()
	<-answered
}

// handleInspected serves one request inside a tunnel or on a captured socket.
func (s *Server) handleInspected(response http.ResponseWriter, request *http.Request, i *inspection) {
	if why := i.mismatch(request.Host); why != "" {
		i.passage.Refuse(why)
		writeProblem(response, request, mismatch(i.passage, why))
		return
	}
	request.Host = cmp.Or(request.Host, i.upstream.address.Host)
	s.pass(response, request, i.client, i.passage, i.upstream)
}

func (i *inspection) mismatch(authority string) string {
	if authority == "" || i.passage.Host == policy.Localhost {
		return ""
	}
	host, err := policy.NormalizeHost(authority)
	port := i.passage.Port
	if at := strings.LastIndex(authority, ":"); at > strings.LastIndex(authority, "]") {
		host, port, err = policy.SplitHostPort(authority)
	}
	if err != nil || host != i.passage.Host || port != i.passage.Port {
		return "its Host header names another host or port" // which is not quoted: headers are never kept
	}
	return ""
}
