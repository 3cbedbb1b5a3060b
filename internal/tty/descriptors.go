package tty

import (
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/internal/text"
)

// InheritedDescriptors lists those past stderr that this process was started with. Go opens all others
// close-on-exec, which is how they are told apart, so call it before anything marks these too.
func InheritedDescriptors() (fds []int, err error) {
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if fd > unix.Stderr && err == nil && flags&unix.FD_CLOEXEC == 0 {
			fds = append(fds, fd)
		}
	}
	slices.Sort(fds)
	return fds, nil
}

// A descriptorKind says what a descriptor leads to, in the words of a warning.
type descriptorKind string

const (
	// These lead to some bytes, and no further.
	plainFile descriptorKind = "a file or pipe"
	// A socket made outside the run is out of the hooks' reach. It could be aimed anywhere, or bring other sockets.
	socketPair  descriptorKind = "a socket to the calling program"
	otherSocket descriptorKind = "a socket"
	// These would lead around the run's mounts, also by being opened anew through /proc/self/fd.
	directory  descriptorKind = "a directory"
	pathHandle descriptorKind = "a handle on a path"
	kernelFile descriptorKind = "a file of the kernel's"
	// With another terminal, the command could read what is typed there.
	otherTerminal descriptorKind = "another terminal"
	device        descriptorKind = "a device"
)

var kernelFilesystems = []int64{
	unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC, unix.DEBUGFS_MAGIC,
	unix.TRACEFS_MAGIC, unix.SECURITYFS_MAGIC, unix.EFIVARFS_MAGIC, unix.PSTOREFS_MAGIC, unix.BINFMTFS_MAGIC,
	unix.SELINUX_MAGIC, unix.RDTGROUP_SUPER_MAGIC, unix.BPF_FS_MAGIC, unix.NSFS_MAGIC, unix.PID_FS_MAGIC,
	unix.ANON_INODE_FS_MAGIC,
	0x62656570, // configfs
	0x65735543, // fusectl
}

func kindOf(fd int) (descriptorKind, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return "", err
	}
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err != nil {
		return "", err
	}
	switch mode := stat.Mode & unix.S_IFMT; {
	case mode == unix.S_IFDIR:
		return directory, nil
	case flags&unix.O_PATH != 0:
		return pathHandle, nil
	case mode == unix.S_IFIFO, mode == unix.S_IFCHR && isHarmless(stat.Rdev):
		return plainFile, nil
	case mode == unix.S_IFSOCK && isStreamPair(fd):
		return socketPair, nil
	case mode == unix.S_IFSOCK:
		return otherSocket, nil
	case mode == unix.S_IFCHR && term.IsTerminal(fd):
		return otherTerminal, nil
	case mode == unix.S_IFCHR, mode == unix.S_IFBLK:
		return device, nil
	}
	var filesystem unix.Statfs_t
	err = unix.Fstatfs(fd, &filesystem)
	if err == nil && slices.Contains(kernelFilesystems, filesystem.Type) && !isEventCounter(fd) {
		return kernelFile, nil
	}
	return plainFile, nil
}

// isHarmless knows /dev/null, zero, full, random and urandom.
func isHarmless(device uint64) bool {
	return unix.Major(device) == 1 && slices.Contains([]uint32{3, 5, 7, 8, 9}, unix.Minor(device))
}

func isEventCounter(fd int) bool {
	name, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
	return name == "anon_inode:[eventfd]"
}

// isStreamPair reports whether a socket is one that socketpair made. A connection to a server has a name at one end.
func isStreamPair(fd int) bool {
	if kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_STREAM {
		return false
	}
	for _, end := range []func(int) (unix.Sockaddr, error){unix.Getsockname, unix.Getpeername} {
		address, _ := end(fd)
		// x/sys writes the lack of a name as "@", like an abstract one that is empty.
		if local, ok := address.(*unix.SockaddrUnix); !ok || (local.Name != "" && local.Name != "@") {
			return false
		}
	}
	return true
}

// descriptors are the command's, but for those that are the run's terminal.
type descriptors struct {
	// files are sent to the supervisor. The command knows each by the number at the same index.
	files, numbers []int
	// spent are closed once the files are sent.
	spent    []int
	relays   []relay
	warnings []string
}

// prepareDescriptors decides for each whether it is passed on, relayed or closed.
func prepareDescriptors(streams [3]*os.File, inherited []int, isTerminal func(number int) bool) (*descriptors, error) {
	d := &descriptors{}
	for number, file := range streams {
		if isTerminal(number) {
			continue
		}
		if err := d.addStream(number, streams); err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
	}
	closed := map[descriptorKind][]string{}
	for _, fd := range inherited {
		if isTerminal(fd) {
			d.spent = append(d.spent, fd)
			continue
		}
		kind, err := d.addInherited(fd)
		if err != nil {
			return nil, fmt.Errorf("descriptor %d: %w", fd, err)
		}
		if kind != plainFile && kind != socketPair {
			closed[kind] = append(closed[kind], strconv.Itoa(fd))
		}
	}
	for kind, fds := range closed {
		const format = "the command does not inherit descriptor %s: %s would lead out of the sandbox"
		d.warnings = append(d.warnings, fmt.Sprintf(format, text.Abridged(fds), kind))
	}
	slices.Sort(d.warnings)
	if len(d.files) >= supervisor.MaxFiles { // one more is the terminal
		return nil, fmt.Errorf("%d descriptors are open, and a command can inherit %d", len(d.files), supervisor.MaxFiles-1)
	}
	return d, nil
}

func (d *descriptors) pass(fd, number int) {
	d.files = append(d.files, fd)
	d.numbers = append(d.numbers, number)
}

// addStream puts a pipe in the place of a standard stream that cannot be passed on.
func (d *descriptors) addStream(number int, streams [3]*os.File) error {
	fd := int(streams[number].Fd())
	kind, err := kindOf(fd)
	switch {
	case err != nil:
		return err
	case kind == directory, kind == pathHandle:
		return fmt.Errorf("it is %s", kind)
	case kind == plainFile, kind == device:
		d.pass(fd, number)
		return nil
	case number == unix.Stderr && slices.Contains(d.numbers, unix.Stdout) &&
		sameFile(streams[unix.Stdout], streams[number]):
		d.pass(d.files[len(d.files)-1], number) // one pipe keeps their order
		return nil
	}
	var r relay
	if number == unix.Stdin {
		r, err = relayInput(streams[number], kind == socketPair || kind == otherSocket)
	} else {
		r, err = relayOutput(streams[number])
	}
	if err != nil {
		return err
	}
	d.relays = append(d.relays, r)
	d.pass(r.inner, number)
	return nil
}

func sameFile(a, b *os.File) bool {
	first, firstErr := a.Stat()
	second, secondErr := b.Stat()
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

func (d *descriptors) addInherited(fd int) (descriptorKind, error) {
	kind, err := kindOf(fd)
	if err != nil {
		return "", err
	}
	if kind == socketPair {
		r, err := relaySocket(fd)
		if err != nil {
			return "", err
		}
		d.relays = append(d.relays, r)
		d.pass(r.inner, fd)
		return kind, nil
	}
	if kind == plainFile {
		d.pass(fd, fd)
	}
	d.spent = append(d.spent, fd)
	return kind, nil
}

// closeSent closes this process's copies, so that only the command keeps a pipe open.
func (d *descriptors) closeSent() {
	for _, fd := range d.spent {
		unix.Close(fd)
	}
	for _, r := range d.relays {
		if !r.keepsInner {
			unix.Close(r.inner)
		}
	}
}

// finish waits for the relays, once the run's processes have ended.
func (d *descriptors) finish() {
	for _, r := range d.relays {
		r.finish()
	}
}
