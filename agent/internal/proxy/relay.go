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

// join copies both ways until both sides are done, and closes them. early is what
// has been read from the client already.
func (s *Server) join(c *client, early []byte, server *net.TCPConn, passage *sandbox.Passage) {
	defer c.Close()
	defer server.Close()
	defer context.AfterFunc(c.ctx, func() { reset(server) })()
	answered := make(chan struct{})
	var refusing sync.Mutex
	go func() {
		defer close(answered)
		err := pump(c.TCPConn, server)
		if refusing.TryLock() {
			conclude(err, c.TCPConn)
			refusing.Unlock()
		}
	}()

	unread := bytes.NewReader(early)
	err := s.holdToName(io.MultiReader(unread, struct{ io.Reader }{c}), c, server, passage)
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
		_, err = unread.WriteTo(server)
	}
	if err == nil {
		err = pump(server, c.TCPConn)
	}
	conclude(err, server)
	<-answered
}

// holdToName passes on a client's bytes for as long as they could name another host.
func (s *Server) holdToName(sent io.Reader, c *client, server *net.TCPConn, passage *sandbox.Passage) error {
	if !passage.ByName() {
		return nil
	}
	if !passage.MayGoDirect() {
		return guard.Pass(server, sent, passage.Host)
	}
	w := &witness{from: sent, client: c.TCPConn}
	err := guard.Pass(server, w, passage.Host)
	if err == nil {
		w.testify(s.registry.Hooks, passage, server)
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
