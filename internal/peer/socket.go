// Package peer serves and dials the local Unix sockets, and asks the kernel who
// is at the other end. It is not part of the module's Go API.
package peer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// withShortPath names a socket through its folder's descriptor, because a
// socket address holds only 107 bytes.
func withShortPath(path string, use func(short string) error) error {
	folder, err := os.OpenFile(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	err = use(fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), filepath.Base(path)))
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		failure.Addr = &net.UnixAddr{Net: "unix", Name: path}
	}
	return err
}

// Listen replaces whatever is at path with a socket that anyone may connect to:
// who is served is decided by [Peer]. Closing it leaves the file.
func Listen(path string) (*net.UnixListener, error) { return listen(path, 0o666) }

// ListenForOwner is like Listen, but only this process's user may connect.
func ListenForOwner(path string) (*net.UnixListener, error) { return listen(path, 0o600) }

func listen(path string, mode fs.FileMode) (*net.UnixListener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var listener *net.UnixListener
	err := withShortPath(path, func(short string) (err error) {
		if listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: short}); err != nil {
			return err
		}
		listener.SetUnlinkOnClose(false)
		if err = os.Chmod(short, mode); err != nil {
			listener.Close()
		}
		return err
	})
	return listener, err
}

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (*net.UnixConn, error) {
	var conn *net.UnixConn
	err := withShortPath(path, func(short string) (err error) {
		conn, err = new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: short})
		return err
	})
	return conn, err
}
