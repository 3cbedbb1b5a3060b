package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A socket is one TCP connection of the proxy. It never makes a failure look like a clean end:
// its peer gets a FIN only from CloseWrite or Close, and a reset if the agent dies.
type socket struct {
	net.Conn // hides the methods of tcp that would pass by Read and Write
	tcp      *net.TCPConn

	// writing is held during a write, and until its error is stored.
	writing  sync.Mutex
	writeErr atomic.Pointer[error]
	// gotFIN and sentFIN say that the stream has ended in that direction.
	gotFIN, sentFIN atomic.Bool
	// onClose is nil, or is called by each Close and reset.
	onClose func()
}

// newSocket takes a connection whose SO_LINGER is zero already.
func newSocket(conn *net.TCPConn) *socket { return &socket{Conn: conn, tcp: conn} }

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.tcp.Read(p)
	if errors.Is(err, io.EOF) {
		err = s.explainEnd()
	}
	return n, err
}

// explainEnd tells a FIN, for which it returns io.EOF, from a failure. The kernel reports
// a reset only once: if a write has taken the error, a read finds a plain end.
func (s *socket) explainEnd() error {
	if s.writing.TryLock() {
		s.writing.Unlock()
	} else if s.info().State == unix.BPF_TCP_CLOSE { // so the write does not block
		s.writing.Lock()
		s.writing.Unlock() //nolint:staticcheck // this only waits
	}
	// EPIPE means that the reset came after a FIN.
	if failure := s.writeErr.Load(); failure != nil && !errors.Is(*failure, unix.EPIPE) {
		return *failure
	}
	s.gotFIN.Store(true)
	return io.EOF
}

func (s *socket) Write(p []byte) (n int, err error) {
	err = s.write(func() error {
		n, err = s.tcp.Write(p)
		return err
	})
	return n, err
}

func (s *socket) write(send func() error) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	err := send()
	s.keepError(err)
	return err
}

// keepError stores the first error that a call other than Read has taken from the socket. It ignores nil.
func (s *socket) keepError(err error) {
	if err != nil {
		s.writeErr.CompareAndSwap(nil, &err)
	}
}

func (s *socket) writeFailed() bool { return s.writeErr.Load() != nil }

// SetWriteDeadline does nothing. With it, crypto/tls would give a slow peer 5 seconds to take the end of a stream.
func (*socket) SetWriteDeadline(time.Time) error { return nil }

// CloseWrite sends a FIN.
func (s *socket) CloseWrite() error {
	s.sentFIN.Store(true)
	return s.tcp.CloseWrite()
}

// Close leaves it to the kernel to deliver what is queued, and then a FIN.
func (s *socket) Close() error {
	_ = s.tcp.SetLinger(-1) // fails only if it is closed already
	s.reset()
	return nil
}

// reset drops what is queued.
func (s *socket) reset() {
	s.tcp.Close()
	if s.onClose != nil {
		s.onClose()
	}
}

// resetAfterDelivery lets the peer take what is queued first, for as long as it keeps reading.
func (s *socket) resetAfterDelivery(ctx context.Context) {
	const stallTimeout = time.Second
	awaitProgress(ctx, stallTimeout, func() (progress uint64, done bool) {
		info := s.info()
		return info.Bytes_acked, info.State == unix.BPF_TCP_CLOSE || s.queued(unix.SIOCOUTQ) == 0
	})
	s.reset()
}

// info returns the state of a closed socket if it cannot be read.
func (s *socket) info() *unix.TCPInfo {
	info := &unix.TCPInfo{State: unix.BPF_TCP_CLOSE}
	s.control(func(fd int) {
		if read, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			info = read
		}
	})
	return info
}

func (s *socket) isEstablished() bool { return s.info().State == unix.BPF_TCP_ESTABLISHED }

// queued returns the length of the queue that an ioctl names, or zero for a closed socket.
func (s *socket) queued(ioctl uint) (bytes int) {
	s.control(func(fd int) { bytes, _ = unix.IoctlGetInt(fd, ioctl) })
	return bytes
}

func (s *socket) control(use func(fd int)) {
	if raw, err := s.tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) }) // fails only if it is closed
	}
}

// awaitProgress polls until check is done. It returns false if ctx ends first, or if progress stays the same for timeout.
func awaitProgress(ctx context.Context, timeout time.Duration, check func() (progress uint64, done bool)) bool {
	var last uint64
	lastChange := time.Now()
	for pause := 200 * time.Microsecond; ; pause = min(2*pause, timeout/20) {
		progress, done := check()
		if done {
			return true
		}
		if progress != last {
			last, lastChange = progress, time.Now()
		}
		if time.Since(lastChange) >= timeout {
			return false
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return false
		}
	}
}
