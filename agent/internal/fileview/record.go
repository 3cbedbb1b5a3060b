package fileview

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/confine"
)

// Record returns what the next agent needs to resume the view.
func (v *View) Record() *state.FileView {
	record := &state.FileView{Mode: int32(v.Mode), Home: []byte(v.Home), Project: []byte(v.Project), Folder: v.folder}
	if l := v.login; l != nil {
		record.Login = &state.Login{Path: []byte(l.path), OnHost: []byte(l.onHost), Keys: l.keys, Copied: l.isCopied, Tokens: l.tokens, TokenUrls: l.tokenURLs}
	}
	for _, file := range v.masked {
		record.Masked = append(record.Masked, &state.MaskedFile{Path: []byte(file.path), Format: file.format})
	}
	if v.Mode == Private {
		record.InUseSinceNs = v.inUseSince.UnixNano()
	}
	for _, a := range v.layout {
		record.Areas = append(record.Areas, &state.Area{
			Path: []byte(a.path), Kind: int32(a.kind), Staged: []byte(a.staged), Attributes: a.attributes, Masked: a.isMasked,
			Stubs: state.Bytes(a.stubs), Kept: state.Bytes(a.kept), Reason: a.reason,
		})
	}
	return record
}

// Resume takes over the view of a run that an earlier agent has started. Call it before Start.
// openStaging opens the staging that the run's supervisor holds. It is nil for a run that has ended.
func (vs *Views) Resume(
	record *state.FileView, owner privatecopy.Owner, viewer identity.Viewer, openStaging func() (*confine.Staging, error),
) (*View, error) {
	if openStaging != nil {
		if err := vs.takeStaging(openStaging); err != nil {
			return nil, err
		}
	}
	v := &View{
		Mode: Mode(record.GetMode()), Home: string(record.GetHome()), Project: string(record.GetProject()),
		views: vs, owner: owner, viewer: viewer, folder: record.GetFolder(),
	}
	for _, a := range record.GetAreas() {
		v.layout = append(v.layout, area{
			path: string(a.GetPath()), kind: kind(a.GetKind()), staged: string(a.GetStaged()), attributes: a.GetAttributes(),
			isMasked: a.GetMasked(), stubs: state.Strings(a.GetStubs()), kept: state.Strings(a.GetKept()), reason: a.GetReason(),
		})
	}
	if v.Mode == Private {
		v.resumeCopy(record, openStaging != nil)
	}
	if openStaging == nil {
		return v, nil
	}
	if l := record.GetLogin(); l != nil {
		v.login = &runLogin{
			path: string(l.GetPath()), onHost: string(l.GetOnHost()), keys: l.GetKeys(), isCopied: l.GetCopied(),
			tokens: l.GetTokens(), tokenURLs: l.GetTokenUrls(),
		}
		v.resumeLogin()
	}
	for _, file := range record.GetMasked() {
		v.masked = append(v.masked, maskedFile{string(file.GetPath()), file.GetFormat()})
	}
	vs.resumed[v.folder] = true
	return v, vs.staging.Do(func() error {
		v.watchStubs(v.layout.inEffect().mounts())
		return nil
	})
}

// takeStaging opens an earlier agent's, unless another run has given it already.
func (vs *Views) takeStaging(open func() (*confine.Staging, error)) (err error) {
	if vs.staging != nil {
		return nil
	}
	if vs.staging, err = open(); err != nil {
		return fmt.Errorf("take over its mounts: %w", err)
	}
	return nil
}

func (v *View) resumeCopy(record *state.FileView, isMounted bool) {
	c := v.views.copyOf(v.owner)
	defer c.mu.Unlock()
	c.hold()
	v.inUseSince = time.Unix(0, record.GetInUseSinceNs())
	c.since = v.inUseSince
	layers, _ := v.views.store.Layers(v.owner) // they serve only to name the run's changes
	for _, a := range v.layout {
		if !a.isOverlay() {
			continue
		}
		o := &overlay{folder: strings.TrimSuffix(a.staged, mergedFolder)}
		if a.kind == blank {
			o.noLower = errHidden
		}
		if at := slices.IndexFunc(layers, func(l privatecopy.Layer) bool { return overlayFolder(l) == o.folder }); at >= 0 {
			v.layers = append(v.layers, layers[at])
		}
		if isMounted {
			c.overlays[o.folder], v.views.resumed[o.folder] = o, true
		}
	}
}

// HoldMounted stands in for Resume, for a run whose view is not known. Since that run may use any of the earlier agent's
// overlays, all count as in use until release is called. So new runs share them, and none is mounted twice or emptied.
func (vs *Views) HoldMounted(openStaging func() (*confine.Staging, error)) (release func(), _ error) {
	if err := vs.takeStaging(openStaging); err != nil {
		return nil, err
	}
	var mounted []string
	err := vs.staging.Do(func() (err error) {
		mounted, err = filepath.Glob(overlaysFolder + "/*")
		return err
	})
	if err != nil {
		return nil, err
	}
	owners, err := vs.store.Owners()
	if err != nil {
		return nil, err
	}
	var held []privatecopy.Owner
	for _, owner := range owners {
		layers, _ := vs.store.Layers(owner) // no new run can mount one that cannot be read
		for _, layer := range layers {
			if folder := overlayFolder(layer); slices.Contains(mounted, folder) {
				vs.holdOverlay(owner, folder)
				held = append(held, owner)
			}
		}
	}
	return func() {
		for _, owner := range held {
			vs.release(owner)
		}
	}, nil
}

// holdOverlay keeps an earlier agent's overlay, and counts one more run for its owner.
func (vs *Views) holdOverlay(owner privatecopy.Owner, folder string) {
	c := vs.copyOf(owner)
	defer c.mu.Unlock()
	c.hold()
	vs.resumed[folder] = true
	if c.overlays[folder] == nil {
		c.overlays[folder] = &overlay{folder: folder}
	}
}
