package fileview

import (
	"time"

	"github.com/openshell/openshell/agent/internal/privatecopy"
)

// InUseSince implements [privatecopy.Mounts].
func (vs *Views) InUseSince(owner privatecopy.Owner) time.Time {
	stored, isMounted := vs.copies.Load(owner)
	if !isMounted {
		return time.Time{}
	}
	c := stored.(*mountedCopy)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.runs == 0 {
		return time.Time{}
	}
	return c.since
}
