package proxy

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
)

// A command may send, close and exit while its server is still busy. Outside, the kernel
// would go on sending. Here the proxy holds those bytes, so it goes on in the kernel's place.

// DeliveryTimeout is how long a connection may make no progress after its run has ended.
const DeliveryTimeout = time.Minute

// End says that the run's processes have ended. It reports the servers that are still
// being dialled, and those that are slow to take the last bytes.
func (s *Session) End(ctx context.Context) {
	const slowAfter = 300 * time.Millisecond
	s.end()
	isSending := func(c *client) bool { return c.permit.Load() != nil && !c.isServerSilent() && c.unsent() > 0 }
	ctx, cancel := context.WithTimeout(ctx, slowAfter)
	defer cancel()
	s.awaitAll(ctx, isSending)
	for _, c := range s.currentClients() {
		c.reportIfSilent()
		if isSending(c) {
			c.permit.Load().report(access.Sending, "the server is slow")
		}
	}
}

// AwaitDelivered returns once the servers have all that an ended run has sent, when they stall, or when ctx ends.
func (s *Session) AwaitDelivered(ctx context.Context) {
	const stallTimeout = 2 * time.Second
	if s.ended.Err() == nil {
		return
	}
	awaitProgress(ctx, stallTimeout, func() (progress uint64, done bool) {
		done = true
		for _, c := range s.currentClients() {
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
	defer c.abort()
	isDelivered := awaitProgress(c.ctx, DeliveryTimeout, func() (progress uint64, done bool) {
		own, upstreams := c.sockets()
		if own != nil {
			progress = own.info().Bytes_acked
		}
		for _, upstream := range upstreams {
			progress += upstream.info().Bytes_acked
		}
		isOpen := func(s *socket) bool { return !s.sentFIN.Load() || s.queued(unix.SIOCOUTQ) > 0 }
		return progress, len(upstreams) > 0 && !slices.ContainsFunc(upstreams, isOpen) && c.IsGone()
	})
	if !isDelivered {
		c.giveUp("the server took nothing for a minute")
		return
	}
	_, upstreams := c.sockets()
	for _, upstream := range upstreams {
		upstream.Close()
	}
}

// giveUp reports what is lost when a client whose program has ended is aborted.
func (c *client) giveUp(why string) {
	if unsent, p := c.unsent(), c.permit.Load(); unsent > 0 && p != nil {
		p.report(access.Undelivered, fmt.Sprintf("it was reset with at least %d bytes unsent, because %s", unsent, why))
	}
}
