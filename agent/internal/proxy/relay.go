package proxy

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/agent/internal/sandbox"
)

// A tunnel is a client and its server, whose bytes are copied unchanged.
type tunnel struct {
	*client
	passage   *sandbox.Passage
	near, far stream
	// unread gives what has been read from the client already.
	unread *bytes.Reader
}

// join copies both ways until both sides are done, and closes them.
func (t tunnel) join() {
	answered := make(chan struct{})
	var refusing sync.Mutex
	go func() {
		defer close(answered)
		err := copyStream(t.near, t.far)
		if refusing.TryLock() {
			passEnd(t.ctx, t.near, t.far, err)
			refusing.Unlock()
		}
	}()
	err := t.sendAll()
	if violation, ok := errors.AsType[*guard.Violation](err); ok {
		refusing.Lock()
		t.passage.Refuse(violation.Error())
		t.far.socket.reset()
		_ = t.near.SetDeadline(time.Now().Add(time.Second))
		<-answered
		sayLast(t.near, mismatchAnswer(violation, t.passage))
		return
	}
	passEnd(t.ctx, t.far, t.near, err)
	<-answered
	closeBoth(t.ctx, t.near.socket, t.far.socket)
}

// sendAll copies the client's bytes to the server, and holds it to the name that was granted.
func (t tunnel) sendAll() error {
	if t.passage.ByName() {
		if err := t.holdToName(io.MultiReader(t.unread, t.near.Conn)); err != nil {
			return err
		}
	}
	if _, err := t.unread.WriteTo(t.far); err != nil {
		return err
	}
	return copyStream(t.far, t.near)
}

// holdToName passes on a client's bytes for as long as they could name another host.
func (t tunnel) holdToName(sent io.Reader) error {
	if !t.passage.MayGoDirect() {
		return guard.Pass(t.far, sent, t.passage.Host)
	}
	w := &witness{from: sent, client: t.near.socket}
	err := guard.Pass(t.far, w, t.passage.Host)
	if err == nil {
		w.testify(t.server.registry.Hooks, t.passage, t.far.socket)
	}
	return err
}

// joinPlain joins a client to the server that has been dialled for it. early has been read from the client already.
func joinPlain(c *client, early []byte, up *upstream) {
	tunnel{c, up.passage, plain(c.socket), up.take(), bytes.NewReader(early)}.join()
}
