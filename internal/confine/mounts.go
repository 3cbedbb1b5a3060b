package confine

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/osthread"
)

// These are in a Spec's OwnFolder.
const (
	// SpareFolder can serve as its TrustFolder.
	SpareFolder = "tls"
	// SocketsFolder is where shares put the host's sockets. Landlock lets a run reach all that is there,
	// because its rules cannot change during a run.
	SocketsFolder = "sockets"
)

// NscdFolders are hidden, because nscd would send the sandbox's queries for it.
var NscdFolders = []string{"/run/nscd", "/var/run/nscd"}

// Mounts is a run's view of the files: a copy of its caller's, with the run's own mounts on top.
type Mounts struct {
	View
	// Problems say why some of the Spec's shares are missing.
	Problems []string

	spec            Spec
	caller, staging View
	// host is the view before the Spec's Files were mounted. It is the same one if there are none.
	host View
	// agentProc is /proc of the agent's view. In it, a thread finds itself whichever view it is in.
	agentProc *os.File
	// hidden and sockets are files of the agent's view that are covered wherever the run would see them.
	hidden, sockets []hiddenFile
	// bound are the paths of the host's sockets, if mounts must cover them.
	bound []string
	// table lists the caller's mounts, as they were copied.
	table mountTable
	// reserved are the paths of the run's own mounts. Later mounts stay clear of them.
	reserved []string
	// These are the run's own file systems.
	proc, devpts *os.File
	own          ownFolder

	// sharing guards shares.
	sharing sync.Mutex
	shares  []mountedShare
}

// NewMounts makes the run's view, and keeps it up to date for as long as this process lives.
// It makes the first mounts at once, and then gets the spec's Plan from awaitPlan. devpts is from [NewDevpts].
func NewMounts(spec Spec, awaitPlan func() (Plan, error), caller, staging View, devpts *os.File) (_ *Mounts, err error) {
	r := &Mounts{spec: spec, caller: caller, staging: staging, devpts: devpts}
	if r.agentProc, err = os.Open("/proc"); err != nil {
		return nil, err
	}
	if err := r.locateHidden(); err != nil {
		return nil, err
	}
	// Read before the copy is made, so that no mount falls between the two.
	known, err := readAll(caller.Table)
	if err != nil {
		return nil, err
	}
	if err := osthread.Run(func() error { return r.build(awaitPlan) }); err != nil {
		return nil, err
	}
	go r.followCaller(known)
	return r, nil
}

// build runs on a thread of its own, which the first step moves into the new namespace.
func (r *Mounts) build(awaitPlan func() (Plan, error)) error {
	takePlan := func() (err error) {
		r.spec.Plan, err = awaitPlan()
		return err
	}
	for _, step := range []func() error{
		r.copyCallersMounts,
		r.hideAndChroot,
		r.disarmKernelMounts,
		r.hideFolders,
		r.mountProc,
		r.makeOwnFolder,
		takePlan,
		r.mountFiles,
		r.mountDevpts,
		r.mountOwnFolder,
		r.mountResolverFiles,
		r.mountTrustStore,
		r.mountFirstShares,
		r.mountReadOnlyEntries,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (r *Mounts) locateHidden() error {
	mounts, err := readTable(r.agentProc)
	if err != nil {
		return err
	}
	r.hidden = locate(r.spec.Hidden, mounts)
	if r.spec.CoverSockets {
		return r.findHostSockets(mounts)
	}
	return nil
}

// copyCallersMounts makes the run's mount namespace.
// It leaves this thread at the root of the copy, with the caller's root as its working directory.
func (r *Mounts) copyCallersMounts() (err error) {
	if err := r.caller.enterNamespace(); err != nil {
		return err
	}
	if err := r.caller.Root.Chdir(); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("copy the caller's mounts: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("part the run's mounts from the caller's: %w", err)
	}
	if r.Namespace, err = openOwn(r.agentProc, "ns/mnt"); err != nil {
		return err
	}
	if r.Root, err = os.OpenFile(".", unix.O_PATH|unix.O_DIRECTORY, 0); err != nil {
		return err
	}
	r.table, err = r.stopPropagation()
	return err
}

// hideAndChroot covers the hidden files, and enters the caller's root.
// It covers them first, because inside a chroot the table lacks the mount that the root is on.
func (r *Mounts) hideAndChroot() error {
	root, err := unix.Getwd()
	if err != nil {
		return fmt.Errorf("find the caller's root among its mounts: %w", err)
	}
	inRoot := func(paths []string) (joined []string) {
		for _, path := range paths {
			joined = append(joined, filepath.Join(root, path))
		}
		return joined
	}
	// A socket's path is as its owner sees it, who may share the caller's view or the agent's.
	sockets := slices.Concat(r.sockets, locate(socketsAt(inRoot(r.bound)), r.table))
	if err := hideSockets(sockets, r.table, inRoot(r.spec.Sockets)); err != nil {
		return err
	}
	for _, file := range r.hidden {
		// hideFolders covers it under the path that the Spec has.
		covered, err := file.hideEverywhere(r.table, filepath.Join(root, file.path))
		if err != nil {
			return err
		}
		for _, path := range covered {
			if isWithin(path, root) {
				r.reserved = append(r.reserved, afterChroot(path, root))
			}
		}
	}
	r.table = r.table.below(root)
	return unix.Chroot(".")
}

func (r *Mounts) hideFolders() error {
	for _, folder := range slices.Concat(NscdFolders, r.spec.Hidden) {
		if err := hide(folder); err != nil {
			return err
		}
		r.reserve(folder)
	}
	return nil
}

func (r *Mounts) mountFirstShares() (err error) {
	r.Problems, err = r.SetShares(r.spec.Files.Shares)
	return err
}

func (r *Mounts) reserve(path string) {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		r.reserved = append(r.reserved, resolved)
	}
}

// NewDevpts makes the file system of a run's own terminals. In the host's, the user's others could be read and written.
func NewDevpts() (*os.File, error) {
	return newMount("devpts", unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOEXEC, "ptmxmode=0666", "mode=0600")
}

func (r *Mounts) mountDevpts() error {
	if err := attach(r.devpts, "/dev/pts", followLink); err != nil {
		return ifPresent(err)
	}
	r.reserve("/dev/pts")
	// In a container /dev/ptmx may be a mount from the old devpts.
	return ifPresent(bind(int(r.devpts.Fd()), "ptmx", "/dev/ptmx", followLink))
}

// MountTrustFiles puts the caller's certificate bundles where the command will look for them.
func (r *Mounts) MountTrustFiles(files map[string][]byte) error {
	folder, err := newFolder(files)
	if err != nil {
		return err
	}
	defer folder.Close()
	return r.do(func() error { return attach(folder, r.spec.TrustFolder, followLink) })
}
