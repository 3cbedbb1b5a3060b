package enforce

import (
	"time"

	"github.com/openshell/openshell/internal/access"
)

// AllowsNested reports whether runs may make inner sandboxes, by the policy's key or by an approval.
func (s *Snapshot) AllowsNested() bool {
	if s.Ceiling != nil && !s.Ceiling.GetNested() {
		return false
	}
	return s.lasting.GetNested() || time.Now().UnixMilli() < s.files.nestedUntilMs
}

// RejectsCapability reports whether a reviewer has rejected the proposal for a capability.
func (s *Snapshot) RejectsCapability(name string) bool {
	return name != "" && len(s.rejections[access.Key{Capability: name}]) > 0
}
