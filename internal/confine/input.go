package confine

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// ProtectInput returns what a command gets in the place of a file that its caller has opened only for reading.
// The file itself is on the host's mount, where the command could open it anew for writing, through /proc/self/fd.
// It returns nil if the file can be passed on as it is.
func (r *Mounts) ProtectInput(file *os.File) (*os.File, error) {
	if !r.spec.Files.IsPrivate || !r.couldBeChanged(file) {
		return nil, nil
	}
	if reopened, err := r.reopenReadOnly(file); err == nil {
		return reopened, nil
	}
	reader, writer, err := os.Pipe() // its mount is in none of the caller's views
	if err != nil {
		return nil, err
	}
	go func() {
		defer writer.Close()
		_, _ = io.Copy(writer, file) // the command may stop reading
	}()
	return reader, nil
}

// couldBeChanged reports whether a descriptor would let the run's user change a file that the view does not.
func (r *Mounts) couldBeChanged(file *os.File) bool {
	var stat unix.Stat_t
	flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0)
	if err != nil || flags&unix.O_ACCMODE != unix.O_RDONLY || unix.Fstat(int(file.Fd()), &stat) != nil {
		return false
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Nlink == 0 || (stat.Uid != r.spec.User.Uid && stat.Mode&0o022 == 0) {
		return false
	}
	r.sharing.Lock()
	defer r.sharing.Unlock()
	path, err := os.Readlink(fmt.Sprint("/proc/self/fd/", file.Fd()))
	return err != nil || !r.isSharedForWriting(path)
}

// reopenReadOnly opens a file through a read-only mount of its own, at the same offset.
func (r *Mounts) reopenReadOnly(file *os.File) (*os.File, error) {
	var mount *os.File
	err := r.caller.do(func() (err error) {
		mount, err = cloneMount(int(file.Fd()), "", 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	defer mount.Close()
	if err := makeReadOnly(mount); err != nil {
		return nil, err
	}
	offset, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil, err
	}
	reopened, err := os.Open(fmt.Sprint("/proc/self/fd/", mount.Fd()))
	if err != nil {
		return nil, err
	}
	if _, err := reopened.Seek(offset, io.SeekStart); err != nil {
		reopened.Close()
		return nil, err
	}
	return reopened, nil
}
