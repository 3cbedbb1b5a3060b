// Package localauth decides who may call a local daemon. It is not part of the module's Go API.
package localauth

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"slices"
	"strconv"

	"github.com/openshell/openshell/internal/peer"
)

// Group is the group whose members may use the local daemons.
const Group = "openshell"

// Checker says who may use a local daemon: root, the members of [Group], the
// daemon's own user, and Starter. Nobody may from inside a sandbox.
type Checker struct {
	// Starter is the user whose sudo started the daemon.
	Starter uint32
}

// Admit returns why a peer is refused, or nil.
func (c Checker) Admit(p peer.Peer) error {
	if !p.OnHost {
		return errors.New("a sandbox may not call the daemon")
	}
	if p.UID == 0 || p.UID == c.Starter || int(p.UID) == os.Geteuid() {
		return nil
	}
	if group, err := user.LookupGroup(Group); err == nil {
		isGroup := func(gid uint32) bool { return strconv.Itoa(int(gid)) == group.Gid }
		if isGroup(p.GID) || slices.ContainsFunc(p.Groups, isGroup) {
			return nil
		}
	}
	return fmt.Errorf("%s may not use this daemon; use sudo, or join the group %q", p.Name(), Group)
}
