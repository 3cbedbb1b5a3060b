package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Inherited is what a command would inherit if it were its caller's child.
type Inherited struct {
	Rlimits    map[int]unix.Rlimit
	Scheduling Scheduling
	// CgroupsV1 are the folders of the caller's v1 cgroups, where they are not the agent's.
	CgroupsV1 []string
	// SeccompFilters are the caller's, the oldest first.
	SeccompFilters [][]unix.SockFilter
	// EntersAnyFolder means that the caller is root, with a capability that overrides permissions.
	EntersAnyFolder bool
}

// Scheduling is a process's claim on processors, disks and memory.
type Scheduling struct {
	Attributes unix.SchedAttr
	// Processors is a mask with room for as many as a kernel can have. unix.CPUSet has less.
	Processors  [8192 / 64]uint64
	IOPriority  uintptr
	OOMScoreAdj string
}

const ioprioWhoProcess = 1

// ReadProcessors sets Processors to those of a process.
func (s *Scheduling) ReadProcessors(pid int) error {
	return s.affinity(unix.SYS_SCHED_GETAFFINITY, pid)
}

func (s *Scheduling) affinity(call uintptr, pid int) error {
	_, _, errno := unix.Syscall(call, uintptr(pid), unsafe.Sizeof(s.Processors), uintptr(unsafe.Pointer(&s.Processors)))
	return errnoOrNil(errno)
}

// ReadIOPriority sets IOPriority to that of a process.
func (s *Scheduling) ReadIOPriority(pid int) error {
	priority, _, errno := unix.Syscall(unix.SYS_IOPRIO_GET, ioprioWhoProcess, uintptr(pid), 0)
	s.IOPriority = priority
	return errnoOrNil(errno)
}

func errnoOrNil(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}

// apply gives this thread the caller's cgroups, scheduling and resource limits.
// It needs root, and the agent's view of the files.
func (i Inherited) apply() error {
	for _, folder := range i.CgroupsV1 { // first, because to join a cpuset resets the processors
		if err := os.WriteFile(filepath.Join(folder, "tasks"), []byte("0"), 0); err != nil {
			return fmt.Errorf("join the caller's cgroup: %w", err)
		}
	}
	if err := i.Scheduling.apply(); err != nil {
		return err
	}
	for resource, limit := range i.Rlimits {
		if err := unlessRaising(unix.Prlimit(0, resource, &limit, nil)); err != nil {
			return fmt.Errorf("set resource limit %d: %w", resource, err)
		}
	}
	return nil
}

func (s *Scheduling) apply() error {
	if err := s.affinity(unix.SYS_SCHED_SETAFFINITY, 0); err != nil {
		return fmt.Errorf("keep the caller's processors: %w", err)
	}
	if err := unlessRaising(unix.Setpriority(unix.PRIO_PROCESS, 0, int(s.Attributes.Nice))); err != nil {
		return fmt.Errorf("keep the caller's nice value: %w", err)
	}
	// A run has a session of its own, and where sessions are scheduled as groups, only the group's value counts.
	if s.Attributes.Nice > 0 {
		_ = os.WriteFile("/proc/self/autogroup", fmt.Append(nil, s.Attributes.Nice), 0) // a kernel may have no such groups
	}
	attributes := s.Attributes
	if attributes.Policy != unix.SCHED_DEADLINE {
		attributes.Runtime = 0 // the kernel reports its default time slice here, which would become a fixed one
	}
	if err := unlessRaising(unix.SchedSetAttr(0, &attributes, 0)); err != nil {
		return fmt.Errorf("keep the caller's scheduling policy: %w", err)
	}
	_, _, errno := unix.Syscall(unix.SYS_IOPRIO_SET, ioprioWhoProcess, 0, s.IOPriority)
	if err := unlessRaising(errnoOrNil(errno)); err != nil {
		return fmt.Errorf("keep the caller's I/O priority: %w", err)
	}
	if err := unlessRaising(os.WriteFile("/proc/self/oom_score_adj", []byte(s.OOMScoreAdj), 0)); err != nil {
		return fmt.Errorf("keep the caller's oom_score_adj: %w", err)
	}
	return nil
}

// unlessRaising drops the error with which the kernel refuses to give more than the agent has.
// The command then has less than its caller.
func unlessRaising(err error) error {
	if errors.Is(err, os.ErrPermission) {
		return nil
	}
	return err
}
