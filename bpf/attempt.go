package bpf

import (
	"errors"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
)

// Attempt is a process's try at a destination, as the kernel saw it at that moment.
type Attempt struct {
	access.Subject
	Run RunID
	To  netip.AddrPort
	UDP bool
}

const (
	pathFilling = uint32(hooksPathStatePATH_FILLING)
	pathReady   = uint32(hooksPathStatePATH_READY)
	pathsPerRun = uint64(hooksSizePATHS_PER_RUN)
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
	return Attempt{Run: RunID(raw.Key.Run), Subject: access.Subject{
		Chain:     raw.Key.ChainHash,
		Program:   h.pathOf(raw.Programs[0]),
		Ancestors: known(raw.Programs[1:]),
		Scripts:   known(raw.Scripts[:]),
		Script:    h.pathOf(raw.Scripts[0]),
	}}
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

// reclaimPaths moves paths from the kernel to the cache: those of each run that has used half of its share,
// and all of them once the runs together have used an eighth of the table. The kernel adds those that are still in use again.
func (h *Hooks) reclaimPaths(usages map[RunID]hooksUsage) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	removed, total := map[RunID]uint64{}, uint64(0)
	for run, usage := range usages {
		var count uint64
		if h.maps.Reclaimed.Lookup(run, &count) == nil {
			removed[run] = count
			total += usage.PathsAdded - min(count, usage.PathsAdded)
		}
	}
	if total < uint64(h.maps.Paths.MaxEntries()/8) {
		maps.DeleteFunc(removed, func(run RunID, count uint64) bool { return usages[run].PathsAdded < count+pathsPerRun/2 })
	}
	if len(removed) == 0 {
		return nil
	}
	err := removeIf(h.maps.Paths, func(id uint64, text *hooksPathText) bool {
		if _, isChosen := removed[RunID(text.Run)]; !isChosen || text.State == pathFilling {
			return false
		}
		h.paths.Add(id, text.path())
		removed[RunID(text.Run)]++
		return true
	})
	for run, count := range removed {
		err = errors.Join(err, h.maps.Reclaimed.Put(run, count))
	}
	return err
}
