package bpf

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	lru "github.com/hashicorp/golang-lru/v2"
)

// Hooks is the programs on one cgroup, and their maps. They are pinned, so they
// go on denying after Close and after the process dies. It is safe for concurrent use.
type Hooks struct {
	// NoScripts says why rules cannot name scripts, and is nil if they can. Activate sets it.
	NoScripts error
	// NoFileRefusals says why no [FileRefusal] is reported, and is nil if they are. Activate sets it.
	NoFileRefusals error
	// NoDirect says why no connection can go straight to its server, and is nil if they can.
	NoDirect error
	// LostSockets means that an earlier build kept its sockets' states in a form that this one cannot read.
	// In an attached workload, this build's programs would take those for sockets from before the attachment.
	LostSockets bool
	// IsFresh means that no earlier process has left maps, so that they hold only what this one adds.
	IsFresh bool

	cgroup           string
	loader           loader
	maps             hooksMaps
	conns            *connTable
	owns, tryOpening *ebpf.Program
	describe         *ebpf.Program
	noteNetwork      *ebpf.Program
	identities       *lru.Cache[uint64, Attempt] // by chain
	paths            *lru.Cache[uint64, *notedPath]

	handler                          Handler
	denialRing, socketRing, fileRing *ring
	fileHook                         fileHook

	trying sync.Mutex

	// mu guards tallies, and is held over no handler.
	mu      sync.Mutex
	tallies map[RunID]*tally
}

const pathCacheSize, identityCacheSize = 16384, 1024

// Open creates the maps for a cgroup, or takes over those that are pinned. It mounts a bpffs at pins.
// The programs of an earlier build stay in force until Activate, so add its runs in between.
func Open(cgroup, pins string) (*Hooks, error) {
	spec, err := loadHooks()
	if err != nil {
		return nil, err
	}
	var key [8]byte
	_, _ = rand.Read(key[:]) // never fails
	if err := spec.Variables[hooksVarHashKey].Set(binary.NativeEndian.Uint64(key[:])); err != nil {
		return nil, err
	}
	if err := spec.Variables[hooksVarFileCalls].Set(fileCalls()); err != nil {
		return nil, err
	}
	folders, err := openPins(pins)
	if err != nil {
		return nil, err
	}
	if err := folders.takeMaps(spec); err != nil {
		return nil, err
	}
	isFresh := folders.isEmpty()
	h := &Hooks{IsFresh: isFresh, cgroup: cgroup, loader: loader{spec, folders, btf.NewCache()}, tallies: map[RunID]*tally{}}
	h.LostSockets = folders.wasLeft(hooksMapSockets) || folders.wasLeft(hooksMapConns)
	h.paths, _ = lru.New[uint64, *notedPath](pathCacheSize) // fails only for a size below one
	h.identities, _ = lru.New[uint64, Attempt](identityCacheSize)
	var loaded struct {
		hooksMaps
		Owns        *ebpf.Program `ebpf:"owns_listener"`
		TryOpening  *ebpf.Program `ebpf:"try_opening"`
		Describe    *ebpf.Program `ebpf:"describe"`
		NoteNetwork *ebpf.Program `ebpf:"note_network"`
	}
	if err := spec.LoadAndAssign(&loaded, h.loader.options()); err != nil {
		return nil, fmt.Errorf("create eBPF maps: %w", err)
	}
	h.maps, h.owns, h.tryOpening, h.describe = loaded.hooksMaps, loaded.Owns, loaded.TryOpening, loaded.Describe
	h.noteNetwork = loaded.NoteNetwork
	h.NoDirect = probeReset()
	if err := h.openMaps(); err != nil {
		return nil, errors.Join(err, h.closeMaps())
	}
	return h, nil
}

func (h *Hooks) openMaps() (err error) {
	if h.conns, err = mapConns(h.maps.Conns); err != nil {
		return err
	}
	if err := h.dropFlows(); err != nil {
		return err
	}
	if err := h.loadTallies(); err != nil {
		return err
	}
	if h.denialRing, err = newRing(h.maps.Events); err != nil {
		return err
	}
	if h.fileRing, err = newRing(h.maps.FileEvents); err != nil {
		return err
	}
	h.socketRing, err = newRing(h.maps.SocketEvents)
	return err
}

// Activate puts the programs on the cgroup, each in place of an earlier build's, with no moment in between.
// A process below that cgroup has no network until its own cgroup is added as a run.
func (h *Hooks) Activate() error {
	onRuns := ofTypes(ebpf.CGroupSockAddr, ebpf.CGroupSock, ebpf.SockOps, ebpf.CGroupSKB, ebpf.CGroupDevice)
	err := h.loader.attach(h.cgroup, "", func(p *ebpf.ProgramSpec) bool {
		return onRuns(p) && !guardsAbstractSockets(p)
	})
	if err != nil {
		return err
	}
	h.NoScripts = h.loader.attach(h.cgroup, "", func(p *ebpf.ProgramSpec) bool {
		return p.Type == ebpf.Tracing && p.Name != hooksProgOnCallEnd && !guardsFamilies(p)
	})
	h.NoFileRefusals = h.fileHook.load(h.loader, h.unpinnedMaps())
	h.loader.kernelTypes = nil // they are large
	return nil
}

// RemoveEarlierBuilds removes what is left of them, after Activate and the guards on Unix sockets.
// An attached workload keeps their programs until HookTop or UnhookTop.
func (h *Hooks) RemoveEarlierBuilds() error { return h.loader.pins.removeEarlier("") }

func (h *Hooks) unpinnedMaps() map[string]*ebpf.Map {
	return map[string]*ebpf.Map{
		hooksMapFileEvents: h.maps.FileEvents, hooksMapFileWatches: h.maps.FileWatches,
		hooksMapFileRepeats: h.maps.FileRepeats, hooksMapFileScratch: h.maps.FileScratch,
	}
}

// Close lets go of the hooks, which stay in force. Refused files are no longer recorded.
func (h *Hooks) Close() error {
	return errors.Join(h.fileHook.close(), h.fileRing.close(), h.denialRing.close(), h.socketRing.close(), h.closeMaps())
}

func (h *Hooks) closeMaps() error {
	return errors.Join(h.maps.Close(), h.owns.Close(), h.tryOpening.Close(), h.describe.Close(), h.noteNetwork.Close())
}
