package bpf

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sys/unix"
)

// Hooks is the programs on one cgroup, and their maps. They are pinned, so they
// go on denying after Close and after the process dies. It is safe for concurrent use.
type Hooks struct {
	maps             hooksMaps
	links            *linkTable
	loader           loader
	owns, tryOpening *ebpf.Program
	identities       *lru.Cache[uint64, Attempt] // by chain
	paths            *lru.Cache[uint64, string]
	// NoScripts says why rules cannot name scripts, and is nil if they can.
	NoScripts error

	// NoDirect says why no connection can go straight to its server, and is nil if they can.
	NoDirect error

	onDenial               func(Denial)
	denialRing, socketRing *ring

	trying sync.Mutex

	mu      sync.Mutex
	tallies map[RunID]*tally
}

// ErrOtherVersion means that the pins were made by a build with other programs.
var ErrOtherVersion = errors.New("the running sandboxes belong to another version of openshell")

const pathCacheSize, identityCacheSize = 8192, 1024

// Attach puts the hooks on a cgroup, or takes over those that are pinned. It
// mounts a bpffs at pins. A process below that cgroup has no network until its
// own cgroup is added as a run.
//
// onDenial hears of what the kernel refused. It is called from one goroutine,
// from Start on, and must not call the methods of Hooks.
func Attach(cgroup, pins string, onDenial func(Denial)) (*Hooks, error) {
	folder, err := preparePins(pins)
	if err != nil {
		return nil, err
	}
	spec, err := loadHooks()
	if err != nil {
		return nil, err
	}
	var key [8]byte
	_, _ = rand.Read(key[:]) // never fails
	if err := spec.Variables[hooksVarHashKey].Set(binary.NativeEndian.Uint64(key[:])); err != nil {
		return nil, err
	}
	h := &Hooks{onDenial: onDenial, tallies: map[RunID]*tally{}}
	h.paths, _ = lru.New[uint64, string](pathCacheSize) // fails only for a size below one
	h.identities, _ = lru.New[uint64, Attempt](identityCacheSize)
	l := loader{spec, cgroup, folder, folder, btf.NewCache(), func(name string) bool { return !strings.HasPrefix(name, attachedPrefix) }}
	var loaded struct {
		hooksMaps
		Owns       *ebpf.Program `ebpf:"owns_listener"`
		TryOpening *ebpf.Program `ebpf:"try_opening"`
	}
	if err := spec.LoadAndAssign(&loaded, l.options()); err != nil {
		return nil, fmt.Errorf("create eBPF maps: %w", err)
	}
	h.maps, h.owns, h.tryOpening, h.NoDirect = loaded.hooksMaps, loaded.Owns, loaded.TryOpening, probeReset()
	h.loader = l
	h.loader.kernelTypes = nil // they are large
	if h.links, err = mapLinks(h.maps.Links); err == nil {
		err = l.attach(ebpf.CGroupSockAddr, ebpf.CGroupSock, ebpf.SockOps, ebpf.CGroupSKB, ebpf.CGroupDevice)
	}
	if err == nil {
		h.NoScripts = l.attach(ebpf.Tracing)
		err = errors.Join(h.dropFlows(), h.cutAll(), h.loadTallies())
	}
	if err == nil {
		h.denialRing, err = newRing(h.maps.Events)
	}
	if err == nil {
		h.socketRing, err = newRing(h.maps.SocketEvents)
	}
	if err != nil {
		h.maps.Close()
		h.owns.Close()
		h.tryOpening.Close()
		return nil, err
	}
	return h, nil
}

// Close resets the direct connections, and lets go of the hooks, which stay in force.
func (h *Hooks) Close() error {
	return errors.Join(h.denialRing.close(), h.socketRing.close(), h.cutAll(), h.maps.Close(), h.owns.Close(), h.tryOpening.Close())
}

// Detach removes the pins, and with them every hook that no process holds. This
// opens the cgroup, so end its processes first.
func Detach(pins string) error {
	if isBPFFS(pins) {
		// A copy of the mount in another namespace would keep the pins.
		entries, _ := os.ReadDir(pins)
		for _, entry := range entries {
			if entry.IsDir() {
				if err := os.RemoveAll(filepath.Join(pins, entry.Name())); err != nil {
					return err
				}
			}
		}
		if err := unix.Unmount(pins, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount %s: %w", pins, err)
		}
	}
	if err := os.Remove(pins); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func isBPFFS(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.BPF_FS_MAGIC
}

// preparePins returns a folder named after the programs, so that maps are never
// read with another build's layout.
func preparePins(pins string) (string, error) {
	if err := os.MkdirAll(pins, 0o700); err != nil {
		return "", err
	}
	if !isBPFFS(pins) {
		if err := unix.Mount("bpf", pins, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=700"); err != nil {
			return "", fmt.Errorf("mount a bpffs at %s: %w", pins, err)
		}
	}
	sum := sha256.Sum256(_HooksBytes)
	name := hex.EncodeToString(sum[:8])
	entries, err := os.ReadDir(pins)
	if err != nil {
		return "", err
	}
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != name {
			return "", ErrOtherVersion
		}
	}
	folder := filepath.Join(pins, name)
	return folder, os.MkdirAll(folder, 0o700)
}

type loader struct {
	spec   *ebpf.CollectionSpec
	cgroup string
	// The maps are pinned in folder.
	folder, linkFolder string
	kernelTypes        *btf.Cache
	wants              func(program string) bool
}

func (l loader) options() *ebpf.CollectionOptions {
	return &ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: l.folder}, Cache: l.kernelTypes}
}

func (l loader) pinOf(program string) string { return filepath.Join(l.linkFolder, "link_"+program) }

// attach loads the programs of some types that have no pinned link yet.
func (l loader) attach(types ...ebpf.ProgramType) error {
	wanted := l.spec.Copy()
	missing := map[string]*ebpf.ProgramSpec{}
	for name, program := range wanted.Programs {
		_, err := os.Stat(l.pinOf(name))
		for _, kind := range types {
			if program.Type == kind && err != nil && l.wants(name) {
				missing[name] = program
			}
		}
	}
	if wanted.Programs = missing; len(missing) == 0 {
		return nil
	}
	loaded, err := ebpf.NewCollectionWithOptions(wanted, *l.options())
	if err != nil {
		return fmt.Errorf("load eBPF programs: %w", err)
	}
	defer loaded.Close()
	// Backwards, so that a running workload's sockets are tracked before any is redirected.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(loaded.Programs))) {
		attached, err := l.link(loaded.Programs[name], missing[name].AttachType)
		if err == nil {
			err = errors.Join(attached.Pin(l.pinOf(name)), attached.Close())
		}
		if err != nil {
			return fmt.Errorf("attach %s: %w", name, err)
		}
	}
	return nil
}

// link avoids link.AttachCgroup, which may fall back to an attachment that cannot be pinned.
func (l loader) link(program *ebpf.Program, hook ebpf.AttachType) (link.Link, error) {
	switch program.Type() {
	case ebpf.Tracing:
		return link.AttachTracing(link.TracingOptions{Program: program})
	case ebpf.LSM:
		return link.AttachLSM(link.LSMOptions{Program: program})
	}
	cgroup, err := os.Open(l.cgroup)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()
	return link.AttachRawLink(link.RawLinkOptions{Target: int(cgroup.Fd()), Program: program, Attach: hook})
}
