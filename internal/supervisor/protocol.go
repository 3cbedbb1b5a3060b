package supervisor

import (
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Exit statuses of a command that never ran, as env has them.
const (
	ExitFailed        = 125
	ExitNotExecutable = 126
	ExitNotFound      = 127
)

// Command is what the caller decides about a run.
type Command struct {
	Args, Env []string
	Dir       string
	// TrustFiles are certificate bundles, by file name.
	TrustFiles map[string][]byte
}

// Handover is the caller's first message.
// Just before it come the files of Passed, and then the caller's terminal, if it has one.
type Handover struct {
	Command Command
	// Passed are the numbers that the command knows the files by.
	Passed  []int
	Umask   int
	Signals SignalState
	// DenyWriteExecute has the flags of PR_SET_MDWE, which only the caller itself can read.
	DenyWriteExecute int
	// TimerSlack is in nanoseconds.
	TimerSlack int
	Terminal   *TerminalSpec
}

// TerminalSpec describes the terminal that a run is to have.
type TerminalSpec struct {
	Descriptors []int // the command's that are the terminal
	Modes       unix.Termios
	Size        unix.Winsize
	Foreground  bool
}

// Control is each later message of the caller.
type Control struct {
	Signal     unix.Signal // zero for none
	ToGroup    bool
	Foreground bool // first give the command its terminal
	// ReadKeys says that the caller's terminal has keys for the command.
	ReadKeys bool
	// ShowKeys is like ReadKeys, but the keys go to the caller, who picks out those that are meant for itself.
	ShowKeys bool
	// PassKeys are for the command. They must have been shown, in this order.
	PassKeys []byte
	// ReturnKeys and DropKeys answer an Event's KeysLeft.
	ReturnKeys, DropKeys bool
}

// Event is a message of the supervisor, about one thing. The terminal's master comes just before the first.
type Event struct {
	Stopped unix.Signal
	// KeysRead answers a Control's ReadKeys, and with Keys its ShowKeys.
	KeysRead bool
	Keys     []byte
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

// SocketName has the version of these messages in it, so that a caller does not talk to a supervisor of another.
const SocketName = "supervisor-3.sock"

// SocketIn returns where the supervisor of the run in a folder waits for its caller.
func SocketIn(folder string) string { return filepath.Join(folder, SocketName) }
