// Package supervisor starts a run's command inside its confines, and stays beside
// it. It is not part of the module's Go API.
//
// Three processes take part. The agent starts the supervisor, as root and as the
// first process of new PID and IPC namespaces. It makes the run's mounts from a copy
// of the caller's. The caller hands it the command and its descriptors. The supervisor
// then starts the entrant in the run's cgroup, which takes on the caller's limits,
// enters those mounts, gives up every privilege and becomes the command.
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
	Caller    uint32
	User      syscall.Credential
	Inherited Inherited
	// RuntimeFolder is the instance's. It is covered by one that holds the run's resolver files.
	RuntimeFolder string
	// Hidden folders are covered by empty ones.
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

// The caller's first message. Just before it come the files of Passed, and then its terminal, if it has one.
type handover struct {
	Command Command
	// Passed are the numbers that the command knows the files by.
	Passed  []int
	Umask   int
	Signals signalState
	// DenyWriteExecute has the flags of PR_SET_MDWE, which only the caller itself can read.
	DenyWriteExecute int
	Terminal         *terminalSpec
}

type terminalSpec struct {
	Descriptors []int // the command's that are the terminal
	Modes       unix.Termios
	Size        unix.Winsize
	Foreground  bool
}

// Later messages of the caller.
type order struct {
	Signal     unix.Signal // zero for none
	ToGroup    bool
	Foreground bool // first give the command its terminal
	// ReadKeys says that the caller's terminal has keys for the command.
	ReadKeys bool
	// ReturnKeys and DropKeys answer an event's KeysLeft.
	ReturnKeys, DropKeys bool
}

// Messages of the supervisor. The terminal's master comes just before the first. Each has one field set.
type event struct {
	Stopped unix.Signal
	// KeysRead answers an order's ReadKeys.
	KeysRead bool
	// KeysLeft says that the run has ended with keys unread.
	KeysLeft bool
	Ended    *Result
	Failure  string
}

// Result is how a run ended.
type Result struct {
	Status unix.WaitStatus
	// Key is SIGINT or SIGQUIT if the key for that signal was pressed, and the command ended of it. Only the
	// run's terminal saw the key, so the rest of the caller's job has not had the signal.
	Key unix.Signal
	// Terminated are the processes that outlasted the command and got SIGTERM. Killed outlasted that too.
	Terminated, Killed Processes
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

// socketName has the version of these messages in it, so that a caller does not talk to a supervisor of another.
const socketName = "supervisor-2.sock"

// SocketIn returns where the supervisor of the run in a folder waits for its caller.
func SocketIn(folder string) string { return filepath.Join(folder, socketName) }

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
