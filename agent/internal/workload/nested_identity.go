package workload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/supervisor"
)

// VerifyInner compares a file of an inner sandbox with the one at its path in the run's own view.
func (e events) VerifyInner(file bpf.InnerFile) string {
	r := e.env.runs.inCgroup(file.Run)
	if r == nil {
		return ""
	}
	return r.verifyInner(file)
}

// verifyInner returns the path by which a file counts, or "". It looks with the rights of the run's user, and not for long.
func (r *run) verifyInner(file bpf.InnerFile) string {
	view, err := r.ownView()
	if err != nil {
		return ""
	}
	own := rootFolder{view.Root, r.env.hooks}
	if file.Script != nil {
		return r.verifyScript(own, file)
	}
	var found *os.File
	if !r.links.LookUp(func() { found = own.openIfSame(file.Path, file.Program) }) || found == nil {
		return ""
	}
	defer found.Close()
	// The path may have links here, as when the inner sandbox has mounted /usr/bin at /bin.
	real, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", found.Fd()))
	return real
}

// openOwnView returns the view that the run's command starts in. While it is open, its mounts
// stay, so that the last attempts of a run that has ended can still be named.
func (r *run) openOwnView() (supervisor.View, error) {
	const timeout = 30 * time.Second
	if !r.isNested() {
		return supervisor.View{}, errors.ErrUnsupported
	}
	ctx, cancel := context.WithTimeout(r.env.ctx, timeout)
	defer cancel()
	return supervisor.OpenView(ctx, r.env.layout.runFolder(r.id))
}

// verifyScript needs the script's process to be alive. The kernel does not say which file a script was, so
// the whole way to it must be as in the run's own view, and nothing may have been mounted since its start.
func (r *run) verifyScript(own rootFolder, file bpf.InnerFile) string {
	root, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", file.Script.PID), unix.O_PATH, 0)
	if err != nil {
		return ""
	}
	defer root.Close()
	inner, isSame := rootFolder{root, r.env.hooks}, false
	hasLooked := r.links.LookUp(func() {
		isSame = isSameWay(own, inner, file.Path) && own.isInterpreter(file.Program, file.Path) && inner.isAsAt(file.Script)
	})
	if !hasLooked || !isSame {
		return ""
	}
	return file.Path
}

// A rootFolder is the root of a view, which no link leads out of.
type rootFolder struct {
	file  *os.File
	hooks *bpf.Hooks
}

func (f rootFolder) open(path string, flags, resolve uint64) (*os.File, error) {
	how := &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: resolve | unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	fd, err := unix.Openat2(int(f.file.Fd()), path, how)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// openIfSame returns an O_PATH descriptor, or nil if a path does not lead to the wanted file.
func (f rootFolder) openIfSame(path string, wanted bpf.FileID) *os.File {
	file, err := f.open(path, unix.O_PATH, 0)
	if err != nil {
		return nil
	}
	if id, _, err := f.hooks.Describe(file); err != nil || id != wanted {
		file.Close()
		return nil
	}
	return file
}

// isAsAt reports whether the root and the working directory are those of a script's start, with the same mounts.
func (f rootFolder) isAsAt(start *bpf.ScriptStart) bool {
	isAt := func(path string, wanted bpf.Place) bool {
		folder, err := f.open(path, unix.O_PATH, unix.RESOLVE_NO_SYMLINKS)
		if err != nil {
			return false
		}
		defer folder.Close()
		_, place, err := f.hooks.Describe(folder)
		return err == nil && place == wanted
	}
	return (start.FolderPath == "" || isAt(start.FolderPath, start.Folder)) && isAt("/", start.Root)
}

// isInterpreter reports whether a program is the one that a script's first line names.
func (f rootFolder) isInterpreter(program bpf.FileID, script string) bool {
	const maxLineBytes = 256 // as the kernel reads
	file, err := f.open(script, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	start, _ := io.ReadAll(io.NewSectionReader(file, 0, maxLineBytes)) // a FIFO has no offsets, and so gives nothing
	line, _, _ := strings.Cut(string(start), "\n")
	command, isScript := strings.CutPrefix(line, "#!")
	words := strings.Fields(command)
	if !isScript || len(words) == 0 {
		return false
	}
	interpreter := f.openIfSame(words[0], program)
	defer interpreter.Close()
	return interpreter != nil
}

// isSameWay reports whether the root, each folder and link on the way to a path, and its end are the same files in two views.
func isSameWay(one, other rootFolder, path string) bool {
	const maxLinks = 40
	at, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0 && links <= maxLinks; {
		next := filepath.Join(at, rest[0])
		target, isSame := compareEntry(one, other, next)
		switch rest = rest[1:]; {
		case !isSame:
			return false
		case target == "":
			at = next
			continue
		case filepath.IsAbs(target):
			at = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
		links++
	}
	return len(rest) == 0
}

// compareEntry follows no link. If the entry is one, it returns its target.
func compareEntry(one, other rootFolder, path string) (target string, isSame bool) {
	var ids []bpf.FileID
	for _, root := range []rootFolder{one, other} {
		entry, err := root.open(path, unix.O_PATH|unix.O_NOFOLLOW, unix.RESOLVE_NO_SYMLINKS)
		if err != nil {
			return "", false
		}
		defer entry.Close()
		id, _, err := root.hooks.Describe(entry)
		if err != nil {
			return "", false
		}
		if ids = append(ids, id); root == one {
			var buffer [unix.PathMax]byte
			n, _ := unix.Readlinkat(int(entry.Fd()), "", buffer[:]) // it fails for all but links
			target = string(buffer[:max(n, 0)])
		}
	}
	return target, ids[0] == ids[1]
}

// processOf names a process of the run that is waiting. Only in a nested run may its path not count.
func (r *run) processOf(pid int) bpf.Process {
	path := programOf(pid)
	if !r.isNested() || path == "" {
		return bpf.Process{Program: path}
	}
	process := bpf.Process{Unverified: path}
	program, err := os.OpenFile(fmt.Sprintf("/proc/%d/exe", pid), unix.O_PATH, 0)
	if err != nil {
		return process
	}
	defer program.Close()
	id, _, err := r.env.hooks.Describe(program)
	if err != nil {
		return process
	}
	if real := r.verifyInner(bpf.InnerFile{Path: path, Program: id}); real != "" {
		return bpf.Process{Program: real}
	}
	return process
}
