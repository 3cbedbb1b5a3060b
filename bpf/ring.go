package bpf

import (
	"errors"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
)

// A ring reads the records of a ring buffer on one goroutine.
type ring struct {
	reader   *ringbuf.Reader
	barriers chan func()
	running  sync.WaitGroup
	closed   chan struct{}
}

func newRing(buffer *ebpf.Map) (*ring, error) {
	reader, err := ringbuf.NewReader(buffer)
	return &ring{reader: reader, barriers: make(chan func(), 64), closed: make(chan struct{})}, err
}

// start has handle called for each record, which it must not keep.
func (r *ring) start(handle func(record []byte)) {
	r.running.Go(func() {
		var record ringbuf.Record
		// read returns how much room the record took in the ring.
		read := func() (int, error) {
			if err := r.reader.ReadInto(&record); err != nil {
				return 0, err
			}
			handle(record.RawSample)
			const headerBytes = 8 // and every record is padded to a multiple of that
			return headerBytes + (len(record.RawSample)+headerBytes-1)/headerBytes*headerBytes, nil
		}
		for {
			if _, err := read(); errors.Is(err, ringbuf.ErrClosed) {
				return
			}
			for len(r.barriers) > 0 {
				barrier := <-r.barriers
				// Only what is there now: a flood would never let the ring run empty.
				for waiting := r.reader.AvailableBytes(); waiting > 0; {
					size, err := read()
					if errors.Is(err, ringbuf.ErrClosed) {
						return
					}
					waiting -= size
				}
				barrier()
			}
		}
	})
}

// afterBacklog runs work on the ring's goroutine, once every record from before the call has been handled.
func (r *ring) afterBacklog(work func() error) error {
	done := make(chan error, 1)
	select {
	case r.barriers <- func() { done <- work() }:
		_ = r.reader.Flush() // wakes the reader; it fails only when that has stopped
	case <-r.closed:
	}
	select {
	case err := <-done:
		return err
	case <-r.closed:
		return ringbuf.ErrClosed
	}
}

// close returns once no handler runs any more.
func (r *ring) close() error {
	err := r.reader.Close()
	r.running.Wait()
	close(r.closed)
	return err
}
