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

	"github.com/openshell/openshell/internal/confine"
)

// execInput is what the supervisor tells the exec stage.
type execInput struct {
	Spec     Spec
	Handover Handover
	// Warnings are for the command's stderr.
	Warnings []string
	// Numbers are for the descriptors that came after the view. There are none if the stage was born with the command's.
	Numbers []int
}

// execStage confines this process, and becomes the command.
// Most of what it gives up is per thread, and exec
// keeps only the calling thread.
func execStage() error {
	runtime.LockOSThread()
	e, mounts, err := readInput()
	if err != nil {
		return err
	}
	command := e.Handover.Command
	unix.Umask(e.Handover.Umask)
	warn := func(message string) { say("warning: " + message) }
	for _, warning := range e.Warnings {
		warn(warning)
	}
	if err := confine.Enter(e.Spec, mounts, command.Dir, warn); err != nil {
		return err
	}
	if err := e.Handover.Signals.apply(); err != nil {
		return err
	}
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(e.Handover.TimerSlack), 0, 0, 0); err != nil {
		return fmt.Errorf("keep the caller's timer slack: %w", err)
	}
	if flags := e.Handover.DenyWriteExecute; flags != 0 {
		if err := unix.Prctl(unix.PR_SET_MDWE, uintptr(flags), 0, 0, 0); err != nil {
			return fmt.Errorf("keep the caller's ban on writable code: %w", err)
		}
	}
	if err := confine.FilterSyscalls(e.Spec); err != nil {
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

// readInput takes what the supervisor has passed, and keeps it from the command.
// It comes on a socket after the command's descriptors, whose number is the argument.
func readInput() (e execInput, mounts View, err error) {
	first, err := strconv.Atoi(os.Args[len(os.Args)-1])
	if err != nil {
		return e, mounts, errors.New("the exec stage is started only by a supervisor")
	}
	if err := unix.CloseRange(uint(first), math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return e, mounts, err
	}
	files, err := receiveFilesOn(first, viewFiles, viewFiles+earlySlots)
	if err != nil {
		return e, mounts, fmt.Errorf("read the run's view: %w", err)
	}
	mounts = View{Namespace: files[0], Root: files[1]}
	if err := gob.NewDecoder(os.NewFile(uintptr(first), "input")).Decode(&e); err != nil {
		return e, mounts, fmt.Errorf("read the command: %w", err)
	}
	if err := placeDescriptors(files[viewFiles:], e.Numbers); err != nil {
		return e, mounts, fmt.Errorf("pass on the command's descriptors: %w", err)
	}
	if len(e.Handover.Command.Args) == 0 {
		return e, mounts, errors.New("there is no command")
	}
	return e, mounts, nil
}

// viewFiles is how many descriptors of the input are the view's.
const viewFiles = 2

// placeDescriptors gives files their numbers in an early stage. The command gets none of the other slots.
func placeDescriptors(files []*os.File, numbers []int) error {
	defer confine.CloseAll(files)
	if len(files) != len(numbers) {
		return errors.New("one is missing")
	}
	if len(files) == 0 {
		return nil
	}
	if err := unix.CloseRange(0, earlySlots-1, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	for i, file := range files {
		if err := unix.Dup3(int(file.Fd()), numbers[i], 0); err != nil {
			return err
		}
	}
	return nil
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
