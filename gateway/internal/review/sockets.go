package review

import (
	"path"
	"slices"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const maxSockets = 63

// rememberSockets adds to the host's sockets that a sandbox may reach. With forget, it replaces them.
func (c *change) rememberSockets(more *openshellv1.HostSockets, forget bool) (err error) {
	kept := &openshellv1.HostSockets{}
	if !forget && len(more.GetPaths()) == 0 && !more.GetSshAgent() {
		return nil
	} else if !forget {
		if kept, err = c.tx.Sockets(c.sandbox.ID); err != nil {
			return err
		}
	}
	for _, socket := range more.GetPaths() {
		if err := checkText("the socket's path", socket, maxPathBytes); err != nil {
			return err
		} else if !path.IsAbs(socket) {
			return invalid("the socket %s is not an absolute path", quote(socket))
		}
	}
	kept.Paths = slices.Compact(slices.Sorted(slices.Values(append(kept.Paths, more.GetPaths()...))))
	kept.SshAgent = kept.SshAgent || more.GetSshAgent()
	if len(kept.Paths) > maxSockets {
		return invalid("a sandbox may reach at most %d of the host's sockets; start again with --forget-sockets", maxSockets)
	}
	return c.tx.SaveSockets(c.sandbox.ID, kept)
}
