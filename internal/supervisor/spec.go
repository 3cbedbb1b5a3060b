// Package supervisor starts a run's command inside its confines, and stays beside
// it. It is not part of the module's Go API.
//
// Three processes take part. The agent starts the supervisor, as root and as the
// first process of new PID, mount and IPC namespaces. The caller hands it the
// command and its streams. The supervisor then starts the entrant in the run's
// cgroup, which gives up every privilege and becomes the command.
package supervisor

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/text"
)

// Exit statuses of a command that never ran, as env has them.
const (
	ExitFailed        = 125
	ExitNotExecutable = 126
	ExitNotFound      = 127
)

// Spec is what the agent decides about a run. The caller cannot change it.
type Spec struct {
	// Caller is the only user who may hand over the command.
	Caller uint32
	User   syscall.Credential
	Limits map[int]unix.Rlimit
	// Hidden folders are covered by empty ones. There is at least one.
	Hidden []string
	// TrustFolder is where the command finds its caller's TrustFiles.
	TrustFolder string
	// Filesystem is nil if every file is within reach.
	Filesystem *Filesystem
	// Strict makes a missing path of Filesystem an error.
	Strict bool
	// Sockets are the host's Unix sockets that are let through.
	Sockets []string
	// CoverSockets hides the others by mounts, on a kernel that has no better way.
	CoverSockets bool
}

// Filesystem lists the files and folders that a command may use.
type Filesystem struct {
	ReadOnly, ReadWrite []string
}

// Command is what the caller decides about a run.
type Command struct {
	Args, Env []string
	Dir       string
	// TrustFiles are certificate bundles, by file name.
	TrustFiles map[string][]byte
}

// The caller's first message. The streams that are not the terminal come just before it.
type handover struct {
	Command  Command
	Umask    int
	Terminal *terminalSpec
}

type terminalSpec struct {
	Streams    [3]bool // which of stdin, stdout and stderr it serves
	Modes      unix.Termios
	Size       unix.Winsize
	Foreground bool
}

// Later messages of the caller.
type order struct {
	Signal     unix.Signal
	ToGroup    bool
	Foreground bool // first give the command its terminal
}

// Messages of the supervisor. The terminal's master comes just before the first.
type event struct {
	Status  unix.WaitStatus // stopped or ended
	Failure string
}

// What the supervisor tells the entrant.
type entry struct {
	Spec     Spec
	Handover handover
}

const (
	supervisorName = "openshell-supervisor"
	entrantName    = "openshell-entrant"
)

// SocketIn returns where the supervisor of the run in a folder waits for its caller.
func SocketIn(folder string) string { return filepath.Join(folder, "supervisor.sock") }

// A supervisor or an entrant never gets to main. That spares each run, twice, the set-up of the
// packages that come after this one, so this one imports nothing that needs net/http or gRPC.
func init() {
	var err error
	switch os.Args[0] {
	case supervisorName:
		err = supervise()
	case entrantName:
		err = enter()
	default:
		return
	}
	if err != nil {
		exit(ExitFailed, err.Error())
	}
	unix.Exit(0)
}

func say(message string) { fmt.Fprintln(os.Stderr, "openshell: "+text.Printable(message)) }

func exit(status int, message string) {
	say(message)
	unix.Exit(status)
}
