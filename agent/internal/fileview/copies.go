package fileview

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/confine"
)

// idleTimeout is how long a private copy stays mounted after its last run. By then the kernel
// has written out what the run wrote, and a run that follows soon starts faster.
const idleTimeout = time.Minute

// A mountedCopy is the overlays of one private copy. Runs share them, since an upper folder can be in only one.
type mountedCopy struct {
	mu       sync.Mutex
	runs     int
	since    time.Time
	overlays map[string]*overlay // by their folders
	idle     *time.Timer
}

// copyOf returns an owner's, locked.
func (vs *Views) copyOf(owner privatecopy.Owner) *mountedCopy {
	for {
		stored, _ := vs.copies.LoadOrStore(owner, &mountedCopy{overlays: map[string]*overlay{}})
		c := stored.(*mountedCopy)
		c.mu.Lock()
		if c.overlays != nil {
			return c
		}
		c.mu.Unlock() // it has just been unmounted
	}
}

// WhileUnmounted implements [privatecopy.Mounts].
func (vs *Views) WhileUnmounted(owner privatecopy.Owner, change func() error) error {
	c := vs.copyOf(owner)
	defer c.mu.Unlock()
	if c.runs > 0 {
		return privatecopy.ErrInUse
	}
	for folder, o := range c.overlays {
		if err := o.unmount(vs.staging); err != nil {
			return err
		}
		delete(c.overlays, folder)
	}
	defer vs.copies.Delete(owner)
	c.overlays = nil
	return change()
}

// hold counts one more run. It returns since when the copy has had runs without a break.
func (c *mountedCopy) hold() time.Time {
	if c.runs++; c.runs == 1 {
		c.since = time.Now()
	}
	if c.idle != nil {
		c.idle.Stop()
	}
	return c.since
}

// release counts one run less.
func (vs *Views) release(owner privatecopy.Owner) {
	c := vs.copyOf(owner)
	defer c.mu.Unlock()
	if c.runs--; c.runs > 0 {
		return
	}
	c.idle = time.AfterFunc(idleTimeout, func() {
		if err := vs.WhileUnmounted(owner, func() error { return nil }); err != nil && !errors.Is(err, privatecopy.ErrInUse) {
			vs.logger.Warn("private copy not unmounted", "error", err)
		}
	})
}

// A mountedLayer is a run's use of an overlay.
type mountedLayer struct {
	*overlay
	layer privatecopy.Layer
	// unmasked are paths inside it that need covers.
	unmasked []string
}

// mountLayer returns the overlay for a place. The copy must be locked, and held by the run.
// hidden are the paths, inside the place, that the mask is for.
func (vs *Views) mountLayer(c *mountedCopy, owner privatecopy.Owner, request overlayRequest, hidden []string) (m mountedLayer, err error) {
	isShared := c.runs > 1
	var noDisk error
	m.layer, noDisk = vs.store.Layer(owner, request.path, request.variant(), request.isTemporary)
	m.overlay = c.overlays[overlayFolder(m.layer)]
	isOtherFolder := m.overlay != nil && m.lower != "" && m.lower != identityOf(request.info)
	showsTooMuch := m.overlay != nil && request.kind == blank && m.noLower == nil
	if isShared && (isOtherFolder || showsTooMuch) {
		m.layer, noDisk = vs.store.Layer(owner, request.path, fmt.Sprint(identityOf(request.info), " ", request.kind), request.isTemporary)
		m.overlay = c.overlays[overlayFolder(m.layer)]
	}
	var outdated []string
	if !isShared && noDisk == nil {
		outdated = copiesOfPlaceholders(m.layer, request.masked)
	}
	if m.overlay != nil && !isShared && (!m.fits(request) || len(outdated) > 0) {
		if err := m.unmount(vs.staging); err != nil {
			return m, err
		}
		delete(c.overlays, m.folder)
		m.overlay = nil
	}
	for _, path := range outdated {
		_ = m.layer.Drop(path) // then the run has the placeholders of an earlier one
	}
	if m.overlay == nil {
		if m.overlay, err = mountOverlay(vs.staging, m.layer, noDisk, request); err == nil {
			c.overlays[m.folder] = m.overlay
		}
		return m, err
	}
	err = vs.staging.Do(func() (err error) {
		if m.mask == nil || !m.mask.equal(request.mask) {
			m.unmasked, err = m.extendMask(request.mask, hidden)
		}
		return errors.Join(err, confine.DropCachedNames(m.folder+mergedFolder))
	})
	return m, err
}

// fits reports whether an overlay is just what a new one would be.
func (o *overlay) fits(request overlayRequest) bool {
	hasSameLower := o.lower == identityOf(request.info) && (request.kind == blank) == (o.noLower != nil)
	return hasSameLower && o.noDisk == nil && o.mask != nil && o.mask.equal(request.mask)
}

// variant keeps apart the copies of a caller that has another folder at the path than the host, as with systemd's PrivateTmp=.
func (p place) variant() string {
	if onHost, err := os.Stat(p.path); err == nil && identityOf(onHost) == identityOf(p.info) {
		return ""
	}
	return identityOf(p.info)
}
