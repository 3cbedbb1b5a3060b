package bpf

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// GrantID names the kernel's permission for connections to one server.
type GrantID uint64

// AddGrant lets nothing through until the attempts that are like this one get a shortcut to it.
// name is the one that its TLS clients may ask for.
func (h *Hooks) AddGrant(like Attempt, name string, server netip.Addr) (GrantID, error) {
	id, grant := GrantID(rand.Uint64()|1), newGrant(name, server)
	grant.Attempt = hooksAttempt{Key: like.key(), Programs: like.ids.Programs, Scripts: like.ids.Scripts}
	return id, h.maps.Grants.Update(id, grant, ebpf.UpdateNoExist)
}

func newGrant(name string, server netip.Addr) *hooksGrant {
	grant := &hooksGrant{Server: toAddress(server)}
	grant.NameLength = uint32(copy(grant.Name.Text[:len(grant.Name.Text)-1], name))
	return grant
}

func (a Attempt) key() hooksAttemptKey {
	return hooksAttemptKey{Run: uint64(a.Run), ChainHash: a.Chain, Address: toAddress(a.To.Addr()), Port: a.To.Port(), Protocol: unix.IPPROTO_TCP}
}

// AddShortcut sends the attempts that are like this one straight to a grant's server, for
// a while. The server's address must be of the same family as the attempt's.
func (h *Hooks) AddShortcut(like Attempt, grant GrantID, life time.Duration) error {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		return err
	}
	return h.maps.Shortcuts.Put(like.key(), hooksShortcut{Grant: uint64(grant), Until: uint64(now.Nano() + life.Nanoseconds())})
}

// RemoveShortcut leaves the connections that have taken it open.
func (h *Hooks) RemoveShortcut(like Attempt) error { return remove(h.maps.Shortcuts, like.key()) }

// Uses returns how many connections a grant has had, and how many of them are open.
func (h *Hooks) Uses(id GrantID) (opened, open uint64) {
	var grant hooksGrant
	_ = h.maps.Grants.Lookup(id, &grant) // one that is gone has none
	return grant.Opened, grant.Opened - grant.Closed
}

// Cut ends some grants, and resets their connections.
func (h *Hooks) Cut(ids ...GrantID) (err error) {
	ended := map[uint64]bool{}
	for _, id := range ids {
		ended[uint64(id)], err = true, errors.Join(err, remove(h.maps.Grants, id))
	}
	if len(ids) == 0 {
		return nil
	}
	return errors.Join(err, h.links.reset(func(grant uint64) bool { return ended[grant] }))
}

// cutAll is for when nobody knows any longer why the grants were made.
func (h *Hooks) cutAll() error {
	return errors.Join(
		removeIf(h.maps.Shortcuts, func(hooksAttemptKey, *hooksShortcut) bool { return true }),
		removeIf(h.maps.Grants, func(uint64, *hooksGrant) bool { return true }),
		removeIf(h.maps.Clearances, func(hooksStreamKey, *hooksClearance) bool { return true }),
		h.links.reset(func(uint64) bool { return true }))
}

// Opening is what the kernel makes of a client's first bytes.
type Opening uint32

// The openings, numbered as in maps.h. Those before OpensTLS are undecided.
const (
	OpensTLS Opening = iota + 4
	OpensOther
	// Referred means that a direct connection would wait for the agent to read it.
	Referred
)

const (
	// MaxTrialBytes is the largest packet that TryOpening takes.
	MaxTrialBytes = 3072
	// MaxUndecidedBytes is how much a direct connection may send before it is either understood or referred.
	MaxUndecidedBytes = len(hooksLink{}.Prefix)

	ethernetHeaderBytes = 14
)

// TryOpening runs the very check of a direct connection on some packets' payloads.
func (h *Hooks) TryOpening(name string, packets [][]byte) Opening {
	h.trying.Lock()
	defer h.trying.Unlock()
	var stage uint32
	err := h.maps.Trials.Put(uint32(0), &hooksTrial{Grant: *newGrant(name, netip.IPv6Unspecified())})
	for _, packet := range packets {
		if err == nil && len(packet) > 0 {
			stage, err = h.tryOpening.Run(&ebpf.RunOptions{Data: append(make([]byte, ethernetHeaderBytes), packet...)})
		}
	}
	if err != nil {
		return Referred
	}
	return Opening(stage)
}
