package proxy

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
)

// relay serves a captured socket. Its connect succeeds only once the server has answered.
func relay(c *client, connect PendingConnect, synthetic netip.AddrPort) {
	c.synthetic = synthetic
	complete := func() bool {
		if c.socket != nil {
			return true
		}
		conn := connect.Complete(c.ctx)
		if conn == nil {
			c.abort()
			return false
		}
		c.adopt(conn)
		return true
	}
	// A person may take longer to decide than a program gives its connect.
	c.beforeWait = func() { complete() }
	p, err := c.authorize(c.ctx, synthetic.Addr().String(), synthetic.Port(), access.Socket)
	c.beforeWait = nil
	if err != nil {
		connect.Fail(asConnectError(err))
		return
	}
	defer p.Close()
	up := newUpstream(p)
	if err := up.dialFirst(connect.Abandoned()); err != nil {
		connect.Fail(asConnectError(err))
	} else if complete() {
		carry(c, nil, up)
	}
}

// asConnectError makes a denial, and a connection that was revoked meanwhile, look like a closed port.
func asConnectError(err error) error {
	if _, isDenied := errors.AsType[*access.Error](err); isDenied || errors.Is(err, errAborted) {
		return unix.ECONNREFUSED
	}
	return err
}
