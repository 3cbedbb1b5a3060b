package supervisor

import (
	"encoding/gob"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// earlySlots is how many descriptor numbers an early exec stage keeps free for its command.
const earlySlots = 32

// A stage is an exec stage that waits for its input.
type stage struct {
	pid   int
	input *os.File
	born  time.Time
}

// forkStage starts the process that becomes the command, in the agent's view of the files.
// It starts as root, so neither the caller's environment nor its libraries may reach it.
func forkStage(table []uintptr) (*stage, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(pair[1])
	input := os.NewFile(uintptr(pair[0]), "the exec stage's input")
	args := []string{execStageName, strconv.Itoa(len(table))}
	attributes := &syscall.SysProcAttr{Setpgid: true, UseCgroupFD: true, CgroupFD: cgroupFD}
	pid, err := syscall.ForkExec("/proc/self/exe", args, &syscall.ProcAttr{Files: append(table, uintptr(pair[1])), Sys: attributes})
	if err != nil {
		input.Close()
		return nil, fmt.Errorf("start the command: %w", err)
	}
	return &stage{pid, input, time.Now().Round(0)}, nil
}

// forkEarlyStage has an exec stage start up before the command's descriptors are known. The null
// device holds their numbers meanwhile, or Go's runtime would take some for itself.
func forkEarlyStage() (*stage, error) {
	null := os.Stderr.Fd()
	return forkStage(slices.Repeat([]uintptr{null}, earlySlots))
}

// renewEarlyStage replaces one that has waited long, because the kernel goes on giving its birth as the command's start time.
func (s *session) renewEarlyStage() {
	const maxAge = 2 * time.Second
	if s.early != nil && time.Since(s.early.born) > maxAge {
		s.early.discard()
		s.early, _ = forkEarlyStage() // start tries again, and tells the caller what is wrong
	}
}

// hasEnded does not collect the process.
func (st *stage) hasEnded() bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, st.pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err != nil || info.Signo != 0
}

// discard ends a stage, and waits for it, since its threads count towards the caller's limit of processes.
func (st *stage) discard() {
	if st != nil {
		_ = unix.Kill(st.pid, unix.SIGKILL)    // at the end of its input it would complain
		_, _ = unix.Wait4(st.pid, nil, 0, nil) // or it is collected like any orphan
		st.input.Close()
	}
}

// startExecStage gives the command to the early stage. If that has died, or has too few slots, it starts another.
func (s *session) startExecStage(table []uintptr) (err error) {
	st, late := s.early, table
	if st == nil || st.hasEnded() || len(table) > earlySlots {
		st.discard()
		if st, err = forkStage(table); err != nil {
			return err
		}
		late = nil
	}
	if spec := s.Handover.Terminal; spec != nil && spec.Foreground {
		err = s.pty.setForeground(st.pid)
	}
	if err == nil {
		err = s.sendInput(st.input, late)
	}
	if err != nil {
		st.discard()
		return err
	}
	s.pid = st.pid
	return st.input.Close()
}

// sendInput completes the run's view. It sends the exec stage that view, the descriptors that it still lacks, and the command.
func (s *session) sendInput(input *os.File, table []uintptr) error {
	if err := s.awaitMounts(); err != nil {
		return err
	}
	if err := s.mounts.MountTrustFiles(s.Handover.Command.TrustFiles); err != nil {
		return err
	}
	s.Handover.Command.TrustFiles, s.Warnings = nil, s.mounts.Problems
	fds := []int{int(s.mounts.Namespace.Fd()), int(s.mounts.Root.Fd())}
	for number, fd := range table {
		if fd != closed {
			fds, s.Numbers = append(fds, int(fd)), append(s.Numbers, number)
		}
	}
	if err := sendFilesOn(input, fds...); err != nil {
		return err
	}
	return gob.NewEncoder(input).Encode(s.execInput)
}
