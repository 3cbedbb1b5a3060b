package proxy

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/sandbox"
)

// A command may send, close and exit while its server is still busy. Outside, the kernel
// would go on sending. Here the proxy holds those bytes, so it goes on in the kernel's place.

// unsent returns how many of the client's bytes wait in the proxy's sockets.
func (c *client) unsent() (bytes int) {
	own, upstreams := c.sockets()
	if own != nil {
		bytes = own.queued(unix.SIOCINQ)
	}
	for _, upstream := range upstreams {
		bytes += upstream.queued(unix.SIOCOUTQNSD)
	}
	return bytes
}

// deliverRest is called when the client's run has ended. It ends the client once the
// servers have all that it sent, or when no byte has moved for a long time.
func (c *client) deliverRest() {
	c.server.delivering.Store(c, true)
	defer c.server.delivering.Delete(c)
	delivered := awaitProgress(c.ctx, sandbox.DeliveryTimeout, func() (progress uint64, done bool) {
		own, upstreams := c.sockets()
		if own != nil {
			progress = own.info().Bytes_acked
		}
		for _, upstream := range upstreams {
			progress += upstream.info().Bytes_acked
		}
		isOpen := func(s *socket) bool { return !s.sentFIN.Load() || s.queued(unix.SIOCOUTQ) > 0 }
		return progress, len(upstreams) > 0 && !slices.ContainsFunc(upstreams, isOpen) && c.isGone()
	})
	if !delivered {
		c.giveUp("the server took nothing for a minute")
		return
	}
	_, upstreams := c.sockets()
	for _, upstream := range upstreams {
		upstream.Close()
	}
	c.abort()
}

// stopForAgent aborts the client because the agent stops.
func (c *client) stopForAgent() {
	if c.caller.Run.Ended().Err() == nil {
		c.abort() // its program sees that
		return
	}
	c.giveUp("the daemon was stopped")
}

// giveUp aborts a client whose program has ended, and reports what is lost with it.
func (c *client) giveUp(why string) {
	if unsent, passage := c.unsent(), c.passage.Load(); unsent > 0 && passage != nil {
		passage.Undelivered(unsent, why)
	}
	c.abort()
}

// AwaitDeliveries returns once no connection of an ended run has bytes to send, or when ctx ends.
func (s *Server) AwaitDeliveries(ctx context.Context) {
	const stallTimeout = 2 * time.Second
	awaitProgress(ctx, stallTimeout, func() (progress uint64, done bool) {
		done = true
		for key := range s.delivering.Range {
			c := key.(*client)
			_, upstreams := c.sockets()
			for _, upstream := range upstreams {
				progress += upstream.info().Bytes_acked
				done = done && upstream.queued(unix.SIOCOUTQ) == 0
			}
			done = done && c.unsent() == 0
		}
		return progress, done
	})
}
