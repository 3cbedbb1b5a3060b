package bpf

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// GuardUnixSockets keeps every run from the Unix sockets that were made outside
// it. It fails on a kernel without the BPF security module.
func (h *Hooks) GuardUnixSockets() error {
	if err := h.loader.attach(h.cgroup, "", ofTypes(ebpf.LSM)); err != nil {
		return err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(pair[0])
	defer unix.Close(pair[1])
	var called uint32
	if _, err := unix.Write(pair[0], []byte{0}); err != nil {
		return err
	}
	err = h.maps.LsmCalled.Lookup(uint32(0), &called)
	if err == nil && called == 0 {
		return errors.New("the kernel's BPF security module is off")
	}
	return err
}

// GuardAbstractSockets keeps every run from the abstract Unix sockets that were made outside
// it, with no security module. It fails before Linux 6.7.
func (h *Hooks) GuardAbstractSockets() error {
	return h.loader.attach(h.cgroup, "", guardsAbstractSockets)
}

func guardsAbstractSockets(program *ebpf.ProgramSpec) bool {
	return program.Name == hooksProgAbstractConnect || program.Name == hooksProgAbstractSend
}

// SocketFile is the file of a Unix socket, as the kernel numbers it.
type SocketFile struct{ device, inode uint64 }

// SocketFileAt identifies the file at a path. It is on a mount of this process, or of the process pid.
func SocketFileAt(path string, pid int) (SocketFile, error) {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_MNT_ID, &stat); err != nil {
		return SocketFile{}, fmt.Errorf("%s: %w", path, err)
	}
	// On btrfs and overlayfs, stat gives another device than the file system has.
	own, ownErr := procfs.GetMounts()
	others, othersErr := procfs.GetProcMounts(pid)
	mounts, err := slices.Concat(own, others), errors.Join(ownErr, othersErr)
	at := slices.IndexFunc(mounts, func(m *procfs.MountInfo) bool { return uint64(m.MountID) == stat.Mnt_id })
	if at < 0 {
		return SocketFile{}, errors.Join(err, fmt.Errorf("%s is on no known mount", path))
	}
	const minorBits = 20
	var major, minor uint64
	_, err = fmt.Sscanf(mounts[at].MajorMinorVer, "%d:%d", &major, &minor)
	return SocketFile{major<<minorBits | minor, stat.Ino}, err
}

// AllowSocket makes an exception to GuardUnixSockets.
func (h *Hooks) AllowSocket(run RunID, file SocketFile) error {
	return h.maps.SocketFiles.Put(hooksSocketFile{Run: uint64(run), Device: file.device, Inode: file.inode}, uint8(1))
}

// ForbidSocket undoes AllowSocket. A connection that is already made stays.
func (h *Hooks) ForbidSocket(run RunID, file SocketFile) error {
	return remove(h.maps.SocketFiles, hooksSocketFile{Run: uint64(run), Device: file.device, Inode: file.inode})
}
