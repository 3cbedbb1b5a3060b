package bpf

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// PermitID names the kernel's permission for connections to one server.
type PermitID uint64

// ShortcutKey is the connects of one chain of programs in a run to one destination.
type ShortcutKey struct {
	Run   RunID
	Chain uint64
	To    netip.AddrPort
}

func (k ShortcutKey) raw() hooksAttemptKey {
	return hooksAttemptKey{
		Run: uint64(k.Run), ChainHash: k.Chain, Address: toAddress(k.To.Addr()), Port: k.To.Port(), Protocol: unix.IPPROTO_TCP,
	}
}

// AddPermit lets nothing through until its key gets a shortcut to it. name is the one that its TLS clients may ask for.
func (h *Hooks) AddPermit(key ShortcutKey, name string, server netip.Addr) (PermitID, error) {
	id, permit := PermitID(rand.Uint64()|1), newPermit(name, server)
	permit.Key = key.raw()
	return id, h.maps.Permits.Update(id, permit, ebpf.UpdateNoExist)
}

func newPermit(name string, server netip.Addr) *hooksPermit {
	permit := &hooksPermit{Server: toAddress(server)}
	permit.NameLength = uint32(copy(permit.Name.Text[:len(permit.Name.Text)-1], name))
	return permit
}

// AddShortcut sends a key's connects straight to a permit's server, for
// a while. The server's address must be of the same family as the key's.
func (h *Hooks) AddShortcut(key ShortcutKey, permit PermitID, life time.Duration) error {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		return err
	}
	return h.maps.Shortcuts.Put(key.raw(), hooksShortcut{Permit: uint64(permit), Until: uint64(now.Nano() + life.Nanoseconds())})
}

// RemoveShortcut leaves the connections that have taken it open.
func (h *Hooks) RemoveShortcut(key ShortcutKey) error { return remove(h.maps.Shortcuts, key.raw()) }

// Uses returns how many connections a permit has had, and how many of them are open.
func (h *Hooks) Uses(id PermitID) (opened, open uint64) {
	var permit hooksPermit
	_ = h.maps.Permits.Lookup(id, &permit) // one that is gone has none
	return permit.Opened, permit.Opened - permit.Closed
}

// Revoke removes some permits, and resets their connections.
func (h *Hooks) Revoke(ids ...PermitID) (err error) {
	for _, id := range ids {
		err = errors.Join(err, remove(h.maps.Permits, id))
	}
	return errors.Join(err, h.conns.reset(isAmong(ids)))
}

// RevokeAllBut revokes every other permit, and removes all shortcuts. It resets all referred
// connections too, since the agent that has read their first bytes is gone.
func (h *Hooks) RevokeAllBut(kept []PermitID) error {
	isKept := isAmong(kept)
	return errors.Join(
		removeIf(h.maps.Shortcuts, func(hooksAttemptKey, *hooksShortcut) bool { return true }),
		removeIf(h.maps.Permits, func(id uint64, _ *hooksPermit) bool { return !isKept(&hooksConn{Permit: id}) }),
		removeIf(h.maps.Clearances, func(hooksStreamKey, *hooksClearance) bool { return true }),
		h.conns.reset(func(conn *hooksConn) bool { return !isKept(conn) || Opening(conn.Stream.Stage) == Referred }))
}

func isAmong(permits []PermitID) func(*hooksConn) bool {
	set := map[PermitID]bool{}
	for _, id := range permits {
		set[id] = true
	}
	return func(conn *hooksConn) bool { return set[PermitID(conn.Permit)] }
}

// Opening is what the kernel makes of a client's first bytes.
type Opening uint32

// The openings. Those before OpensTLS are undecided.
const (
	OpensTLS   = Opening(hooksStageSTAGE_TLS)
	OpensOther = Opening(hooksStageSTAGE_OTHER)
	// Referred means that a direct connection would wait for the agent to read it.
	Referred = Opening(hooksStageSTAGE_REFERRED)
)

const (
	// MaxTrialBytes is how much of a packet TryOpening reads.
	MaxTrialBytes = 3072
	// maxUndecidedBytes is how much a direct connection may send before it is either understood or referred.
	maxUndecidedBytes = len(hooksConn{}.Prefix)

	ethernetHeaderBytes = 14
)

// CanJudge reports whether the kernel would pass a connection that began with these packets, without the agent.
func (h *Hooks) CanJudge(name string, packets [][]byte) bool {
	opening := h.TryOpening(name, packets)
	if opening < OpensTLS {
		return len(slices.Concat(packets...)) <= maxUndecidedBytes
	}
	return opening != Referred
}

// TryOpening runs the very check of a direct connection on some packets' payloads.
func (h *Hooks) TryOpening(name string, packets [][]byte) Opening {
	h.trying.Lock()
	defer h.trying.Unlock()
	var stage uint32
	err := h.maps.Trials.Put(uint32(0), &hooksTrial{Permit: *newPermit(name, netip.IPv6Unspecified())})
	for _, packet := range packets {
		if err == nil && len(packet) > 0 {
			packet = packet[:min(len(packet), MaxTrialBytes)]
			stage, err = h.tryOpening.Run(&ebpf.RunOptions{Data: append(make([]byte, ethernetHeaderBytes), packet...)})
		}
	}
	if err != nil {
		return Referred
	}
	return Opening(stage)
}
