// Package identity relates the paths in rules to the programs that the kernel names.
package identity

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/osthread"
	"github.com/openshell/openshell/internal/peer"
)

// Viewer sees files as a run's command does, so that the agent lends it no power.
type Viewer struct {
	User syscall.Credential
	// Confined means that only what is in or below Writable can be changed.
	Confined bool
	Writable []string
	// RootOf is the process whose root and mounts the command has. It is nil if they are the agent's.
	RootOf *peer.Process
	// RootIn is set in place of RootOf for an attached workload: the files are those of the first process in this cgroup.
	RootIn cgroup.Group
}

// As calls look on a thread that has the command's root, and the user's rights to files.
func (v Viewer) As(look func()) error {
	if v.RootOf == nil && v.RootIn == "" {
		return v.asUser(look)
	}
	root, err := v.openRoot()
	if err != nil {
		return err
	}
	defer root.Close()
	return osthread.Run(func() error {
		if err := osthread.Chroot(int(root.Fd())); err != nil {
			return err
		}
		return v.asUser(look)
	})
}

func (v Viewer) openRoot() (*os.File, error) {
	if v.RootOf == nil {
		return v.RootIn.OpenRoot()
	}
	process, err := v.RootOf.Open()
	if err != nil {
		return nil, err
	}
	defer process.Close()
	return process.OpenFile("root", unix.O_PATH|unix.O_DIRECTORY)
}

func (v Viewer) asUser(look func()) error {
	if int(v.User.Uid) == os.Geteuid() {
		look()
		return nil
	}
	groups := make([]int, len(v.User.Groups))
	for i, group := range v.User.Groups {
		groups[i] = int(group)
	}
	own, err := unix.Getgroups()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	err = setFileIDs(int(v.User.Uid), int(v.User.Gid), groups)
	if err == nil {
		look()
	}
	restoreErr := setFileIDs(os.Geteuid(), os.Getegid(), own)
	if restoreErr == nil { // otherwise the thread ends with the goroutine
		runtime.UnlockOSThread()
	}
	return errors.Join(err, restoreErr)
}

// setFileIDs changes by whose rights this thread reaches files. Package syscall's calls would change every thread.
func setFileIDs(uid, gid int, groups []int) error {
	if err := unix.Setgroups(groups); err != nil {
		return err
	}
	if err := unix.Setfsgid(gid); err != nil {
		return err
	}
	return unix.Setfsuid(uid)
}

func (v Viewer) canReplace(path string) bool {
	const maxLinks = 40
	at, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		folder, name := at, rest[0]
		at, rest = filepath.Join(folder, name), rest[1:]
		if name == "" || name == "." || name == ".." {
			continue
		}
		entry, err := os.Lstat(at)
		if err != nil {
			return v.canChange(folder)
		}
		// What /proc shows the agent is not what it shows the command.
		if at == "/proc" || (v.canChange(folder) && !v.protectedBySticky(folder, entry)) {
			return true
		}
		if target, err := os.Readlink(at); err == nil {
			links++
			if links > maxLinks {
				return true
			}
			at, rest = folder, append(strings.Split(target, "/"), rest...)
			if filepath.IsAbs(target) {
				at = "/"
			}
		}
	}
	return v.canChange(at)
}

func (v Viewer) owns(info fs.FileInfo) bool { return info.Sys().(*syscall.Stat_t).Uid == v.User.Uid }

func (v Viewer) protectedBySticky(folder string, entry fs.FileInfo) bool {
	info, err := os.Stat(folder)
	return err == nil && info.Mode()&fs.ModeSticky != 0 && !v.owns(info) && !v.owns(entry)
}

// canChange takes a path without links.
func (v Viewer) canChange(path string) bool {
	holds := func(writable string) bool {
		writable, err := filepath.EvalSymlinks(writable)
		return err == nil && strings.HasPrefix(path+"/", strings.TrimSuffix(writable, "/")+"/")
	}
	if v.Confined && !slices.ContainsFunc(v.Writable, holds) {
		return false
	}
	denied := unix.Faccessat(unix.AT_FDCWD, path, unix.W_OK, unix.AT_EACCESS)
	info, err := os.Stat(path)
	return denied == nil || (err == nil && v.owns(info) && !errors.Is(denied, unix.EROFS)) // an owner can chmod
}
