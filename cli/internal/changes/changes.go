// Package changes compares a private copy with the host's files, and writes it over them.
//
// It acts with the rights of the process, and follows no link on the host. A hostile command
// chose all that is in the copy, and may still be changing it.
package changes

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Action is what a change would do to the host.
type Action string

// The actions. What turns a file into a folder, or back, is a deletion and an addition.
const (
	Added   Action = "added"
	Changed Action = "changed"
	Deleted Action = "deleted"
)

// Type is what is at a path. It is empty if nothing is.
type Type string

// The types.
const (
	File   Type = "file"
	Folder Type = "folder"
	Link   Type = "link"
	// Special is a FIFO, a socket or a device.
	Special Type = "special"
	// TooDeep is a folder whose paths could be longer than the kernel takes.
	TooDeep Type = "too-deep"
)

// Item is what the host has at a path, or what a run sees there.
type Item struct {
	Type        Type
	Permissions uint32
	Size        int64
	// Target is a link's.
	Target string

	modified time.Time
	// entry holds the content. If it is nil, the host does, at hostPath.
	entry    *agentv1.EntryVersion
	hostPath string
	// inode and inodeChanged tell whether the host's file is still the same.
	inode        uint64
	inodeChanged time.Time
}

// IsInCopy reports whether the copy itself holds the item. In a renamed folder, the host may.
func (i Item) IsInCopy() bool { return i.entry != nil }

// Change is one path at which a run sees something other than the host has.
type Change struct {
	Path   string
	Action Action
	// Host is empty for an addition, and Copy for a deletion.
	Host, Copy Item
	// Cache is the well-known cache that the path is in, or empty.
	Cache string
	// IsConflict means that the host's file may have changed since a run first changed it.
	IsConflict bool
	// IsSecret means that the change involves a file of the host that is hidden from runs.
	IsSecret bool
	// Below is how many of the next changes are inside this folder, and so imply it.
	Below int
	// PartOf is a folder further up that a run deleted, replaced or renamed as a whole, or empty.
	PartOf string

	// isBlocked means that the host has something else at the path of an addition.
	isBlocked bool
}

// Item returns what is added, what a file is changed into, or what is deleted.
func (c Change) Item() Item {
	if c.Action == Deleted {
		return c.Host
	}
	return c.Copy
}

// IsOnlyInCopy reports whether discarding the path's own entry would undo the change.
func (c Change) IsOnlyInCopy() bool { return c.Action == Added && c.Copy.IsInCopy() && !c.isBlocked }

// CanBeTaken is false for what is never made on the host.
func (c Change) CanBeTaken() bool { return c.Copy.Type != Special && c.Copy.Type != TooDeep }

// Source gives the content of the copy's files.
type Source interface {
	// Read calls receive for each piece of a file, in order, and passes over its holes.
	Read(ctx context.Context, entry *agentv1.EntryVersion, receive func(offset int64, data []byte) error) error
}

// Copy is the entries of a private copy, as the agent lists them.
type Copy struct {
	Source Source
	// Paths are what was selected. None means everything.
	Paths []string
	// Hides reports whether a file of the host is hidden from runs.
	Hides func(path string) bool

	layers  []*layer
	isInUse bool
}

type layer struct {
	id, path string
	top      node
	folders  map[string]*node
}

// node is an entry, and what is in it.
type node struct {
	*agentv1.CopyEntry
	children map[string]*node
}

// Add takes the next part of the agent's list.
func (c *Copy) Add(part *agentv1.ListEntriesResponse) error {
	if len(c.layers) == 0 || c.layers[len(c.layers)-1].id != part.GetLayerId() {
		l := &layer{id: part.GetLayerId(), path: string(part.GetLayerPath()), top: node{children: map[string]*node{}}}
		l.folders = map[string]*node{".": &l.top}
		c.layers = append(c.layers, l)
	}
	l := c.layers[len(c.layers)-1]
	c.isInUse = c.isInUse || part.GetInUse()
	for _, entry := range part.GetEntries() {
		path := string(entry.GetPath())
		parent := l.folders[filepath.Dir(path)]
		if parent == nil || !filepath.IsLocal(path) || path != filepath.Clean(path) || path == "." {
			return fmt.Errorf("the agent lists %q out of place", path)
		}
		n := &node{CopyEntry: entry}
		if entry.GetKind() == agentv1.EntryKind_ENTRY_KIND_FOLDER {
			n.children = map[string]*node{}
			l.folders[path] = n
		}
		parent.children[filepath.Base(path)] = n
	}
	return nil
}

// IsWithin reports whether a path is top, or below it.
func IsWithin(path, top string) bool {
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(top, "/"))
	return ok && (rest == "" || rest[0] == '/')
}

// Selects reports whether a path is at or below one that was selected.
func (c *Copy) Selects(path string) bool {
	return len(c.Paths) == 0 || slices.ContainsFunc(c.Paths, func(chosen string) bool { return IsWithin(path, chosen) })
}

// LeadsToSelected reports whether a path is at or above one that was named.
func (c *Copy) LeadsToSelected(path string) bool {
	return slices.ContainsFunc(c.Paths, func(chosen string) bool { return IsWithin(chosen, path) })
}

// SelectsALayer reports whether all of the home folder, or of a temporary folder, is selected.
func (c *Copy) SelectsALayer() bool {
	return slices.ContainsFunc(c.layers, func(l *layer) bool { return c.Selects(l.path) })
}

// Has reports whether the copy has an entry at or below a path, be it a change or not.
func (c *Copy) Has(path string) bool {
	return slices.ContainsFunc(c.layers, func(l *layer) bool {
		if IsWithin(l.path, path) {
			return len(l.top.children) > 0
		}
		inner, err := filepath.Rel(l.path, path)
		parent := l.folders[filepath.Dir(inner)]
		return err == nil && parent != nil && parent.children[filepath.Base(inner)] != nil
	})
}

// Set is the changes of a copy, in the order of their paths, and a folder before what is in it.
type Set struct {
	Changes []Change

	copy  *Copy
	spans []span
	// unlisted are the paths of deleted, replaced or renamed folders that this user cannot read on the host.
	unlisted []string
}

// span says which changes come from one entry and those inside it.
type span struct {
	entry    *agentv1.EntryVersion
	from, to int
}

// Choice says, for each change of a set, whether it is wanted.
type Choice []bool

// Choose applies wants to all but the folders that are implied. Such a folder is
// added if anything in it is, and deleted if everything in it is.
func (s *Set) Choose(wants func(Change) bool) Choice {
	chosen, chosenFrom := make(Choice, len(s.Changes)), make([]int, len(s.Changes)+1)
	for i, change := range slices.Backward(s.Changes) {
		chosenBelow := chosenFrom[i+1] - chosenFrom[i+1+change.Below]
		switch {
		case change.Below == 0:
			chosen[i] = wants(change)
		case change.Action == Added:
			chosen[i] = chosenBelow > 0
		default:
			chosen[i] = chosenBelow == change.Below
		}
		chosenFrom[i] = chosenFrom[i+1]
		if chosen[i] {
			chosenFrom[i]++
		}
	}
	return chosen
}

// Listed returns the chosen changes, less the folders that are implied.
func (s *Set) Listed(chosen Choice) (listed []Change) {
	for i, change := range s.Changes {
		if chosen[i] && change.Below == 0 {
			listed = append(listed, change)
		}
	}
	return listed
}

// Spent returns the entries that differ from the host in nothing once the chosen changes are taken.
func (s *Set) Spent(taken Choice) (entries []*agentv1.EntryVersion) {
	leftBefore := make([]int, len(s.Changes)+1)
	for i := range s.Changes {
		leftBefore[i+1] = leftBefore[i]
		if !taken[i] {
			leftBefore[i+1]++
		}
	}
	for _, span := range s.spans {
		if leftBefore[span.to] == leftBefore[span.from] {
			entries = append(entries, span.entry)
		}
	}
	return entries
}
