package peer

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Process names one process. A later one with the same pid has another start time.
type Process struct {
	PID       int
	StartTime uint64
}

// ErrGone means that a process has ended.
var ErrGone = errors.New("the process has ended")

// ProcDir is an open folder of /proc. It never describes a later process with the same pid.
type ProcDir struct{ *os.File }

// Open returns the process's folder in /proc, or ErrGone.
func (p Process) Open() (ProcDir, error) {
	dir, startTime, err := openProcess(p.PID)
	if err != nil {
		return ProcDir{}, err
	}
	if startTime != p.StartTime {
		dir.Close()
		return ProcDir{}, ErrGone
	}
	return dir, nil
}

func openProcess(pid int) (dir ProcDir, startTime uint64, err error) {
	dir.File, err = os.OpenFile(fmt.Sprint("/proc/", pid), unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, os.ErrNotExist) {
		return ProcDir{}, 0, ErrGone
	} else if err != nil {
		return ProcDir{}, 0, err
	}
	stat, err := dir.ReadFile("stat")
	if err == nil {
		startTime, err = parseStartTime(stat)
	}
	if err != nil {
		dir.Close()
		return ProcDir{}, 0, err
	}
	return dir, startTime, nil
}

// parseStartTime counts fields from the last bracket, because a process chooses the name before it.
func parseStartTime(stat string) (uint64, error) {
	const startTimeField = 19
	fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:])
	if len(fields) <= startTimeField {
		return 0, ErrGone
	}
	return strconv.ParseUint(fields[startTimeField], 10, 64)
}

// OpenFile opens an entry of the folder. Unlike os.Root, it follows links such as root and ns/mnt.
func (d ProcDir) OpenFile(name string, flags int) (*os.File, error) {
	path := d.Name() + "/" + name
	fd, err := unix.Openat(int(d.Fd()), name, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// ReadFile returns the text of an entry of the folder.
func (d ProcDir) ReadFile(name string) (string, error) {
	file, err := d.OpenFile(name, unix.O_RDONLY)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(file)
	return string(text), err
}

// Alive reports whether the process still has its pid. If so, what was asked by pid before was about it.
func (d ProcDir) Alive() bool { return unix.Faccessat(int(d.Fd()), "stat", unix.F_OK, 0) == nil }
