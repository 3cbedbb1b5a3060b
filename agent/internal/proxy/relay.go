package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/agent/internal/sandbox"
)

// relay serves a captured socket. Its connect has succeeded, so a reset is the only way to refuse it.
func (s *Server) relay(c *client) {
	defer c.abort()
	to := c.caller.Destination()
	passage, err := c.caller.Admit(c.ctx, to.Addr().String(), to.Port(), advisor.Socket)
	if err != nil {
		return
	}
	defer passage.Close()
	if server, err := c.dial(passage); err == nil {
		s.carry(c, nil, server, passage)
	}
}

// progress is how far a connection has come before it is joined.
type progress struct {
	// early has been read from the client, and its first sent bytes have reached the server.
	early []byte
	sent  int
	// guarded means that the client can name no other host any more.
	guarded bool
	// owed has been read from the server, and has not reached the client.
	owed []byte
}

// A resumed writer drops the bytes that its server has had already.
type resumed struct {
	server *net.TCPConn
	had    int
}

func (r *resumed) Write(p []byte) (n int, err error) {
	skipped := min(r.had, len(p))
	if r.had -= skipped; skipped < len(p) {
		n, err = r.server.Write(p[skipped:])
	}
	return skipped + n, err
}

// join copies both ways until both sides are done, and closes them.
func (s *Server) join(c *client, before progress, server *net.TCPConn, passage *sandbox.Passage) {
	defer c.Close()
	defer server.Close()
	defer context.AfterFunc(c.ctx, func() { reset(server) })()
	answered := make(chan struct{})
	var refusing sync.Mutex
	go func() {
		defer close(answered)
		_, err := bytes.NewReader(before.owed).WriteTo(c.TCPConn)
		if err == nil {
			err = pump(c.TCPConn, server)
		}
		if refusing.TryLock() {
			conclude(err, c.TCPConn)
			refusing.Unlock()
		}
	}()

	unread, to := bytes.NewReader(before.early), &resumed{server, before.sent}
	var err error
	if !before.guarded && passage.ByName() {
		err = s.holdToName(io.MultiReader(unread, struct{ io.Reader }{c}), c, to, passage)
	}
	if violation, ok := errors.AsType[*guard.Violation](err); ok {
		refusing.Lock()
		passage.Refuse(violation.Error())
		reset(server)
		_ = c.SetDeadline(time.Now().Add(time.Second))
		<-answered
		sayLast(c, mismatchAnswer(violation, passage))
		return
	}
	if err == nil {
		_, err = unread.WriteTo(to)
	}
	if err == nil {
		err = pump(server, c.TCPConn)
	}
	conclude(err, server)
	<-answered
}

// holdToName passes on a client's bytes for as long as they could name another host.
func (s *Server) holdToName(sent io.Reader, c *client, to *resumed, passage *sandbox.Passage) error {
	if !passage.MayGoDirect() {
		return guard.Pass(to, sent, passage.Host)
	}
	w := &witness{from: sent, client: c.TCPConn}
	err := guard.Pass(to, w, passage.Host)
	if err == nil {
		w.testify(s.registry.Hooks, passage, to.server)
	}
	return err
}

// sayLast sends an answer, and reads on for a moment: to close over unread bytes would send a reset in its place.
func sayLast(to halfCloser, answer []byte) {
	_ = to.SetDeadline(time.Now().Add(time.Second))
	_, _ = to.Write(answer)
	_ = to.CloseWrite()
	_, _ = io.Copy(io.Discard, to)
}

// conclude tells the receiver how a copy to it ended. After a failed write there is
// nothing to tell, and what the receiver said last is still to be read.
func conclude(outcome error, receiver *net.TCPConn) {
	if failure, ok := errors.AsType[*net.OpError](outcome); ok && failure.Op == "read" {
		reset(receiver)
	} else {
		_ = receiver.CloseWrite()
	}
}
