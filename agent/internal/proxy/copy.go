package proxy

import (
	"bufio"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

type buffer = [32 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func newReader(from io.Reader) *bufio.Reader { return bufio.NewReaderSize(from, len(buffer{})) }

// copyBuffered copies between streams that are not both bare sockets.
func copyBuffered(to io.Writer, from io.Reader) error {
	b := buffers.Get().(*buffer)
	defer buffers.Put(b)
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, b[:])
	return err
}

// awaitBytes reads into a borrowed buffer once there is something to read, so that an idle
// connection holds none. The buffer is nil at the end of the stream, and after an error.
func awaitBytes(from syscall.RawConn) (b *buffer, n int, err error) {
	waitErr := from.Read(func(fd uintptr) bool {
		b = buffers.Get().(*buffer)
		for n, err = unix.Read(int(fd), b[:]); errors.Is(err, unix.EINTR); {
			n, err = unix.Read(int(fd), b[:])
		}
		if n <= 0 {
			buffers.Put(b)
			b = nil
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil {
		err = waitErr
	}
	return b, n, failure("read", err)
}

func failure(operation string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: operation, Net: "tcp", Err: err}
}

// copyStream copies until the end of a stream, for which it returns nil.
func copyStream(to, from stream) error {
	if to.Conn == net.Conn(to.socket) && from.Conn == net.Conn(from.socket) {
		return copySockets(to.socket, from.socket)
	}
	return copyBuffered(to, from)
}

// copySockets is copyStream between two bare sockets. Small messages go through a buffer, and a burst through a pipe.
func copySockets(to, from *socket) error {
	source, err := from.tcp.SyscallConn()
	for err == nil {
		b, n, readErr := awaitBytes(source)
		if b == nil && readErr == nil {
			readErr = from.explainEnd()
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		} else if readErr != nil {
			return readErr
		}
		_, err = to.Write(b[:n])
		buffers.Put(b)
		if err == nil && n == len(b) {
			err = spliceBurst(to, source)
		}
	}
	return err
}

const pipeBytes = 1 << 20

// A pipe is empty whenever it is in the pool.
type pipe struct{ out, in int }

// These bound the descriptors and the memory that sandboxes can tie up by not reading. Past them, bursts are copied.
var (
	pipesInUse = make(chan struct{}, 64)
	idlePipes  = make(chan pipe, cap(pipesInUse))
)

func borrowPipe() (p pipe, ok bool) {
	select {
	case p = <-idlePipes:
		return p, true
	default:
	}
	select {
	case pipesInUse <- struct{}{}:
	default:
		return p, false
	}
	var ends [2]int
	if unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		<-pipesInUse
		return p, false
	}
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, pipeBytes) // a small one only takes more calls
	return pipe{ends[0], ends[1]}, true
}

func (p pipe) discard() {
	unix.Close(p.out)
	unix.Close(p.in)
	<-pipesInUse
}

func splice(from, to, limit int) (int, error) {
	for {
		if n, err := unix.Splice(from, nil, to, nil, limit, unix.SPLICE_F_NONBLOCK); !errors.Is(err, unix.EINTR) {
			return max(int(n), 0), err
		}
	}
}

// spliceBurst moves what can be read without waiting.
func spliceBurst(to *socket, source syscall.RawConn) error {
	sink, err := to.tcp.SyscallConn()
	if err != nil {
		return err
	}
	p, ok := borrowPipe()
	if !ok {
		return nil
	}
	var held int
	fill := func(fd uintptr) { held, err = splice(int(fd), p.in, pipeBytes) }
	drain := func(fd uintptr) bool {
		for n := 0; held > 0 && err == nil; held -= n {
			n, err = splice(p.out, int(fd), held)
		}
		if errors.Is(err, unix.EAGAIN) {
			err = nil
			return false
		}
		return true
	}
	for {
		if closed := source.Control(fill); closed != nil || held == 0 {
			idlePipes <- p
			if errors.Is(err, unix.EAGAIN) {
				err = nil
			}
			return failure("read", errors.Join(closed, err))
		}
		writeErr := to.write(func() error {
			closed := sink.Write(drain)
			return errors.Join(closed, os.NewSyscallError("splice", err))
		})
		if writeErr != nil {
			p.discard()
			return writeErr
		}
	}
}
