package fileview

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/project"
)

// Failure is a system call of a run that has failed.
type Failure struct {
	// Path is absolute, and may have links.
	Path string
	Use  access.Use
	// InFolder means that the call needs the folder that holds Path.
	InFolder bool
	Errno    syscall.Errno
}

// Refusal is an access that the view has kept a run from, and that its user would have had on the host.
type Refusal struct {
	access.File
	Reason string
	// IsQuiet means that programs try this in passing, and mostly do well without.
	IsQuiet, IsProposable bool
}

// OpenedStub returns the refusal for a stub that a process has opened, or nil if the path is none of the run's.
func (v *View) OpenedStub(path string) *Refusal {
	if !slices.ContainsFunc(v.layout, func(a area) bool { return slices.Contains(a.stubs, path) }) {
		return nil
	}
	file := access.File{Path: path, Use: access.Read}
	return &Refusal{File: file, Reason: "it is hidden", IsQuiet: true, IsProposable: !v.layout.isInternal(path)}
}

// Explain returns the refusal behind a failure, or nil if the call would have failed on the host too.
func (v *View) Explain(f Failure) (refusal *Refusal) {
	_ = v.viewer.As(func() { // then nothing is known
		switch f.Use {
		case access.Reach:
			refusal = v.explainSocket(f)
		case access.Write:
			refusal = v.explainWrite(f)
		case access.Read:
			refusal = v.explainRead(f)
		}
	})
	return refusal
}

func mayAccess(path string, how uint32) bool {
	return unix.Faccessat(unix.AT_FDCWD, path, how, unix.AT_EACCESS) == nil
}

// onHost follows the links in a path. All of /proc counts as one, since the agent's is not the run's.
func onHost(path string) (string, error) {
	if project.Holds("/proc", filepath.Clean(path)) {
		return "/proc", nil
	}
	real, err := filepath.EvalSymlinks(path)
	if project.Holds("/proc", real) {
		return "/proc", err
	}
	return real, err
}

func (v *View) explainSocket(f Failure) *Refusal {
	path, err := onHost(f.Path)
	if err != nil {
		return nil
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Type() != fs.ModeSocket || !mayAccess(path, unix.W_OK) {
		return nil
	}
	// In a folder of the host's, these errors are also those of the run's own socket, once its server has ended.
	isHosts := v.Mode != Private || v.layout.inEffect().at(path).reachesHost()
	if isHosts && (f.Errno == unix.ENOENT || f.Errno == unix.ECONNREFUSED) && !isBound(path) {
		return nil
	}
	file := access.File{Path: path, Use: access.Reach}
	return &Refusal{File: file, Reason: "the host's sockets are hidden", IsQuiet: true, IsProposable: !v.layout.isInternal(path)}
}

// isBound reports whether a socket of the host has a path now.
func isBound(path string) bool {
	table, _ := os.ReadFile("/proc/net/unix")
	return strings.Contains(string(table), " "+path+"\n")
}

func (v *View) explainRead(f Failure) *Refusal {
	path, err := onHost(f.Path)
	if err != nil || v.Mode != Listed || !mayAccess(path, unix.R_OK) {
		return nil
	}
	file := access.File{Path: path, Use: access.Read}
	return &Refusal{File: file, Reason: notListed, IsQuiet: true, IsProposable: path != "/" && !v.layout.isInternal(path)}
}

const notListed = "filesystem_policy does not allow it"

func (v *View) explainWrite(f Failure) *Refusal {
	path, err := onHost(f.Path)
	if f.InFolder || err != nil {
		path, err = onHost(filepath.Dir(strings.TrimRight(f.Path, "/")))
	}
	if err != nil || v.Mode == Host || !mayAccess(path, unix.W_OK) {
		return nil
	}
	refusal := &Refusal{File: access.File{Path: path, Use: access.Write}}
	switch a := v.layout.inEffect().at(path); {
	case v.layout.isInternal(path):
		refusal.Reason = "it is openshell's own"
	case a.kind == guarded:
		refusal.Reason = a.reason
	case a.kind == hidden:
		refusal.Reason, refusal.IsQuiet, refusal.IsProposable = "it is hidden", true, true
	case a.isOverlay(), a.kind == ephemeral: // the run's file at that path is not the host's
		return nil
	case v.Mode == Listed:
		refusal.Reason, refusal.IsProposable = notListed, path != "/" && !project.Holds("/proc", path) && !project.Holds("/sys", path)
	case isKernels(path):
		refusal.Reason = "it is the kernel's"
	default:
		refusal.Reason, refusal.IsProposable = "it is outside the project", v.layout.whyNotShared(path) == ""
	}
	if strings.Contains(f.Path, "/__pycache__") { // Python tries that beside every module that it loads
		refusal.IsQuiet, refusal.IsProposable = true, false
	}
	return refusal
}
