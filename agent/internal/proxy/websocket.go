package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/gobwas/ws"

	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/policy"
)

// maxSubscriptions bounds the distinct GraphQL subscriptions of one WebSocket.
const maxSubscriptions = 1000

// A webSocket judges each message of a client, and passes its frames on as they were sent.
// The server's are not judged. They are told apart only so that an answer of the proxy's can go between them.
type webSocket struct {
	*http1Conn
	permit  *permit
	far     stream
	upgrade l7.Request
	// exchange is the upgrade's, or nil if no secret is bound to the host.
	exchange *secrets.Exchange
	// subscriptions stay open, so that a policy that denies one cuts the connection.
	subscriptions map[string]*access.RequestPermit

	// sending is held while a message is written to the client. toClient discards once that has been sent a close.
	sending  sync.Mutex
	toClient io.Writer
}

// A closure is the end of a WebSocket that the proxy has decided on.
type closure struct {
	code   ws.StatusCode
	reason string
}

func (c *closure) Error() string { return c.reason }

// serveWebSocket returns when the connection has ended. early has been read from the server already.
func (h *http1Conn) serveWebSocket(permit *permit, upgrade l7.Request, x *secrets.Exchange, early []byte) {
	w := &webSocket{http1Conn: h, permit: permit, far: h.origin.far, upgrade: upgrade, exchange: x, toClient: h.near}
	w.subscriptions = map[string]*access.RequestPermit{}
	defer func() {
		for _, subscription := range w.subscriptions {
			subscription.Close()
		}
	}()
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		w.copyServer(newReader(io.MultiReader(bytes.NewReader(early), w.far)))
	}()
	var err error
	for err == nil {
		err = w.passMessage()
	}
	if closure, ok := errors.AsType[*closure](err); ok {
		w.close(closure)
	} else {
		passEnd(h.client.ctx, w.far, h.near, err)
	}
	<-answered
	closeBoth(h.client.ctx, h.near.socket, w.far.socket)
}

func (w *webSocket) copyServer(from *bufio.Reader) {
	for {
		_, err := from.Peek(1)
		w.sending.Lock()
		if err == nil && w.exchange != nil {
			err = scrubMessage(w.toClient, from, w.exchange)
		} else if err == nil {
			err = copyMessage(w.toClient, from, nil)
		}
		if err != nil && w.toClient != io.Discard {
			if rest, _ := from.Peek(from.Buffered()); w.exchange == nil {
				_, _ = w.toClient.Write(rest) // a header that broke off is the client's to judge
			}
			passEnd(w.client.ctx, w.near, w.far, err)
		}
		w.sending.Unlock()
		if err != nil {
			return
		}
	}
}

// passMessage passes on the client's next message or control frame, or refuses it.
func (w *webSocket) passMessage() error {
	first, _, err := peekFrame(w.from)
	if err == nil {
		err = w.checkFrame(first, false)
	}
	if err != nil {
		return err
	}
	if first.OpCode.IsControl() {
		return copyMessage(w.far, w.from, w.checkFrame)
	}
	body := &frameBody{reservation{client: w.client}, w}
	defer body.release()
	message := w.upgrade
	message.Transport, message.Body = policy.WebSocketMessage, body
	allowed, err := w.permit.authorizeRequest(w.client.ctx, message, nil, w.client.abort)
	if refusal, ok := errors.AsType[*problem](err); ok {
		return w.refuse(refusal)
	} else if err != nil {
		return err
	}
	switch {
	case allowed.Subscription == "" || w.subscriptions[allowed.Subscription] != nil:
		defer allowed.Close()
	case len(w.subscriptions) == maxSubscriptions:
		allowed.Close()
		return w.violation(ws.StatusPolicyViolation, "it has too many different subscriptions")
	default:
		w.subscriptions[allowed.Subscription] = allowed
	}
	if w.exchange != nil && first.OpCode == ws.OpText && w.exchange.RewritesMessages() {
		return w.passWithSecrets(body)
	}
	return copyMessage(w.far, w.from, w.checkFrame)
}

// passWithSecrets sends a message anew if it has a placeholder, and otherwise as it came.
func (w *webSocket) passWithSecrets(body *frameBody) error {
	text, err := body.Read(secrets.MaxRewrittenBytes)
	if err != nil {
		return copyMessage(w.far, w.from, w.checkFrame)
	}
	text, used, err := w.exchange.PutInMessage(w.client.ctx, text)
	if err != nil {
		w.permit.refuse("its secret cannot be used: " + err.Error())
		return &closure{ws.StatusPolicyViolation, hintDenied}
	}
	if len(used) == 0 {
		return copyMessage(w.far, w.from, w.checkFrame)
	}
	if err := copyMessage(io.Discard, w.from, w.checkFrame); err != nil {
		return err
	}
	w.permit.noteUse(used)
	_, err = w.far.Write(ws.MustCompileFrame(ws.MaskFrame(ws.NewTextFrame(text))))
	return err
}

// checkFrame refuses a frame of the client's that breaks RFC 6455, as a server might take it for a message.
func (w *webSocket) checkFrame(header ws.Header, isInMessage bool) error {
	if err := ws.CheckHeader(header, stateOf(isInMessage)); err != nil {
		return w.violation(ws.StatusProtocolError, "it broke the WebSocket protocol: "+err.Error())
	}
	return nil
}

func stateOf(isInMessage bool) ws.State {
	if isInMessage {
		return ws.StateServerSide | ws.StateExtended | ws.StateFragmented
	}
	return ws.StateServerSide | ws.StateExtended
}

func (w *webSocket) violation(code ws.StatusCode, why string) error {
	w.permit.refuse(why)
	return &closure{code, why}
}

// refuse ends just one operation if that has an id, and else the connection.
func (w *webSocket) refuse(p *problem) error {
	var answer []byte
	if p.message != nil {
		answer = p.message.AnswerFrame(p.refusal())
	}
	switch {
	case p.message != nil && p.message.IsTooLarge:
		return &closure{ws.StatusMessageTooBig, p.Reason}
	case answer == nil && p.hint != "":
		return &closure{ws.StatusPolicyViolation, p.hint}
	case answer == nil:
		return &closure{ws.StatusPolicyViolation, p.Reason}
	}
	if err := copyMessage(io.Discard, w.from, w.checkFrame); err != nil {
		return err
	}
	w.sending.Lock()
	defer w.sending.Unlock()
	_, err := w.toClient.Write(ws.MustCompileFrame(ws.NewTextFrame(answer)))
	return err
}

// close tells both sides why the connection ends. What the client has sent before still reaches the server.
func (w *webSocket) close(c *closure) {
	const maxReasonBytes = 123
	reason := strings.ToValidUTF8(c.reason[:min(len(c.reason), maxReasonBytes)], "")
	frame := ws.NewCloseFrame(ws.NewCloseFrameBody(c.code, reason))
	deadline := time.Now().Add(time.Second)
	_ = w.far.SetDeadline(deadline)
	_ = w.near.SetDeadline(deadline)
	w.sending.Lock()
	w.toClient = io.Discard
	w.sending.Unlock()
	_, _ = w.far.Write(ws.MustCompileFrame(ws.MaskFrame(frame))) // it ends either way
	_ = w.far.CloseWrite()
	answerAndClose(w.near, ws.MustCompileFrame(frame))
}
