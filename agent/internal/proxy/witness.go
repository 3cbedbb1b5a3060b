package proxy

import (
	"bytes"
	"io"
	"net"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

// A witness keeps a relayed client's first bytes, to learn whether the kernel could police it.
type witness struct {
	from   io.Reader
	client *net.TCPConn
	reads  [][]byte
	size   int
	// split means that some read held more than one packet.
	split bool
}

func (w *witness) Read(p []byte) (int, error) {
	n, err := w.from.Read(p)
	if room := bpf.MaxTrialBytes - w.size; n > 0 && room > 0 {
		arrived := infoOf(w.client).Data_segs_in
		if len(w.reads) == 0 || int(arrived) > len(w.reads) {
			w.reads = append(w.reads, nil)
		}
		last := &w.reads[len(w.reads)-1]
		*last, w.size, w.split = append(*last, bytes.Clone(p[:min(n, room)])...), w.size+min(n, room), w.split || int(arrived) != len(w.reads)
	}
	return n, err
}

// testify is called once the guard has let the connection's opening pass.
func (w *witness) testify(hooks *bpf.Hooks, passage *sandbox.Passage, server *net.TCPConn) {
	if w.size == 0 {
		return
	}
	fits := false
	switch hooks.TryOpening(passage.Host, w.reads) {
	case bpf.Unreadable:
	case bpf.OpensTLS:
		// Loopback takes any hello in one packet. Towards the server, TCP starts with two segments at once.
		fits = !w.split && len(w.reads[len(w.reads)-1]) <= 2*int(infoOf(server).Snd_mss)
	case bpf.OpensOther:
		fits = true
	default:
		fits = w.size < bpf.MaxTrialBytes
	}
	if to, ok := server.RemoteAddr().(*net.TCPAddr); fits && ok {
		passage.GoDirect(to.AddrPort().Addr().Unmap())
	} else {
		passage.KeepRelaying()
	}
}

// infoOf returns the state of a closed socket if it cannot be read.
func infoOf(conn *net.TCPConn) *unix.TCPInfo {
	info := &unix.TCPInfo{State: unix.BPF_TCP_CLOSE}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if read, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				info = read
			}
		})
	}
	return info
}
