package enforce_test

import (
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/openshell/openshell/bpf"
)

// A fakeKernel has the tables of routes, permits and shortcuts. While isFull, none takes a new entry.
type fakeKernel struct {
	sync.Mutex
	isFull    bool
	fallsBack bool
	routes    map[netip.AddrPort]bool
	lastID    bpf.PermitID
	permits   map[bpf.PermitID]*fakePermit
	shortcuts map[bpf.ShortcutKey]fakeShortcut
}

type fakePermit struct {
	key  bpf.ShortcutKey
	name string
	open uint64
}

type fakeShortcut struct {
	permit bpf.PermitID
	ends   time.Time
}

func newFakeKernel() *fakeKernel {
	return &fakeKernel{
		routes: map[netip.AddrPort]bool{}, permits: map[bpf.PermitID]*fakePermit{}, shortcuts: map[bpf.ShortcutKey]fakeShortcut{},
	}
}

func (k *fakeKernel) add(put func()) error {
	k.Lock()
	defer k.Unlock()
	if k.isFull {
		return syscall.E2BIG
	}
	put()
	return nil
}

func (k *fakeKernel) change(do func()) error {
	k.Lock()
	defer k.Unlock()
	do()
	return nil
}

func (k *fakeKernel) AddRoute(to netip.AddrPort) error { return k.add(func() { k.routes[to] = true }) }
func (k *fakeKernel) SetFallback(on bool) error        { return k.change(func() { k.fallsBack = on }) }
func (*fakeKernel) CanJudge(string, [][]byte) bool     { return true }

func (k *fakeKernel) RemoveRoute(to netip.AddrPort) error {
	return k.change(func() { delete(k.routes, to) })
}

func (k *fakeKernel) AddPermit(key bpf.ShortcutKey, name string, _ netip.Addr) (id bpf.PermitID, err error) {
	err = k.add(func() {
		k.lastID++
		id = k.lastID
		k.permits[id] = &fakePermit{key: key, name: name}
	})
	return id, err
}

func (k *fakeKernel) AddShortcut(key bpf.ShortcutKey, permit bpf.PermitID, life time.Duration) error {
	return k.add(func() { k.shortcuts[key] = fakeShortcut{permit, time.Now().Add(life)} })
}

func (k *fakeKernel) RemoveShortcut(key bpf.ShortcutKey) error {
	return k.change(func() { delete(k.shortcuts, key) })
}

func (k *fakeKernel) Uses(id bpf.PermitID) (opened, open uint64) {
	k.Lock()
	defer k.Unlock()
	if permit := k.permits[id]; permit != nil {
		return permit.open, permit.open
	}
	return 0, 0
}

func (k *fakeKernel) Revoke(ids ...bpf.PermitID) error {
	return k.change(func() {
		for _, id := range ids {
			delete(k.permits, id)
		}
	})
}

// connect does what the hook would. It returns the permit of a direct connection, or else whether the agent is asked.
func (k *fakeKernel) connect(key bpf.ShortcutKey) (direct bpf.PermitID, isRouted bool) {
	k.Lock()
	defer k.Unlock()
	shortcut := k.shortcuts[key]
	if permit := k.permits[shortcut.permit]; permit != nil && time.Now().Before(shortcut.ends) {
		permit.open++
		return shortcut.permit, false
	}
	return 0, k.fallsBack || k.routes[key.To]
}

// nameOf returns the name that a permit is for, or "" if it has been revoked.
func (k *fakeKernel) nameOf(id bpf.PermitID) string {
	k.Lock()
	defer k.Unlock()
	if permit := k.permits[id]; permit != nil {
		return permit.name
	}
	return ""
}
