package fileview

import (
	"cmp"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
)

// A kind is what a run gets in an area. Of two areas with one path, that of the later kind counts.
// Records hold these numbers.
type kind int32

const (
	// system is all that is in no area.
	system kind = 0
	// copied is an overlay of the host's folder and the private copy, and blank is one without the host's folder.
	copied kind = 10
	blank  kind = 11
	// ephemeral is a tmpfs that ends with the run.
	ephemeral kind = 12
	readOnly  kind = 20
	// listed is writable under a filesystem_policy, which needs no mount.
	listed kind = 21
	// hidden is a secret, and internal is openshell's own, which nothing opens.
	hidden   kind = 30
	writable kind = 40
	// pinned cannot be renamed, and guarded cannot be changed, where they would otherwise be writable.
	pinned   kind = 50
	guarded  kind = 51
	internal kind = 60
)

// An area is a file, or a folder with all below it that is in no other area. Its path has no links.
type area struct {
	path string
	kind kind
	// staged is the source of its mount in the staging. A hidden area has none if it needs no cover.
	staged     string
	attributes uint64
	// isMasked means that the mask of the overlay around a hidden area hides it.
	isMasked bool
	// stubs are the files of a hidden area whose opening is a denial. kept are those that it shows as they are.
	stubs, kept []string
	// reason says why a guarded area is.
	reason string
}

func (a area) isOverlay() bool { return a.kind == copied || a.kind == blank }

// reachesHost reports whether what is written in the area changes the host's files.
func (a area) reachesHost() bool { return a.kind == writable || a.kind == listed || a.kind == pinned }

// A layout is the areas of a run, each after those that hold it.
type layout []area

func sorted(areas []area) layout {
	slices.SortStableFunc(areas, func(a, b area) int { return cmp.Or(cmp.Compare(a.path, b.path), cmp.Compare(a.kind, b.kind)) })
	return areas
}

// at returns the innermost area that holds a path.
func (l layout) at(path string) (innermost area) {
	for _, a := range l {
		if project.Holds(a.path, path) && len(a.path) >= len(innermost.path) {
			innermost = a
		}
	}
	return innermost
}

func (l layout) isInternal(path string) bool {
	return slices.ContainsFunc(l, func(a area) bool { return a.kind == internal && project.Holds(a.path, path) })
}

// inEffect leaves out the areas that change nothing, and adds the pins that keep the others in place.
// The first of outer is the area that holds all of l, if there is one.
func (l layout) inEffect(outer ...area) layout {
	effective := layout(outer)
	for _, a := range l {
		around := effective.at(a.path)
		switch a.kind {
		case pinned, guarded:
			if !around.reachesHost() && (a.kind == pinned || !around.isOverlay()) {
				continue
			}
		case hidden, internal:
			if a.staged == "" || around.kind == hidden || around.kind == internal {
				continue
			}
		}
		if around.reachesHost() && !a.reachesHost() {
			effective = append(effective, pinsBetween(around.path, a.path)...)
		}
		effective = append(effective, a)
	}
	return effective
}

// pinsBetween pins the folders on the way to a path. A run could otherwise rename one, and the next run would miss the path.
func pinsBetween(top, path string) (pins []area) {
	for folder := filepath.Dir(path); len(folder) > len(top); folder = filepath.Dir(folder) {
		pins = append(pins, area{path: folder, kind: pinned})
	}
	slices.Reverse(pins)
	return pins
}

// mounts returns those that make up the areas in effect.
func (l layout) mounts() (mounts []confine.Mount) {
	var mounted layout
	for _, a := range l {
		around := mounted.at(a.path)
		m := confine.Mount{Path: a.path, From: a.path, Attributes: a.attributes, MakesTarget: around.isOverlay() || around.kind == ephemeral}
		if a.staged != "" {
			m.Source, m.From = confine.FromStaging, a.staged
		}
		switch a.kind {
		case hidden, internal:
			if (around.isOverlay() && a.isMasked) || around.kind == ephemeral {
				continue
			}
			m.MakesTarget = false
			m.Attributes |= unix.MOUNT_ATTR_RDONLY
		case readOnly, guarded:
			m.Attributes |= unix.MOUNT_ATTR_RDONLY
		}
		mounted = append(mounted, a)
		if a.kind != listed {
			mounts = append(mounts, m)
		}
	}
	return mounts
}

// isOpenedBy reports whether a grant gives more than the areas in effect do.
func (l layout) isOpenedBy(grant access.File) bool {
	a := l.at(grant.Path)
	switch {
	case grant.Use == access.Write:
		return !a.reachesHost()
	case a.kind == hidden:
		return !slices.ContainsFunc(a.kept, func(kept string) bool { return project.Holds(kept, grant.Path) })
	}
	return a.kind == blank || a.kind == ephemeral || a.kind == internal
}

// shares returns one for each grant that opens something, and the areas in effect with them.
// An area inside a grant stays as it is, so that a grant on a folder shows no secret in it.
func (l layout) shares(grants []access.File) (shares []confine.Share, effective layout) {
	// Of two grants on one path, that for writing comes first, and leaves the other nothing to open.
	slices.SortFunc(grants, func(a, b access.File) int { return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(b.Use, a.Use)) })
	effective = l.inEffect()
	for _, grant := range grants {
		if !effective.isOpenedBy(grant) {
			continue
		}
		top := area{path: grant.Path, kind: readOnly}
		if grant.Use == access.Write {
			top.kind = writable
		}
		inner := slices.DeleteFunc(slices.Clone(l), func(a area) bool { return a.path == top.path || !project.Holds(top.path, a.path) })
		areas := inner.inEffect(top)
		share := confine.Share(areas.mounts())
		share[0].MakesTarget = effective.canMake(top.path)
		shares = append(shares, share)
		effective = append(slices.DeleteFunc(effective, func(a area) bool { return project.Holds(top.path, a.path) }), areas...)
	}
	return shares, effective
}

// canMake reports whether a new file at a path would be in the private copy or a tmpfs, and not on the host.
func (l layout) canMake(path string) bool {
	mounted := slices.DeleteFunc(slices.Clone(l), func(a area) bool { return a.kind == hidden && a.isMasked })
	around := mounted.at(path)
	return around.isOverlay() || around.kind == ephemeral
}

// whyNotShared says why no grant can open a path, or returns "".
func (l layout) whyNotShared(path string) string {
	switch {
	case l.isInternal(path):
		return "it is openshell's own"
	case path == "/", path == "/run":
		return "it holds all of the run's own mounts; use --host-files"
	case isKernels(path):
		return "it is the kernel's"
	}
	return ""
}

func isKernels(path string) bool {
	isDevice := project.Holds("/dev", path) && !project.Holds("/dev/shm", path)
	return isDevice || project.Holds("/proc", path) || project.Holds("/sys", path)
}
