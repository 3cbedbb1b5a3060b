package proxy

import (
	"bytes"
	"io"
	"net"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

// A witness keeps a relayed client's first bytes, to learn whether the kernel could police it.
type witness struct {
	from   io.Reader
	client *socket
	reads  [][]byte
	size   int
	// split means that some read held more than one packet.
	split bool
}

func (w *witness) Read(p []byte) (int, error) {
	n, err := w.from.Read(p)
	if room := bpf.MaxTrialBytes - w.size; n > 0 && room > 0 {
		arrived := w.client.info().Data_segs_in
		if len(w.reads) == 0 || int(arrived) > len(w.reads) {
			w.reads = append(w.reads, nil)
		}
		last := &w.reads[len(w.reads)-1]
		*last, w.size, w.split = append(*last, bytes.Clone(p[:min(n, room)])...), w.size+min(n, room), w.split || int(arrived) != len(w.reads)
	}
	return n, err
}

// testify is called once the guard has let the connection's opening pass.
func (w *witness) testify(hooks *bpf.Hooks, passage *sandbox.Passage, server *socket) {
	if w.size == 0 {
		return
	}
	fits := false
	switch hooks.TryOpening(passage.Host, w.reads) {
	case bpf.Referred:
	case bpf.OpensTLS:
		// Loopback takes any hello in one packet. Towards the server, TCP starts with two segments at once.
		fits = !w.split && len(w.reads[len(w.reads)-1]) <= 2*int(server.info().Snd_mss)
	case bpf.OpensOther:
		fits = true
	default:
		fits = w.size <= bpf.MaxUndecidedBytes
	}
	if to, ok := server.RemoteAddr().(*net.TCPAddr); fits && ok {
		passage.GoDirect(to.AddrPort().Addr().Unmap())
	} else {
		passage.KeepRelaying()
	}
}
