package present

import (
	"strings"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Sockets lists the Unix sockets of its host that a sandbox may reach.
func Sockets(sockets *openshellv1.HostSockets) string {
	if sockets.GetSshAgent() {
		return strings.Join(append([]string{"the ssh agent"}, sockets.GetPaths()...), ", ")
	}
	return strings.Join(sockets.GetPaths(), ", ")
}
