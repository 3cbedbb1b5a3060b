package supervisor

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The entrant's own descriptors come after the command's. Its argument is the number of the first.
const (
	entryOffset = iota
	namespaceOffset
	rootOffset
)

// enter becomes the command. Most of what it gives up is per thread, and exec
// keeps only the calling thread.
func enter() error {
	runtime.LockOSThread()
	e, mounts, err := readEntry()
	if err != nil {
		return err
	}
	command := e.Handover.Command
	if err := e.Spec.Inherited.apply(); err != nil {
		return err
	}
	if err := mounts.enter(); err != nil {
		return err
	}
	unix.Umask(e.Handover.Umask)
	if err := becomeUserIn(command.Dir, e.Spec); err != nil {
		return err
	}
	if err := restrictFiles(e.Spec); err != nil {
		return err
	}
	if err := e.Handover.Signals.apply(); err != nil {
		return err
	}
	if flags := e.Handover.DenyWriteExecute; flags != 0 {
		if err := unix.Prctl(unix.PR_SET_MDWE, uintptr(flags), 0, 0, 0); err != nil {
			return fmt.Errorf("keep the caller's ban on writable code: %w", err)
		}
	}
	if err := filterSyscalls(e.Spec.Inherited.SeccompFilters); err != nil {
		return err
	}
	err = execute(command)
	message := fmt.Sprintf("cannot run %q: %v", command.Args[0], err)
	if errors.Is(err, unix.ENOENT) {
		exit(ExitNotFound, message)
	} else if errors.Is(err, unix.EACCES) && e.Spec.Filesystem != nil {
		message += "; are it and its libraries listed in filesystem_policy?"
	}
	exit(ExitNotExecutable, message)
	return nil
}

// readEntry takes what the supervisor has passed, and keeps it from the command.
func readEntry() (e entry, mounts View, err error) {
	first, err := strconv.Atoi(os.Args[len(os.Args)-1])
	if err != nil {
		return e, mounts, errors.New("an entrant is started only by a supervisor")
	}
	if err := unix.CloseRange(uint(first), math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return e, mounts, err
	}
	mounts.Namespace = os.NewFile(uintptr(first+namespaceOffset), "mount namespace")
	mounts.Root = os.NewFile(uintptr(first+rootOffset), "root")
	if err := gob.NewDecoder(os.NewFile(uintptr(first+entryOffset), "entry")).Decode(&e); err != nil {
		return e, mounts, fmt.Errorf("read the command: %w", err)
	}
	if len(e.Handover.Command.Args) == 0 {
		return e, mounts, errors.New("there is no command")
	}
	return e, mounts, nil
}

// becomeUserIn enters the working directory with root's power only if the caller has that power.
func becomeUserIn(directory string, spec Spec) error {
	if spec.Inherited.EntersAnyFolder {
		if err := os.Chdir(directory); err != nil {
			return err
		}
	}
	if err := dropPrivileges(spec.User); err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	if spec.Inherited.EntersAnyFolder {
		return nil
	}
	return os.Chdir(directory)
}

func dropPrivileges(user syscall.Credential) error {
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) && capability > 0 {
			break
		} else if err != nil {
			return err
		}
	}
	groups := make([]int, len(user.Groups))
	for i, group := range user.Groups {
		groups[i] = int(group)
	}
	var none [2]unix.CapUserData
	return cmp.Or(
		syscall.Setgroups(groups), syscall.Setgid(int(user.Gid)), syscall.Setuid(int(user.Uid)),
		unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
}

// execute searches as execvp does, and returns only if it failed.
func execute(command Command) error {
	run := func(path string) error {
		err := syscall.Exec(path, command.Args, command.Env)
		if errors.Is(err, unix.ENOEXEC) {
			return syscall.Exec("/bin/sh", append([]string{"/bin/sh", path}, command.Args[1:]...), command.Env)
		}
		return err
	}
	name, search := command.Args[0], "/usr/local/bin:/usr/bin:/bin"
	if name == "" || strings.Contains(name, "/") {
		return run(name)
	}
	for _, variable := range command.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			search = value
		}
	}
	var failure error = unix.ENOENT
	for folder := range strings.SplitSeq(search, ":") {
		path := cmp.Or(folder, ".") + "/" + name
		if _, err := os.Stat(path); err == nil {
			failure = run(path)
		}
	}
	return failure
}
