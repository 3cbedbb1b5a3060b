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
	// IsInbound means that it is a call from the network, and that the process listens at To.
	IsInbound bool
}

const (
	pathFilling      = uint32(hooksPathStatePATH_FILLING)
	pathReady        = uint32(hooksPathStatePATH_READY)
	pathBroken       = uint32(hooksPathStatePATH_BROKEN)
	pathInnerProgram = uint32(hooksPathStatePATH_INNER_PROGRAM)
	pathInnerScript  = uint32(hooksPathStatePATH_INNER_SCRIPT)
	inbound          = uint8(hooksSizeINBOUND)
	pathsPerRun      = uint64(hooksSizePATHS_PER_RUN)
)

func (h *Hooks) decode(raw *hooksAttempt) Attempt {
	attempt, ok := h.identities.Get(raw.Key.ChainHash)
	if !ok || attempt.Run != RunID(raw.Key.Run) {
		if attempt = h.identify(raw); attempt.Program != "" {
			h.identities.Add(raw.Key.ChainHash, attempt)
		}
	}
	attempt.To, attempt.UDP = netip.AddrPortFrom(raw.Key.Address.addr(), raw.Key.Port), raw.Key.Protocol&^inbound == unix.IPPROTO_UDP
	attempt.IsInbound = raw.Key.Protocol&inbound != 0
	return attempt
}

func (h *Hooks) identify(raw *hooksAttempt) Attempt {
	var chain []Process
	for i, id := range raw.Programs {
		program := h.pathOf(id)
		process := Process{Program: program.counted()}
		if process.Program == "" && program.isInner {
			process.Unverified = program.text // its script does not count either, as this is what runs it
		} else {
			process.Script = h.pathOf(raw.Scripts[i]).counted()
		}
		chain = append(chain, process)
	}
	subject := SubjectOf(chain)
	subject.Chain, subject.Cgroup = raw.Key.ChainHash, raw.Cgroup
	return Attempt{Run: RunID(raw.Key.Run), Subject: subject}
}

// Process is one of a line of processes, each the child of the next. Any of its paths may be empty.
type Process struct {
	Program, Script string
	// Unverified stands in for a Program in an inner sandbox whose path does not count.
	Unverified string
}

// SubjectOf names the first of a line of processes. If its path does not count, its nearest known ancestor takes its place.
func SubjectOf(chain []Process) access.Subject {
	subject := access.Subject{Unverified: chain[0].Unverified}
	if at := slices.IndexFunc(chain, func(p Process) bool { return p.Program != "" }); at > 0 && subject.Unverified != "" {
		chain = chain[at:]
	}
	subject.Program, subject.Script = chain[0].Program, chain[0].Script
	for i, process := range chain {
		if i > 0 && process.Program != "" {
			subject.Ancestors = append(subject.Ancestors, process.Program)
		}
		if process.Script != "" {
			subject.Scripts = append(subject.Scripts, process.Script)
		}
	}
	subject.Ancestors, subject.Scripts = slices.Clip(subject.Ancestors), slices.Clip(subject.Scripts)
	return subject
}

// A notedPath is a program or a script, as its process sees it.
type notedPath struct {
	text    string
	isInner bool
	// verify returns the path by which an inner one counts. If it is nil, that counts by none.
	verify func() string
}

var unknownPath = &notedPath{}

// counted returns the path that rules are matched against, or "".
func (p *notedPath) counted() string {
	switch {
	case !p.isInner:
		return p.text
	case p.verify == nil:
		return ""
	}
	return p.verify()
}

func (h *Hooks) pathOf(id uint64) *notedPath {
	if id == 0 {
		return unknownPath
	}
	if path, ok := h.paths.Get(id); ok {
		return path
	}
	var text hooksPathText
	// Another processor may be in the middle of copying it.
	for range 100 {
		if err := h.maps.Paths.Lookup(id, &text); err != nil {
			return unknownPath
		}
		if text.State != pathFilling {
			return h.cachePath(id, &text)
		}
		time.Sleep(100 * time.Microsecond)
	}
	return unknownPath
}

// cachePath reads no file.
func (h *Hooks) cachePath(id uint64, text *hooksPathText) *notedPath {
	path := &notedPath{text: text.path(), isInner: text.State == pathInnerProgram || text.State == pathInnerScript}
	if path.isInner && path.text != "" {
		path.verify = h.verifierOf(id, text)
	}
	h.paths.Add(id, path)
	return path
}

func (t *hooksPathText) path() string {
	if t.State == pathFilling || t.State == pathBroken || t.Length == 0 || int(t.Length) > len(t.Parts) {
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
		if !h.paths.Contains(id) {
			h.cachePath(id, text)
		}
		if text.State == pathInnerProgram { // a script's goes with its process
			_ = remove(h.maps.Origins, id)
		}
		removed[RunID(text.Run)]++
		return true
	})
	for run, count := range removed {
		err = errors.Join(err, h.maps.Reclaimed.Put(run, count))
	}
	return err
}
