package supervisor

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/text"
)

const (
	// How long the processes that a command leaves behind have to finish, and then to obey SIGTERM.
	finishTimeout    = 2 * time.Second
	terminateTimeout = 2 * time.Second
	maxNamesShown    = 5
)

// Processes describes some processes of a run.
type Processes struct {
	Count int
	// Names are a few of their names, which they chose themselves.
	Names []string
	// More means that they have other names too.
	More bool
}

func (p *Processes) add(name string) {
	p.Count++
	switch {
	case slices.Contains(p.Names, name):
	case len(p.Names) < maxNamesShown:
		p.Names = append(p.Names, name)
	default:
		p.More = true
	}
}

// String returns text that is safe to print, such as: 2 processes ("sleep", "tee").
func (p Processes) String() string {
	var names []string
	for _, name := range p.Names {
		names = append(names, strconv.Quote(name))
	}
	if p.More {
		names = append(names, "and others")
	}
	noun := "processes"
	if p.Count == 1 {
		noun = "process"
	}
	return text.Printable(fmt.Sprintf("%d %s (%s)", p.Count, noun, strings.Join(names, ", ")))
}

// endLeftovers returns once the run has no process but this one, or once the rest have been killed.
// Each signal that the caller passes on meanwhile cuts one wait short.
func (s *session) endLeftovers() (terminated, killed Processes) {
	if !reapChildren(unix.WNOHANG) {
		return terminated, killed
	}
	select {
	case <-s.endRequested: // that one was for the command
	default:
	}
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		reapChildren(0)
	}()
	outlast := func(timeout time.Duration) bool {
		select {
		case <-gone:
			return false
		case <-s.endRequested:
		case <-time.After(timeout):
		}
		return true
	}
	const everyProcess = -1 // of this PID namespace
	if outlast(finishTimeout) {
		terminated = s.listProcesses()
		_ = unix.Kill(everyProcess, unix.SIGTERM)
		_ = unix.Kill(everyProcess, unix.SIGCONT) // one that is stopped could not obey
		if outlast(terminateTimeout) {
			killed = s.listProcesses()
			_ = unix.Kill(everyProcess, unix.SIGKILL)
		}
	}
	return terminated, killed
}

// reapChildren collects the children that end, and reports whether any is left. Every process
// of the run descends from a child of this one. Without WNOHANG it waits for them all.
func reapChildren(options int) bool {
	for {
		pid, err := unix.Wait4(-1, nil, options|unix.WALL, nil)
		if pid == 0 {
			return true
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return false
		}
	}
}

// listProcesses describes the run's living processes, but for the supervisor.
func (s *session) listProcesses() (found Processes) {
	for _, stat := range s.mounts.ProcessStats() {
		if name, alive := parseStat(stat); alive {
			found.add(name)
		}
	}
	return found
}

// parseStat takes "PID (NAME) STATE ...". The kernel cuts a name at 15 bytes, which may be any.
func parseStat(stat string) (name string, alive bool) {
	start, end := strings.Index(stat, "("), strings.LastIndex(stat, ") ")
	if start < 0 || end < start {
		return "", false
	}
	return stat[start+1 : end], !strings.HasPrefix(stat[end:], ") Z")
}
