// Package confine sets up what holds a run's command in, apart from its network: mounts, Landlock,
// seccomp, its user and its caller's limits. It is not part of the module's Go API.
package confine

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Spec is what the agent decides about a run. The caller cannot change it.
type Spec struct {
	// Caller is the only user who may hand over the command.
	Caller    uint32
	User      syscall.Credential
	Inherited Inherited
	// Hidden folders are covered by empty ones, under every path that a mount gives them.
	Hidden    []string
	Authority Authority
	// Strict makes a missing path of Filesystem an error.
	Strict bool
	// Sockets are the host's Unix sockets that are let through.
	Sockets []string
	// CoverSockets hides the others by mounts, on a kernel that has no better way.
	CoverSockets bool
	// Nested lets the command make user namespaces, and mounts in them. It needs a User other than root, and no Filesystem.
	Nested bool
	Plan
}

// Plan is the part of a [Spec] that the agent decides last. The mounts that do not depend on it are made meanwhile.
type Plan struct {
	// OwnFolder is covered by one that holds the run's resolver files, SpareFolder and SocketsFolder.
	OwnFolder string
	// TrustFolder is where the command finds its caller's TrustFiles.
	TrustFolder string
	// NeedsAuthority means that the policy inspects an endpoint at the run's start.
	NeedsAuthority bool
	Files          Files
	// Filesystem is nil if every file of the view is within reach.
	Filesystem *Filesystem
}

// Enter gives this thread the caller's limits, the run's view, the run's user and Landlock, in
// that order. The thread must be locked, and about to exec. [FilterSyscalls] is the last step.
func Enter(spec Spec, view View, directory string, warn func(message string)) error {
	if spec.Nested && (spec.User.Uid == 0 || spec.Filesystem != nil) {
		return errors.New("inner sandboxes go neither with root nor with a filesystem_policy")
	}
	if err := spec.Inherited.apply(); err != nil {
		return err
	}
	if err := view.enter(); err != nil {
		return err
	}
	if err := becomeUserIn(directory, spec); err != nil {
		return err
	}
	return restrictFiles(spec, warn)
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
		err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0)
		if errors.Is(err, unix.EINVAL) && capability > 0 { // past the kernel's last one
			break
		}
		if err != nil {
			return err
		}
	}
	groups := make([]int, len(user.Groups))
	for i, group := range user.Groups {
		groups[i] = int(group)
	}
	if err := syscall.Setgroups(groups); err != nil {
		return err
	}
	if err := syscall.Setgid(int(user.Gid)); err != nil {
		return err
	}
	if err := syscall.Setuid(int(user.Uid)); err != nil {
		return err
	}
	var none [2]unix.CapUserData
	if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]); err != nil {
		return err
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}

// CloseAll closes each file that is not nil.
func CloseAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}
