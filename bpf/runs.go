package bpf

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// RunID is the id of a command's cgroup, which is its folder's inode number. An attached workload has one that no cgroup has.
type RunID uint64

// SandboxID groups the runs that share routes, names and listeners. It is not zero.
type SandboxID uint64

// Run says how the hooks treat a run.
type Run struct {
	Sandbox SandboxID
	// Routes is the table that it goes by, if that is not its sandbox's.
	Routes SandboxID
	// Connections to ProxyPort on loopback go to [Proxy].
	ProxyPort uint16
	// RelayAll sends to [Relay] also what has no route.
	RelayAll bool
	// Attached is for a run that is given to [Hooks.Attach].
	Attached bool
	// IsNested is for a run that may make inner sandboxes.
	IsNested bool
	// ReportsForbiddenFiles makes a [FileRefusal] of EACCES too, also when a file is read or executed.
	ReportsForbiddenFiles bool
}

// AddRun makes a cgroup a run. If it is one already, it keeps its counts.
func (h *Hooks) AddRun(run RunID, how Run) error {
	entry := hooksRun{Sandbox: uint64(how.Sandbox), Routes: uint64(cmp.Or(how.Routes, how.Sandbox)), ProxyPort: how.ProxyPort}
	if how.RelayAll {
		entry.RelayAll = 1
	}
	if how.Attached {
		entry.Attached = 1
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.tallies[run] == nil {
		h.tallies[run] = newTally()
	}
	h.tallies[run].isNested = how.IsNested
	err := addIfMissing(h.maps.Reclaimed, run, uint64(0))
	if err == nil {
		err = addIfMissing(h.maps.Usages, run, hooksUsage{})
	}
	if err == nil {
		err = h.maps.Runs.Put(run, entry)
	}
	if err == nil && !how.Attached {
		err = h.watchFiles(run, how.ReportsForbiddenFiles)
	}
	if errors.Is(err, unix.E2BIG) {
		return fmt.Errorf("the host is at its limit of %d runs", h.maps.Runs.MaxEntries())
	}
	return err
}

// Runs lists what AddRun has added, in this process or an earlier one.
func (h *Hooks) Runs() []RunID {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Keys(h.tallies))
}

// RemoveRun forgets a run whose processes have ended. Sweep first, or its last denials are lost.
func (h *Hooks) RemoveRun(run RunID) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	filesErr, originsErr := h.unwatchFiles(run), h.removeOrigins(run)
	delete(h.tallies, run)
	id := uint64(run)
	return errors.Join(filesErr, originsErr,
		remove(h.maps.Runs, run), remove(h.maps.Usages, run), remove(h.maps.Reclaimed, run),
		removeIf(h.maps.Paths, func(_ uint64, text *hooksPathText) bool { return text.Run == id }),
		removeIf(h.maps.Denials, func(key hooksAttemptKey, _ *hooksAttempt) bool { return key.Run == id }),
		removeIf(h.maps.Settled, func(key hooksAttemptKey, _ *uint64) bool { return key.Run == id }),
		removeIf(h.maps.SocketFiles, func(file hooksSocketFile, _ *uint8) bool { return file.Run == id }))
}

// Throttled returns how many of a run's connections and queries came too fast for the agent.
func (h *Hooks) Throttled(run RunID) uint64 {
	var usage hooksUsage
	_ = h.maps.Usages.Lookup(run, &usage) // a run that is gone has none
	return usage.Throttled
}

// Table is one sandbox's part of the maps.
type Table struct {
	maps    *hooksMaps
	owns    *ebpf.Program
	sandbox uint64
}

// Table returns a sandbox's routes and names.
func (h *Hooks) Table(sandbox SandboxID) Table { return Table{&h.maps, h.owns, uint64(sandbox)} }

func (t Table) route(to netip.AddrPort) hooksRoute {
	return hooksRoute{Sandbox: t.sandbox, Address: toAddress(to.Addr()), Port: to.Port()}
}

// AddRoute sends connections to a destination to [Relay], where they were refused at once.
// The unspecified IPv6 address stands for every address but 127.0.0.1 and ::1.
func (t Table) AddRoute(to netip.AddrPort) error { return t.maps.Routes.Put(t.route(to), uint8(1)) }

// RemoveRoute undoes AddRoute.
func (t Table) RemoveRoute(to netip.AddrPort) error { return remove(t.maps.Routes, t.route(to)) }

// SetFallback has every destination count as routed, or no longer.
func (t Table) SetFallback(on bool) error {
	if on {
		return t.maps.Fallbacks.Put(t.sandbox, uint8(1))
	}
	return remove(t.maps.Fallbacks, t.sandbox)
}

// Routes lists what AddRoute has added, in this process or an earlier one.
func (t Table) Routes() (routes []netip.AddrPort, err error) {
	err = each(t.maps.Routes, func(route hooksRoute, _ *uint8) {
		if route.Sandbox == t.sandbox {
			routes = append(routes, netip.AddrPortFrom(route.Address.addr(), route.Port))
		}
	})
	return routes, err
}

// OwnsListener reports whether a TCP connection to a loopback address would reach the sandbox itself.
func (t Table) OwnsListener(at netip.AddrPort) bool {
	question, err := binary.Append(make([]byte, ethernetHeaderBytes), binary.NativeEndian, t.route(at))
	if err != nil {
		return false
	}
	answer, err := t.owns.Run(&ebpf.RunOptions{Data: question})
	return err == nil && answer == 1
}

// SaveName keeps the name behind a synthetic address for the next agent.
func (t Table) SaveName(synthetic netip.Addr, name string) error {
	var value hooksName
	copy(value.Text[:len(value.Text)-1], name)
	return t.maps.Names.Put(hooksNameKey{Sandbox: t.sandbox, Address: toAddress(synthetic)}, &value)
}

// RemoveName undoes SaveName.
func (t Table) RemoveName(synthetic netip.Addr) error {
	return remove(t.maps.Names, hooksNameKey{Sandbox: t.sandbox, Address: toAddress(synthetic)})
}

// Names returns what SaveName has kept.
func (t Table) Names() (map[netip.Addr]string, error) {
	names := map[netip.Addr]string{}
	err := each(t.maps.Names, func(key hooksNameKey, name *hooksName) {
		if key.Sandbox == t.sandbox {
			names[key.Address.addr()] = unix.ByteSliceToString(name.Text[:])
		}
	})
	return names, err
}
