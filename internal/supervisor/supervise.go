package supervisor

import (
	"encoding/gob"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"os/signal"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/peer"
)

const (
	callerTimeout    = time.Minute
	maxHandoverBytes = 64 << 20 // well past what exec takes, and the bundles
)

// fatalSignals are those for which Go's runtime would end or stop a program. It drops all the others.
// To ask for those too would take a millisecond, since each is a message to a thread.
var fatalSignals = []os.Signal{
	unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV,
	unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGSYS,
}

// supervise returns when the run is over. As it is the first process of its PID
// namespace, the kernel then kills any other.
func supervise() error {
	if os.Getpid() != 1 {
		return errors.New("a supervisor is started only by the agent")
	}
	signal.Notify(make(chan os.Signal, 1), fatalSignals...) // the sandbox's signals do nothing
	unix.Umask(0o022)
	if err := unix.CloseRange(listenerFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	s := &session{endRequested: make(chan struct{}, 1), keysWanted: make(chan bool, 1)}
	s.devpts = sync.OnceValues(confine.NewDevpts)
	s.pty, s.noPTY = s.openPTY()  // first, since a process gets a controlling terminal only when it is born
	s.early, _ = forkEarlyStage() // start tries again, and tells the caller what is wrong
	if err := s.receiveSpec(); err != nil {
		return err
	}
	conn, err := acceptCaller(s.Spec.Caller)
	if err != nil {
		return err
	}
	files, err := ReceiveFiles(conn)
	if err != nil {
		return err
	}
	limited := &io.LimitedReader{R: conn, N: maxHandoverBytes}
	decoder := gob.NewDecoder(limited)
	s.events = gob.NewEncoder(conn)
	if err := decoder.Decode(&s.Handover); err != nil {
		return err
	}
	if err := s.start(files); err != nil {
		return s.refuse(conn, err)
	}
	if err := s.accept(conn); err != nil {
		return err
	}
	go func() {
		for {
			var next Control
			if err := decoder.Decode(&next); err != nil {
				break
			}
			limited.N = maxHandoverBytes
			s.control(next)
		}
		unix.Exit(0) // the caller is gone
	}()
	defer unix.Close(livenessFD) // or the agent would hear of the end only once the kernel has freed this process
	return s.finish()
}

// receiveSpec waits for what the agent decides about the run, and begins with the mounts as soon as it can.
func (s *session) receiveSpec() error {
	const viewParts = 3
	view, err := receiveFilesOn(unix.Stdin, viewParts, viewParts)
	if err != nil {
		return err
	}
	decoder := gob.NewDecoder(os.Stdin)
	var spec Spec
	if err := decoder.Decode(&spec); err != nil {
		return err
	}
	awaitPlan := sync.OnceValues(func() (plan Plan, err error) {
		err = decoder.Decode(&plan)
		return plan, err
	})
	caller := View{Namespace: view[0], Root: view[1], Table: view[2]}
	s.awaitMounts = sync.OnceValue(func() error { return s.mount(spec, awaitPlan, caller) })
	go s.awaitMounts() //nolint:errcheck // start asks again
	s.renewEarlyStage()
	s.Spec = spec
	s.Spec.Plan, err = awaitPlan()
	s.Spec.Files = confine.Files{} // the exec stage needs none of it
	return err
}

// mount makes the run's view of the files, and from then on lets the agent change its shares.
func (s *session) mount(spec Spec, awaitPlan func() (Plan, error), caller View) error {
	devpts, err := s.devpts()
	if err != nil {
		return err
	}
	staging := View{Namespace: os.NewFile(stagingFD, "the staging"), Root: os.NewFile(stagingRootFD, "the staging's root")}
	if s.mounts, err = confine.NewMounts(spec, awaitPlan, caller, staging, devpts); err != nil {
		return err
	}
	go serveShares(s.mounts)
	return nil
}

// refuse tells the caller why the command did not start.
func (s *session) refuse(conn *net.UnixConn, cause error) error {
	if err := SendFiles(conn); err != nil {
		return err
	}
	return s.events.Encode(Event{Failure: cause.Error()})
}

// accept tells the caller that the command has started, and gives it the master of the run's terminal.
func (s *session) accept(conn *net.UnixConn) error {
	var master []int
	if s.keyboard != nil {
		master = append(master, int(s.keyboard.master.Fd()))
	}
	if err := SendFiles(conn, master...); err != nil {
		return err
	}
	return conn.SetDeadline(time.Time{})
}

func acceptCaller(uid uint32) (*net.UnixConn, error) {
	file := os.NewFile(listenerFD, "listener")
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	deadline := time.Now().Add(callerTimeout)
	for err = listener.(*net.UnixListener).SetDeadline(deadline); err == nil; {
		var conn *net.UnixConn
		if conn, err = listener.(*net.UnixListener).AcceptUnix(); err != nil {
			break
		}
		if caller, err := peer.Of(conn); err == nil && caller.UID == uid {
			return conn, conn.SetDeadline(deadline)
		}
		conn.Close()
	}
	return nil, err
}
