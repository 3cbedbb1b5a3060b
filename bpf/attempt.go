package bpf

import (
	"errors"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Attempt is a process's try at a destination, as the kernel saw it at that moment.
type Attempt struct {
	Run RunID
	To  netip.AddrPort
	UDP bool
	// Chain is the same for two attempts only if their run, program, ancestors and scripts are.
	Chain uint64
	// Program is the path of the executable, or empty if it has none.
	Program string
	// Ancestors are the executables of its living parents in the run, nearest first.
	Ancestors []string
	// Scripts are the paths by which it and they were started, where those were scripts.
	Scripts []string
	// Script is the program's own among those, or empty.
	Script string

	ids *hooksAttempt // the kernel's, for all of these
}

// As in maps.h.
const (
	pathFilling = 0
	pathReady   = 1
	pathsPerRun = 2048
)

func (h *Hooks) decode(raw *hooksAttempt) Attempt {
	attempt, ok := h.identities.Get(raw.Key.ChainHash)
	if !ok || attempt.Run != RunID(raw.Key.Run) {
		if attempt = h.identify(raw); attempt.Program != "" {
			h.identities.Add(raw.Key.ChainHash, attempt)
		}
	}
	attempt.To, attempt.UDP = netip.AddrPortFrom(raw.Key.Address.addr(), raw.Key.Port), raw.Key.Protocol == unix.IPPROTO_UDP
	return attempt
}

func (h *Hooks) identify(raw *hooksAttempt) Attempt {
	known := func(ids []uint64) (paths []string) {
		for _, id := range ids {
			if path := h.pathOf(id); path != "" {
				paths = append(paths, path)
			}
		}
		return slices.Clip(paths)
	}
	return Attempt{
		Run:       RunID(raw.Key.Run),
		Chain:     raw.Key.ChainHash,
		Program:   h.pathOf(raw.Programs[0]),
		Ancestors: known(raw.Programs[1:]),
		Scripts:   known(raw.Scripts[:]),
		Script:    h.pathOf(raw.Scripts[0]),
		ids:       new(*raw),
	}
}

func (h *Hooks) pathOf(id uint64) string {
	if id == 0 {
		return ""
	}
	if path, ok := h.paths.Get(id); ok {
		return path
	}
	var text hooksPathText
	// Another processor may be in the middle of copying it.
	for range 100 {
		if err := h.maps.Paths.Lookup(id, &text); err != nil {
			return ""
		}
		if text.State != pathFilling {
			h.paths.Add(id, text.path())
			return text.path()
		}
		time.Sleep(100 * time.Microsecond)
	}
	return ""
}

func (t *hooksPathText) path() string {
	if t.State != pathReady || t.Length == 0 || int(t.Length) > len(t.Parts) {
		return ""
	}
	parts := strings.Split(unsafe.String((*byte)(unsafe.Pointer(&t.Parts[0])), t.Length-1), "\x00")
	if climbsAfterAName(parts[0]) {
		return ""
	}
	slices.Reverse(parts)
	return path.Clean("/" + strings.Join(parts, "/"))
}

// A script's path is as its caller wrote it. In "a/../b", a may be a link to anywhere.
func climbsAfterAName(written string) bool {
	named := false
	for part := range strings.SplitSeq(written, "/") {
		if part == ".." && named {
			return true
		}
		named = named || (part != ".." && part != "." && part != "")
	}
	return false
}

// reclaimPaths moves a run's paths to the cache once it has used half of its share.
// The kernel adds those that are still in use again.
func (h *Hooks) reclaimPaths(run RunID, added uint64) error {
	var removed uint64
	if err := h.maps.Reclaimed.Lookup(run, &removed); err != nil || added-removed < pathsPerRun/2 {
		return err
	}
	err := removeIf(h.maps.Paths, func(id uint64, text *hooksPathText) bool {
		if RunID(text.Run) != run || text.State == pathFilling {
			return false
		}
		h.paths.Add(id, text.path())
		removed++
		return true
	})
	return errors.Join(err, h.maps.Reclaimed.Put(run, removed))
}
