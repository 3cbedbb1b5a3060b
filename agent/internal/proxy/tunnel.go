package proxy

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/sni"
)

// A tunnel is a client and its server, whose bytes are copied unchanged.
type tunnel struct {
	*client
	permit    *permit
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
	if violation, ok := errors.AsType[*sni.Violation](err); ok {
		refusing.Lock()
		t.permit.refuse(violation.Error())
		t.far.socket.reset()
		_ = t.near.SetDeadline(time.Now().Add(time.Second))
		<-answered
		answerAndClose(t.near, mismatchAnswer(violation, t.permit))
		return
	}
	passEnd(t.ctx, t.far, t.near, err)
	<-answered
	closeBoth(t.ctx, t.near.socket, t.far.socket)
}

// sendAll copies the client's bytes to the server, and holds it to the name that was granted.
func (t tunnel) sendAll() error {
	if t.permit.to.IsByName() {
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
	direct, to := t.session.Direct, t.permit.to
	if !t.synthetic.IsValid() || !direct.MayGoDirect(t.subject, t.synthetic, to) {
		return sni.Pass(t.far, sent, to.Host)
	}
	first := &recorder{from: sent}
	err := sni.Pass(t.far, first, to.Host)
	if err == nil && len(first.reads) > 0 {
		direct.Offer(t.subject, t.synthetic, to, first.reads)
	}
	return err
}

// A recorder keeps a stream's first bytes, each read by itself.
type recorder struct {
	from  io.Reader
	reads [][]byte
	size  int
}

func (r *recorder) Read(p []byte) (int, error) {
	const maxBytes = 4 << 10
	n, err := r.from.Read(p)
	if kept := min(n, maxBytes-r.size); kept > 0 {
		r.reads, r.size = append(r.reads, bytes.Clone(p[:kept])), r.size+kept
	}
	return n, err
}

// joinPlain joins a client to the server that has been dialled for it. early has been read from the client already.
func joinPlain(c *client, early []byte, up *upstream) {
	tunnel{c, up.permit, plain(c.socket), up.take(), bytes.NewReader(early)}.join()
}
