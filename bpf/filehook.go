package bpf

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// fileHookLinger is how long the hook stays after the last run, so that runs in a row need not wait for it.
const fileHookLinger = 10 * time.Second

// A fileHook is the program that records refused files. While it is attached, it slows every system call on
// the host a little, so it is attached only while there are runs. It is safe for concurrent use.
type fileHook struct {
	mu      sync.Mutex
	program *ebpf.Program // nil before load, and if the kernel cannot run it
	link    link.Link     // nil while it is not attached
	runs    int
	linger  *time.Timer // nil until the hook is first idle
}

// load loads the program, and attaches it to find out whether that works.
func (f *fileHook) load(l loader, unpinned map[string]*ebpf.Map) error {
	var loaded struct {
		Program *ebpf.Program `ebpf:"on_call_end"`
	}
	options := l.options()
	options.MapReplacements = unpinned
	if err := l.spec.LoadAndAssign(&loaded, options); err != nil {
		return fmt.Errorf("load the eBPF program for files: %w", err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.program = loaded.Program
	if err := f.attach(); err != nil {
		f.program = nil
		return errors.Join(err, loaded.Program.Close())
	}
	f.lingerIfIdle()
	return nil
}

func (f *fileHook) attach() (err error) {
	if f.program == nil || f.link != nil {
		return nil
	}
	f.link, err = link.AttachTracing(link.TracingOptions{Program: f.program})
	if err != nil {
		return fmt.Errorf("attach the eBPF program for files: %w", err)
	}
	return nil
}

// addRun counts a run, also if it fails.
func (f *fileHook) addRun() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.runs++
	return f.attach()
}

func (f *fileHook) removeRun() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.runs--
	f.lingerIfIdle()
}

func (f *fileHook) lingerIfIdle() {
	switch {
	case f.runs > 0 || f.link == nil:
	case f.linger == nil:
		f.linger = time.AfterFunc(fileHookLinger, f.detachIfIdle)
	default:
		f.linger.Reset(fileHookLinger)
	}
}

func (f *fileHook) detachIfIdle() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.runs == 0 {
		_ = f.detach() // the descriptor is gone even so
	}
}

func (f *fileHook) detach() error {
	attached := f.link
	if attached == nil {
		return nil
	}
	f.link = nil
	return attached.Close()
}

func (f *fileHook) close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.linger != nil {
		f.linger.Stop()
	}
	program := f.program
	f.program = nil
	return errors.Join(f.detach(), program.Close())
}
