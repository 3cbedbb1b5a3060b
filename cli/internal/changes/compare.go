package changes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/secretfiles"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Compare finds the selected changes.
func (c *Copy) Compare(ctx context.Context) (*Set, error) {
	set := &Set{copy: c}
	slices.SortStableFunc(c.layers, func(a, b *layer) int { return strings.Compare(a.path, b.path) })
	for _, l := range c.layers {
		top := place{path: l.path, lower: l.path, node: &l.top}
		host, _ := onHost(l.path) // what cannot be reached shows at each entry
		if err := (comparison{ctx, set, l}).visitInside(top, host.Type == Folder); err != nil {
			return nil, err
		}
	}
	return set, nil
}

// comparison adds one layer's changes to a set.
type comparison struct {
	ctx   context.Context
	set   *Set
	layer *layer
}

// place is a path, and what the folders above it mean for it.
type place struct {
	path string
	// node is the copy's entry, or nil.
	node *node
	// lower is the host's path that shows through here, or empty. In a renamed folder it is not path.
	lower string
	// nearest is node, or else that of the nearest folder that has one.
	nearest       *node
	cache, partOf string
	// movedAt is the last time that the host may have moved a folder above it into place.
	movedAt time.Time
}

// visit takes whether the host has the path's folder.
func (c comparison) visit(p place, mayBeOnHost bool) error {
	isSelected := c.set.copy.Selects(p.path)
	if !isSelected && !c.set.copy.LeadsToSelected(p.path) {
		return nil
	}
	var host Item
	view, err := c.viewAt(&p)
	if err == nil && mayBeOnHost {
		host, err = onHost(p.path)
	}
	switch {
	case errors.Is(err, fs.ErrPermission): // what is out of this user's reach is a change that cannot be taken
		host = Item{}
	case err != nil:
		return fmt.Errorf("%s: %w", p.path, err)
	}
	from := len(c.set.Changes)
	switch {
	case host.Type == Folder || view.Type == Folder:
		err = c.visitFolder(p, host, view, isSelected)
	case isSelected && !c.isSame(p, host, view):
		c.add(p, host, view)
	}
	if p.node != nil && isSelected {
		c.set.spans = append(c.set.spans, span{c.versionOf(p.node), from, len(c.set.Changes)})
	}
	return cmp.Or(err, c.ctx.Err())
}

// visitFolder handles a path at which the host, the copy or both have a folder.
func (c comparison) visitFolder(p place, host, view Item, isSelected bool) error {
	// Renaming a folder changes its inode, and neither its content nor the times of what is in it.
	if host.Type == Folder && !host.inodeChanged.Equal(host.modified) && host.inodeChanged.After(p.movedAt) {
		p.movedAt = host.inodeChanged
	}
	folder := -1
	switch {
	case host.Type == view.Type:
	case view.Type == Folder:
		if host.Type != "" && isSelected {
			c.add(p, host, Item{})
		}
		folder = c.add(p, Item{}, view)
		c.set.Changes[folder].isBlocked = host.Type != ""
	case isSelected:
		folder = c.add(p, host, Item{})
	}
	if err := c.visitInside(p, host.Type == Folder); err != nil {
		return err
	}
	if folder >= 0 {
		c.set.Changes[folder].Below = len(c.set.Changes) - folder - 1
		if !isSelected && c.set.Changes[folder].Below == 0 {
			c.set.Changes = c.set.Changes[:folder]
		}
	}
	if isSelected && view.Type != Folder && view.Type != "" {
		c.set.Changes[c.add(p, Item{}, view)].isBlocked = true
	}
	return nil
}

func (c comparison) visitInside(p place, isOnHost bool) error {
	var own map[string]*node
	if p.node != nil {
		own = p.node.children
	}
	names := slices.Collect(maps.Keys(own))
	if p.lower != p.path { // otherwise all that the copy does not name is the same
		for folder, exists := range map[string]bool{p.path: isOnHost, p.lower: p.lower != ""} {
			if !exists {
				continue
			}
			more, err := namesOnHost(folder)
			if errors.Is(err, fs.ErrPermission) {
				c.set.unlisted = append(c.set.unlisted, p.path)
			} else if err != nil {
				return err
			}
			names = append(names, more...)
			p.partOf = cmp.Or(p.partOf, p.path)
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		inner := p
		inner.path, inner.node = filepath.Join(p.path, name), own[name]
		inner.nearest = cmp.Or(inner.node, p.nearest)
		if p.lower != "" {
			inner.lower = filepath.Join(p.lower, name)
		}
		if inner.cache == "" && inner.nearest.GetCache() {
			inner.cache = inner.path
		}
		if err := c.visit(inner, isOnHost); err != nil {
			return err
		}
	}
	return nil
}

var entryTypes = map[agentv1.EntryKind]Type{
	agentv1.EntryKind_ENTRY_KIND_FILE: File, agentv1.EntryKind_ENTRY_KIND_FOLDER: Folder, agentv1.EntryKind_ENTRY_KIND_LINK: Link,
	agentv1.EntryKind_ENTRY_KIND_TOO_DEEP: TooDeep, agentv1.EntryKind_ENTRY_KIND_UNSPECIFIED: Special,
}

// viewAt returns what a run sees at a place. It leaves in p.lower the host's folder that shows through in it, if any.
func (c comparison) viewAt(p *place) (view Item, err error) {
	n, lower := p.node, p.lower
	p.lower = ""
	if n != nil && n.GetKind() == agentv1.EntryKind_ENTRY_KIND_DELETION {
		return Item{}, nil
	}
	if n != nil {
		view = Item{
			Type: entryTypes[n.GetKind()], Permissions: n.GetPermissions() & 0o777, Size: n.GetSize(), Target: string(n.GetTarget()),
			modified: time.Unix(0, n.GetModifiedNs()), entry: c.versionOf(n),
		}
		switch redirect := string(n.GetRedirect()); {
		case view.Type != Folder, n.GetOpaque():
			lower = ""
		case strings.HasPrefix(redirect, "/"):
			lower = filepath.Join(c.layer.path, filepath.Clean(redirect))
		case redirect != "" && lower != "":
			lower = filepath.Join(filepath.Dir(lower), filepath.Base(redirect))
		}
	}
	if lower == "" {
		return view, nil
	}
	below, err := onHost(lower)
	if below.Type == Folder {
		p.lower = lower
	}
	if n == nil {
		return below, err
	}
	return view, err
}

func (c comparison) versionOf(n *node) *agentv1.EntryVersion {
	return &agentv1.EntryVersion{LayerId: c.layer.id, Path: n.GetPath(), Version: n.GetVersion()}
}

// isSame takes two items of which neither is a folder.
func (c comparison) isSame(p place, host, view Item) bool {
	switch {
	case host.Type != view.Type:
		return false
	case host.Type != File:
		return host.Target == view.Target
	case host.Size != view.Size:
		return c.isStandIn(host, view)
	case host.Permissions != view.Permissions:
		return false
	case p.cache != "" && !c.set.copy.LeadsToSelected(p.cache): // a cache may be huge, and is not taken unless it is named
		return host.modified.Equal(view.modified)
	}
	return c.set.copy.hasSameContent(c.ctx, view, host)
}

// isStandIn reports whether a file is still the empty, masked or redacted one that a run found in place of a secret.
func (c comparison) isStandIn(host, view Item) bool {
	const maxRedacted = 1 << 20
	if view.entry == nil || !c.set.copy.Hides(host.hostPath) || max(host.Size, view.Size) > maxRedacted {
		return false
	}
	secret, hostErr := c.set.copy.content(c.ctx, host)
	shown, copyErr := c.set.copy.content(c.ctx, view)
	return hostErr == nil && copyErr == nil && (credential.IsOnlyPlaceholders(string(shown)) || string(shown) == secretfiles.Redact(string(secret)))
}

// add returns the index of the new change.
func (c comparison) add(p place, host, view Item) int {
	change := Change{Path: p.path, Action: Changed, Host: host, Copy: view, Cache: p.cache, PartOf: p.partOf}
	switch {
	case host.Type == "":
		change.Action = Added
	case view.Type == "":
		change.Action = Deleted
	}
	if host.Type != "" && host.Type != Folder {
		first := time.Unix(0, p.nearest.GetFirstChangeNs())
		change.IsConflict = p.nearest.GetWasAbsent() || !host.inodeChanged.Before(first) || !p.movedAt.Before(first)
		change.IsSecret = c.set.copy.Hides(p.path)
	}
	// The run has renamed a folder with a secret in it. To take that would put the secret where nothing hides it.
	if view.hostPath != "" && view.Type != Folder && c.set.copy.Hides(view.hostPath) {
		change.IsSecret = true
	}
	c.set.Changes = append(c.set.Changes, change)
	return len(c.set.Changes) - 1
}
