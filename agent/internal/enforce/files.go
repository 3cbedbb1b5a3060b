package enforce

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// fileParts is what a revision says about files and sockets, and when its timed capability ends.
type fileParts struct {
	base   *sandboxv1.FileRules
	grants []*sandboxv1.FileGrant
	// user has those of base that are from the user's own policy file.
	user *sandboxv1.FileRules
	// nestedUntilMs is zero unless only a timed approval allows inner sandboxes.
	nestedUntilMs int64
}

// filePartsOf reads a config. One that has only a policy, as a locked run's, has no grants.
func filePartsOf(config *sandboxv1.GetSandboxConfigResponse) fileParts {
	if config.GetBaseFiles() == nil && len(config.GetFileGrants()) == 0 {
		return fileParts{base: config.GetPolicy().GetFiles(), nestedUntilMs: config.GetNestedUntilMs()}
	}
	return fileParts{config.GetBaseFiles(), config.GetFileGrants(), config.GetUserFiles(), config.GetNestedUntilMs()}
}

// check refuses what this version does not understand, as that might be a restriction.
func (f fileParts) check() error {
	if len(f.base.ProtoReflect().GetUnknown()) > 0 {
		return errors.New("files has fields that this version does not know")
	}
	for _, path := range slices.Concat(f.base.GetWrite(), f.base.GetRead(), f.base.GetHide(), f.base.GetSockets()) {
		if err := policy.CheckFilePath(path); err != nil {
			return err
		}
	}
	for _, grant := range f.grants {
		if err := checkGrant(grant); err != nil {
			return err
		}
	}
	return nil
}

func checkGrant(grant *sandboxv1.FileGrant) error {
	if !isHide(grant) && !access.FileOf(grant.GetKind(), grant.GetAccess(), grant.GetPath()).IsSet() {
		return fmt.Errorf("a grant has the unknown kind %.20q or access %.20q", grant.GetKind(), grant.GetAccess())
	}
	if why := access.WhyNotGrantable(grant.GetPath()); why != "" {
		return fmt.Errorf("%.80q cannot be granted: %s", grant.GetPath(), why)
	}
	return nil
}

func isHide(grant *sandboxv1.FileGrant) bool {
	return grant.GetKind() == apiconst.File && grant.GetAccess() == apiconst.Hide
}

// narrowedTo returns parts that open only what both do, and hide what either does. later may be invalid.
func (f fileParts) narrowedTo(later fileParts) fileParts {
	narrowed := fileParts{base: policy.IntersectFiles(f.base, later.base), nestedUntilMs: min(f.nestedUntilMs, later.nestedUntilMs)}
	narrowed.user = policy.IntersectFiles(f.user, later.user)
	if narrowed.base != nil {
		narrowed.base.Hide = slices.DeleteFunc(narrowed.base.Hide, func(path string) bool { return policy.CheckFilePath(path) != nil })
	}
	for _, grant := range f.grants {
		again := findGrant(later.grants, grant)
		switch {
		case again == nil && isHide(grant):
			narrowed.grants = append(narrowed.grants, grant)
		case again == nil:
		case endsBefore(again, grant) != isHide(grant): // the earlier end of what opens, and the later of a hide
			narrowed.grants = append(narrowed.grants, again)
		default:
			narrowed.grants = append(narrowed.grants, grant)
		}
	}
	for _, grant := range later.grants {
		if isHide(grant) && checkGrant(grant) == nil && findGrant(f.grants, grant) == nil {
			narrowed.grants = append(narrowed.grants, grant)
		}
	}
	return narrowed
}

// findGrant returns the grant that gives the same as another, whatever its end, or nil.
func findGrant(grants []*sandboxv1.FileGrant, like *sandboxv1.FileGrant) *sandboxv1.FileGrant {
	for _, grant := range grants {
		if grant.GetPath() == like.GetPath() && grant.GetKind() == like.GetKind() && grant.GetAccess() == like.GetAccess() {
			return grant
		}
	}
	return nil
}

func endsBefore(a, b *sandboxv1.FileGrant) bool {
	return a.GetExpiresAtMs() != 0 && (b.GetExpiresAtMs() == 0 || a.GetExpiresAtMs() < b.GetExpiresAtMs())
}

// setFiles takes parts less the grants that have ended, and brings nextExpiry forward for the others.
// It changes only a snapshot that is not in force yet.
func (s *Snapshot) setFiles(parts fileParts) {
	s.files = fileParts{base: parts.base, user: parts.user}
	if parts.nestedUntilMs > 0 && s.noteExpiry(time.UnixMilli(parts.nestedUntilMs)) {
		s.files.nestedUntilMs = parts.nestedUntilMs
	}
	for _, grant := range parts.grants {
		if grant.GetExpiresAtMs() == 0 || s.noteExpiry(time.UnixMilli(grant.GetExpiresAtMs())) {
			s.files.grants = append(s.files.grants, grant)
		}
	}
	s.BaseFiles, s.UserFiles, s.FileGrants = s.files.base, s.files.user, policy.EffectiveGrants(s.files.grants)
}

// withoutFiles returns a policy less its key files. It returns nil for nil.
func withoutFiles(p *sandboxv1.SandboxPolicy) *sandboxv1.SandboxPolicy {
	if p.GetFiles() == nil {
		return p
	}
	p = proto.CloneOf(p)
	p.Files = nil
	return p
}

// RejectsFile reports whether a reviewer has rejected the proposal for a use of a file or a socket.
func (s *Snapshot) RejectsFile(file access.File) bool {
	return file.IsSet() && len(s.rejections[access.Key{File: file}]) > 0
}
