package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

const (
	// An audit must not stall another protocol whose first bytes look like a method.
	auditPatience = 100 * time.Millisecond
	// Inside TLS the server's greeting cannot be seen, so a silent client may be waiting for one.
	greetingPatience = time.Second
)

// An inspection is a connection whose requests are judged.
type inspection struct {
	client   *client
	upstream *upstream
	// near is the client's side, decrypted, and from reads it.
	near stream
	from *bufio.Reader
	// early is the part of from's source that was read before the inspection began.
	early *bytes.Reader
}

func newInspection(c *client, early []byte, up *upstream) *inspection {
	i := &inspection{client: c, upstream: up, near: plain(c.socket), early: bytes.NewReader(early)}
	i.from = newReader(io.MultiReader(i.early, c.socket))
	return i
}

// unread takes all that has been read from the client's stream, but not used.
func (i *inspection) unread() []byte {
	buffered := make([]byte, i.from.Buffered())
	_, _ = io.ReadFull(i.from, buffered) // they are in memory
	early, _ := io.ReadAll(i.early)
	return append(buffered, early...)
}

// carry serves a connection that has been allowed and dialled. early is what has been read from the client already.
func (s *Server) carry(c *client, early []byte, up *upstream) {
	switch {
	case up.first.socket == nil:
		s.carryRequests(newInspection(c, early, up))
	case up.passage.Inspection == policy.NotInspected:
		joinPlain(c, early, up)
	default:
		s.inspect(newInspection(c, early, up))
	}
}

func (s *Server) inspect(i *inspection) {
	passage := i.upstream.passage
	if awaitFirstWord(i.client, i.from, i.upstream.first.socket) && i.from.Buffered() == 0 {
		i.passServersEnd()
		return
	}
	opens := readOpening(i.near, i.from, i.patience())
	content := sandbox.Opaque
	switch {
	case opens == opensTLS && passage.SkipsTLS:
		content = sandbox.OpaqueTLS
	case opens == opensTLS:
		err := i.terminate()
		if err == nil {
			s.inspectInsideTLS(i)
		}
		if !errors.Is(err, errNotForHTTP) {
			return
		}
	case opens == opensHTTP:
		s.serveRequests(i)
		return
	case opens == opensNothing:
		i.passClientsEnd()
		return
	}
	i.passUnread(content, opens == opensTLS)
}

func (s *Server) inspectInsideTLS(i *inspection) {
	wait := idleTimeout
	if conn, _ := i.near.tls(); conn.ConnectionState().NegotiatedProtocol == "" {
		wait = max(greetingPatience, i.patience())
	}
	_ = i.near.SetReadDeadline(time.Now().Add(wait))
	switch readOpening(i.near, i.from, i.patience()) {
	case opensHTTP:
		s.serveRequests(i)
	case opensNothing:
		i.passClientsEnd()
	default:
		i.passUnread(sandbox.Opaque, false)
	}
}

// passServersEnd serves a connection whose server has ended it before the client's first byte.
func (i *inspection) passServersEnd() {
	far := i.upstream.take()
	passEnd(i.client.ctx, i.near, far, copyStream(i.near, far))
	closeBoth(i.client.ctx, i.near.socket, far.socket)
}

// passClientsEnd serves a connection whose client has ended it before its first byte.
func (i *inspection) passClientsEnd() {
	_, err := i.from.Peek(1)
	passEnd(i.client.ctx, i.upstream.first, i.near, err)
	i.passServersEnd()
}

// carryRequests is carry where nothing has been dialled: for a local site, and for plain HTTP through the upstream proxy.
func (s *Server) carryRequests(i *inspection) {
	_ = i.near.SetReadDeadline(time.Now().Add(idleTimeout))
	opens := readOpening(i.near, i.from, headerTimeout)
	if opens == opensTLS && i.upstream.passage.IsLocal() {
		if i.terminate() != nil {
			return
		}
		_ = i.near.SetReadDeadline(time.Now().Add(idleTimeout))
		opens = readOpening(i.near, i.from, headerTimeout)
	}
	if opens == opensHTTP {
		s.serveRequests(i)
	}
	i.near.Close()
}

func (i *inspection) patience() time.Duration {
	if i.upstream.passage.Inspection == policy.Audited {
		return auditPatience
	}
	return headerTimeout
}

// serveRequests returns when the client's connection has ended.
func (s *Server) serveRequests(i *inspection) {
	start, _ := i.from.Peek(len("PRI "))
	if isHTTP2 := string(start) == "PRI "; isHTTP2 || i.upstream.passage.IsLocal() {
		s.serveByHandler(i, isHTTP2)
	} else {
		s.serveInspectedHTTP1(i)
	}
}

// passUnread carries another protocol than HTTP, if the policy lets it pass. Otherwise it
// says why not, in the way that the client is most likely to show.
func (i *inspection) passUnread(content sandbox.Content, speaksTLS bool) {
	const why = "its endpoint enforces request rules, and this is not HTTP"
	passage := i.upstream.passage
	if passage.PassUnread(content) {
		tunnel{i.client, passage, i.near, i.upstream.take(), bytes.NewReader(i.unread())}.join()
		return
	}
	passage.Refuse(why)
	answer := problem{status: http.StatusForbidden, Error: "unsupported_l7_protocol", Detail: why}.wire()
	if speaksTLS {
		answer = deniedAlert
	}
	sayLast(i.near, answer)
}

// checkAuthority refuses a request that names another host than its connection was granted for, or with
// checksPort another port.
func checkAuthority(passage *sandbox.Passage, authority string, checksPort bool) *problem {
	const why = "its Host header names another host or port" // which is not quoted: headers are never kept
	if authority == "" || passage.Host == policy.Localhost {
		return nil
	}
	host, err := policy.NormalizeHost(authority)
	port := passage.Port
	if at := strings.LastIndex(authority, ":"); at > strings.LastIndex(authority, "]") {
		host, port, err = policy.SplitHostPort(authority)
	}
	if err == nil && host == passage.Host && (port == passage.Port || !checksPort) {
		return nil
	}
	passage.Refuse(why)
	return new(mismatch(passage, why))
}
