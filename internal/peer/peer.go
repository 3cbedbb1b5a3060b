package peer

import (
	"errors"
	"fmt"
	"net"
	"os/user"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/instance"
)

// Peer is the process that connected to a Unix socket, as it was then.
type Peer struct {
	Process
	UID, GID uint32
	Groups   []uint32
	// OnHost is true only if the process is known to be outside every sandbox.
	OnHost bool
}

// Of identifies the other end of a connection.
func Of(conn *net.UnixConn) (Peer, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return Peer{}, err
	}
	var p Peer
	controlErr := raw.Control(func(fd uintptr) { p, err = ofSocket(int(fd)) })
	if err = errors.Join(controlErr, err); err != nil {
		return Peer{}, fmt.Errorf("read peer credentials: %w", err)
	}
	return p, nil
}

func ofSocket(fd int) (Peer, error) {
	creds, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return Peer{}, err
	}
	groups, err := groupsOf(fd)
	if err != nil {
		return Peer{}, err
	}
	p := Peer{Process: Process{PID: int(creds.Pid)}, UID: creds.Uid, GID: creds.Gid, Groups: groups}
	if dir, startTime, err := openProcess(p.PID); err == nil {
		defer dir.Close()
		p.StartTime = startTime
		p.OnHost = isOutsideSandboxes(dir) && stillRuns(fd)
	}
	return p, nil
}

// isOutsideSandboxes reports whether a process is in no run and no attached workload, of any instance.
func isOutsideSandboxes(process ProcDir) bool {
	cgroups, err := process.ReadFile("cgroup")
	if err != nil {
		return false
	}
	path := cgroup.Group("/").Named([]byte(cgroups))
	return !instance.OwnsCgroup(string(path)) && !isAttached([]byte(cgroups))
}

var cgroupRoot = sync.OnceValues(cgroup.Root)

// isAttached looks for the mark of an attached workload, given the text of a /proc/PID/cgroup.
// Where no cgroup2 mount can be written, no agent has attached anything.
func isAttached(cgroups []byte) bool {
	root, err := cgroupRoot()
	return err == nil && root.Named(cgroups).IsAttached()
}

func groupsOf(fd int) ([]uint32, error) {
	for groups := make([]uint32, 64); ; {
		size := uint32(4 * len(groups))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		switch errno {
		case 0:
			return groups[:size/4], nil
		case unix.ERANGE:
			groups = make([]uint32, size/4)
		default:
			return nil, errno
		}
	}
}

// stillRuns rules out that the peer's pid has passed to another process. Before
// Linux 6.5 there is no way to ask.
func stillRuns(fd int) bool {
	pidfd, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEERPIDFD)
	if err != nil {
		return errors.Is(err, unix.ENOPROTOOPT)
	}
	defer unix.Close(pidfd)
	err = unix.PidfdSendSignal(pidfd, 0, nil, 0)
	return err == nil || errors.Is(err, unix.EPERM)
}

// Name returns the peer's user name, or its uid if it has none.
func (p Peer) Name() string {
	uid := strconv.Itoa(int(p.UID))
	if account, err := user.LookupId(uid); err == nil {
		return account.Username
	}
	return "uid " + uid
}
