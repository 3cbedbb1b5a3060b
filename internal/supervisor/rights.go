package supervisor

import (
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// MaxFiles is as many as the kernel takes in one message.
const MaxFiles = 253

// SendFiles sends one byte, with any descriptors attached.
func SendFiles(conn *net.UnixConn, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := conn.WriteMsgUnix([]byte{0}, rights, nil)
	return err
}

// ReceiveFiles takes what one call of [SendFiles] has sent.
func ReceiveFiles(conn *net.UnixConn) ([]*os.File, error) {
	control := make([]byte, unix.CmsgSpace(4*MaxFiles))
	_, length, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	return filesIn(control[:length])
}

func filesIn(control []byte) ([]*os.File, error) {
	messages, err := unix.ParseSocketControlMessage(control)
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
