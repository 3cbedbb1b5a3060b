package workload

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/caller"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/peer"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// TryFiles finds out what a caller's run would get of its home folder, by mounting a private copy on trial.
func (m *Manager) TryFiles(from peer.Peer, home string) []*agentv1.Protection {
	inherited, err := caller.Inspect(from, m.env.layout.hierarchy)
	if err != nil {
		return fileProtections(nil, m.env.views.NoOpens, err)
	}
	defer inherited.Close()
	viewer := identity.Viewer{User: syscall.Credential{Uid: from.UID, Gid: from.GID, Groups: from.Groups}}
	if inherited.HasOwnRoot {
		viewer.RootOf = &inherited.Process
	}
	return append(tryFiles(m.env.Instance, viewer, inherited.View, home), nestingProtection(obstacleFor(inherited)))
}

// ProbeFiles is like [Manager.TryFiles] for this process, which must be root.
func ProbeFiles(inst instance.Instance, home string) []*agentv1.Protection {
	namespace, namespaceErr := os.Open("/proc/self/ns/mnt")
	root, rootErr := os.OpenFile("/", unix.O_PATH|unix.O_DIRECTORY, 0)
	table, tableErr := os.Open("/proc/self/mountinfo")
	view := confine.View{Namespace: namespace, Root: root, Table: table}
	defer view.Close()
	if err := errors.Join(namespaceErr, rootErr, tableErr); err != nil {
		return fileProtections(nil, nil, err)
	}
	obstacle := cmp.Or(confine.CallersObstacle(view, confine.Inherited{}), confine.HostObstacle(sysctls))
	return append(tryFiles(inst, identity.Viewer{}, view, home), nestingProtection(obstacle))
}

func tryFiles(inst instance.Instance, viewer identity.Viewer, view confine.View, home string) []*agentv1.Protection {
	setup := fileview.Setup{Viewer: viewer, Surveyor: viewer, Caller: view}
	if strings.HasPrefix(home, "/") {
		setup.Home = home
	}
	return fileProtections(fileview.Try(inst.Data, setup))
}

func fileProtections(warnings []string, noOpens, err error) []*agentv1.Protection {
	copied := &agentv1.Protection{Name: "private copy", Active: true, Detail: "overlayfs on the home folder, /tmp and /var/tmp"}
	if err != nil {
		warnings = append(warnings, "no run can start: "+err.Error())
	}
	if len(warnings) > 0 {
		copied.Active, copied.Detail = false, strings.Join(warnings, "; ")
		copied.Remedy = "keep those folders and the daemon's data on a local file system such as ext4, XFS or Btrfs, and load the overlay module"
	}
	opens := &agentv1.Protection{Name: "proposals for hidden files", Active: true, Detail: "fanotify"}
	if noOpens != nil {
		opens.Active, opens.Detail = false, "secrets are hidden, but to open one is no denial"
		opens.Remedy = fmt.Sprintf("use a kernel with CONFIG_FANOTIFY_ACCESS_PERMISSIONS (%v)", noOpens)
	}
	return []*agentv1.Protection{copied, opens}
}
