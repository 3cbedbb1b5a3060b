package supervisor

import (
	"cmp"
	"io"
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

// sendFilesOn is like SendFiles, for a blocking socket.
func sendFilesOn(socket *os.File, fds ...int) error {
	return unix.Sendmsg(int(socket.Fd()), []byte{0}, unix.UnixRights(fds...), nil, unix.MSG_NOSIGNAL)
}

// receiveFilesOn takes what sendFilesOn has sent.
func receiveFilesOn(socket, least, most int) ([]*os.File, error) {
	control := make([]byte, unix.CmsgSpace(4*most))
	_, length, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, err
	}
	files, err := filesIn(control[:length])
	if err != nil || len(files) < least {
		return nil, cmp.Or(err, io.ErrUnexpectedEOF)
	}
	return files, nil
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
