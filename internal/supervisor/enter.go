package supervisor

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const entryFD = 3

// enter becomes the command. Most of what it gives up is per thread, and exec
// keeps only the calling thread.
func enter() error {
	runtime.LockOSThread()
	var e entry
	if err := gob.NewDecoder(os.NewFile(entryFD, "entry")).Decode(&e); err != nil {
		return fmt.Errorf("read the command: %w", err)
	}
	command := e.Handover.Command
	if len(command.Args) == 0 {
		return errors.New("there is no command")
	}
	for resource, limit := range e.Spec.Limits {
		if err := unix.Prlimit(0, resource, &limit, nil); err != nil && !errors.Is(err, unix.EPERM) {
			return fmt.Errorf("set resource limit %d: %w", resource, err)
		}
	}
	unix.Umask(e.Handover.Umask)
	// Only root's directory is entered with root's power.
	if e.Spec.Caller == 0 {
		if err := os.Chdir(command.Dir); err != nil {
			return err
		}
		command.Dir = ""
	}
	if err := dropPrivileges(e.Spec.User); err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	if command.Dir != "" {
		if err := os.Chdir(command.Dir); err != nil {
			return err
		}
	}
	if err := cmp.Or(restrictFiles(e.Spec), filterSyscalls(), unix.CloseRange(entryFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)); err != nil {
		return err
	}
	err := execute(command)
	message := fmt.Sprintf("cannot run %q: %v", command.Args[0], err)
	if errors.Is(err, unix.ENOENT) {
		exit(ExitNotFound, message)
	} else if errors.Is(err, unix.EACCES) && e.Spec.Filesystem != nil {
		message += "; are it and its libraries listed in filesystem_policy?"
	}
	exit(ExitNotExecutable, message)
	return nil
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
