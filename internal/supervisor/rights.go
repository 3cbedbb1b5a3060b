package supervisor

import (
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// sendFiles sends one byte, with any files attached.
func sendFiles(conn *net.UnixConn, files ...*os.File) error {
	var fds []int
	for _, file := range files {
		fds = append(fds, int(file.Fd()))
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := conn.WriteMsgUnix([]byte{0}, rights, nil)
	return err
}

func receiveFiles(conn *net.UnixConn) ([]*os.File, error) {
	const most = 3
	control := make([]byte, unix.CmsgSpace(4*most))
	_, length, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:length])
	if err != nil || len(messages) == 0 {
		return nil, err
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	var files []*os.File
	for _, fd := range fds {
		files = append(files, os.NewFile(uintptr(fd), "stream"))
	}
	return files, err
}
