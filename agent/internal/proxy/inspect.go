package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

const (
	// An audit must not stall another protocol whose first bytes look like a method.
	auditTimeout = 100 * time.Millisecond
	// Inside TLS the server's greeting cannot be seen, so a silent client may be waiting for one.
	greetingTimeout = time.Second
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
	// certified is when the client was sent the sandbox's certificate.
	certified time.Time
}

func newInspection(c *client, early []byte, up *upstream) *inspection {
	i := &inspection{client: c, upstream: up, near: plain(c.socket), early: bytes.NewReader(early)}
	i.from = newReader(io.MultiReader(i.early, c.socket))
	return i
}

// unread takes all that has been read from the client's stream, but not used.
func (i *inspection) unread() []byte { return takeUnread(i.from, i.early) }

// takeUnread empties a reader's buffer, and the part of its source that is in memory.
func takeUnread(from *bufio.Reader, early *bytes.Reader) []byte {
	unread := make([]byte, from.Buffered()+early.Len())
	n, _ := io.ReadFull(from, unread[:from.Buffered()]) // they are in memory
	_, _ = early.Read(unread[n:])
	return unread
}

// carry serves a connection that has been allowed and dialled. early is what has been read from the client already.
func carry(c *client, early []byte, up *upstream) {
	switch {
	case up.first.socket == nil:
		carryRequests(newInspection(c, early, up))
	case !up.permit.to.IsRead():
		joinPlain(c, early, up)
	default:
		inspect(newInspection(c, early, up))
	}
}

func inspect(i *inspection) {
	permit := i.upstream.permit
	if awaitFirstByte(i.client, i.from, i.upstream.first.socket) && i.from.Buffered() == 0 {
		i.passServersEnd()
		return
	}
	speaks := sniff(i.near, i.from, i.sniffTimeout())
	content := access.Opaque
	switch {
	case speaks == speaksTLS && permit.to.SkipsTLS:
		content = access.OpaqueTLS
	case speaks == speaksTLS:
		err := i.terminate()
		if err == nil {
			inspectInsideTLS(i)
		}
		if !errors.Is(err, errNotForHTTP) {
			return
		}
	case speaks == speaksHTTP:
		serveRequests(i)
		return
	case speaks == speaksNothing:
		i.passClientsEnd()
		return
	}
	i.passUnread(content, speaks == speaksTLS)
}

func inspectInsideTLS(i *inspection) {
	wait := idleTimeout
	if conn, _ := i.near.tls(); conn.ConnectionState().NegotiatedProtocol == "" {
		wait = max(greetingTimeout, i.sniffTimeout())
	}
	_ = i.near.SetReadDeadline(time.Now().Add(wait))
	switch sniff(i.near, i.from, i.sniffTimeout()) {
	case speaksHTTP:
		i.client.session.noteTrust(i.client.subject.Program)
		serveRequests(i)
	case speaksNothing:
		i.reportHangUp()
		i.passClientsEnd()
	default:
		i.passUnread(access.Opaque, false)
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
func carryRequests(i *inspection) {
	_ = i.near.SetReadDeadline(time.Now().Add(idleTimeout))
	speaks := sniff(i.near, i.from, headerTimeout)
	if speaks == speaksTLS && i.upstream.permit.to.IsLocalSite() {
		if i.terminate() != nil {
			return
		}
		_ = i.near.SetReadDeadline(time.Now().Add(idleTimeout))
		speaks = sniff(i.near, i.from, headerTimeout)
	}
	if speaks == speaksHTTP {
		serveRequests(i)
	}
	i.near.Close()
}

func (i *inspection) sniffTimeout() time.Duration {
	if i.upstream.permit.to.Inspection != policy.Enforced {
		return auditTimeout
	}
	return headerTimeout
}

// serveRequests returns when the client's connection has ended.
func serveRequests(i *inspection) {
	start, _ := i.from.Peek(len("PRI "))
	if isHTTP2 := string(start) == "PRI "; isHTTP2 || i.upstream.permit.to.IsLocalSite() {
		serveByHandler(i, isHTTP2)
	} else {
		serveInspectedHTTP1(i)
	}
}

// passUnread carries another protocol than HTTP, if the policy lets it pass. Otherwise it
// says why not, in the way that the client is most likely to show.
func (i *inspection) passUnread(content access.Content, isTLS bool) {
	const why = "its endpoint enforces request rules, and this is not HTTP"
	permit := i.upstream.permit
	if permit.PassUnread(content) {
		tunnel{i.client, permit, i.near, i.upstream.take(), bytes.NewReader(i.unread())}.join()
		return
	}
	permit.refuse(why)
	answer := problem{status: http.StatusForbidden, Code: "unsupported_l7_protocol", Detail: why}.wire()
	if isTLS {
		answer = deniedAlert
	}
	answerAndClose(i.near, answer)
}
