package tty

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A relay copies bytes between a descriptor of the caller's and one that stands in for it in the run.
type relay struct {
	// inner is the command's end. With keepsInner, the relay needs it to see what the command has read.
	inner      int
	keepsInner bool
	// finish delivers what the command wrote last, and settles what it has read.
	finish func()
}

func newPipe() (reader, writer int, err error) {
	var ends [2]int
	err = unix.Pipe2(ends[:], unix.O_CLOEXEC)
	return ends[0], ends[1], err
}

// copyPlainly hides the files' types from io.Copy, because splice would hold a pipe's lock while it waits for a socket.
func copyPlainly(to io.Writer, from io.Reader) error {
	_, err := io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
	return err
}

// relayOutput ends like a pipe does: when either side closes.
func relayOutput(outer *os.File) (relay, error) {
	reader, writer, err := newPipe()
	if err != nil {
		return relay{}, err
	}
	var copying sync.WaitGroup
	copying.Go(func() {
		from := os.NewFile(uintptr(reader), "relay")
		defer from.Close()
		_ = copyPlainly(outer, from) // the command notices a failure by the closed pipe
	})
	return relay{inner: writer, finish: copying.Wait}, nil
}

func relayInput(outer *os.File, isSocket bool) (relay, error) {
	reader, writer, err := newPipe()
	if err != nil {
		return relay{}, err
	}
	if !isSocket {
		go func() {
			to := os.NewFile(uintptr(writer), "relay")
			defer to.Close()
			_ = copyPlainly(to, outer) // the command sees the end of its input
		}()
		return relay{inner: reader, finish: func() {}}, nil
	}
	f := &feeder{socket: int(outer.Fd()), writer: writer, reader: reader}
	stop, err := f.start(func() { unix.Close(writer) })
	return relay{inner: reader, keepsInner: true, finish: stop}, err
}

// relaySocket stands a new pair of sockets in for an end of one. Only bytes cross, and no descriptors.
func relaySocket(outer int) (relay, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return relay{}, err
	}
	ours, inner := pair[0], pair[1]
	f := &feeder{socket: outer, writer: ours, reader: inner}
	stopFeeding, err := f.start(func() { _ = unix.Shutdown(ours, unix.SHUT_WR) })
	if err != nil {
		return relay{}, err
	}
	runOver := make(chan struct{})
	var copying sync.WaitGroup
	copying.Go(func() {
		err := copyPlainly(blockingFD(outer), blockingFD(ours))
		select {
		case <-runOver: // others may share the caller's socket, so it stays open
		default:
			if err != nil {
				_ = unix.Shutdown(ours, unix.SHUT_RD)
			} else {
				_ = unix.Shutdown(outer, unix.SHUT_WR) // as the command did
			}
		}
	})
	finish := func() {
		stopFeeding()
		close(runOver)
		_ = unix.Shutdown(inner, unix.SHUT_WR)
		copying.Wait()
	}
	return relay{inner: inner, keepsInner: true, finish: finish}, nil
}

// blockingFD reads and writes a descriptor whether or not it is in non-blocking mode, which others may rely on.
type blockingFD int

func (fd blockingFD) retry(events int16, call func() (int, error)) (int, error) {
	for {
		n, err := call()
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return max(n, 0), err
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, -1)
	}
}

func (fd blockingFD) Read(buffer []byte) (int, error) {
	n, err := fd.retry(unix.POLLIN, func() (int, error) { return unix.Read(int(fd), buffer) })
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (fd blockingFD) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		var n int
		n, err = fd.retry(unix.POLLOUT, func() (int, error) { return unix.Write(int(fd), data[written:]) })
		written += n
	}
	return written, err
}

// A feeder gives the command a socket's input, and leaves in the socket what the command does not read.
// It copies bytes without taking them, and takes them once the command has read the copy.
type feeder struct {
	socket int
	// writer and reader are the two ends of the stand-in.
	writer, reader int
	// stopped becomes readable when the run is over.
	stopped int
}

// start feeds until the input ends or stop is called. Then it calls atEnd.
func (f *feeder) start(atEnd func()) (stop func(), err error) {
	if err := unix.SetNonblock(f.writer, true); err != nil {
		return nil, err
	}
	var stopper int
	if f.stopped, stopper, err = newPipe(); err != nil {
		return nil, err
	}
	var feeding sync.WaitGroup
	feeding.Go(func() {
		defer atEnd()
		f.feed()
	})
	return func() {
		unix.Close(stopper)
		feeding.Wait()
		unix.Close(f.stopped)
	}, nil
}

func (f *feeder) feed() {
	buffer := make([]byte, 256<<10) // room for a whole datagram
	for f.await(f.socket, unix.POLLIN, nil) {
		n, _, err := unix.Recvfrom(f.socket, buffer, unix.MSG_PEEK|unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return
		}
		read := f.deliver(buffer[:n])
		if read > 0 {
			_, _, _ = unix.Recvfrom(f.socket, buffer[:read], unix.MSG_DONTWAIT) // it has just been there
		}
		if read < n {
			return
		}
	}
}

// deliver returns how much of some data the command has read, once that is all of it or the run is over.
func (f *feeder) deliver(data []byte) int {
	written := 0
	for written < len(data) && f.await(f.writer, unix.POLLOUT, nil) {
		n, err := unix.Write(f.writer, data[written:])
		if err != nil && !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
		written += max(n, 0)
	}
	// Nothing announces that a pipe or a socket has become empty.
	const firstPause, longestPause = 20 * time.Microsecond, 20 * time.Millisecond
	for pause := firstPause; f.unread() > 0; pause = min(2*pause, longestPause) {
		timeout := unix.NsecToTimespec(pause.Nanoseconds())
		if !f.await(-1, 0, &timeout) {
			break
		}
	}
	return written - f.unread()
}

func (f *feeder) unread() int {
	n, _ := unix.IoctlGetUint32(f.reader, unix.TIOCINQ)
	return int(n)
}

// await waits for a descriptor or for a timeout. It returns false if the run is over.
func (f *feeder) await(fd int, events int16, timeout *unix.Timespec) bool {
	watched := []unix.PollFd{{Fd: int32(f.stopped), Events: unix.POLLIN}, {Fd: int32(fd), Events: events}}
	_, _ = unix.Ppoll(watched, timeout, nil) // if it is interrupted, the caller tries again
	return watched[0].Revents == 0
}
