package review

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A family is a decided chunk and its follow-ups.
type family struct {
	parent    *store.Chunk
	followUps []*store.Chunk // newest first
}

func familyOf(parent *store.Chunk, related []*store.Chunk) family {
	f := family{parent: parent}
	for _, chunk := range related {
		if chunk.ParentID == parent.ID {
			f.followUps = append(f.followUps, chunk)
		}
	}
	return f
}

// members returns those with a status, the parent first. Follow-ups that fell with
// the parent are forgotten once it is approved again, because nobody refused them.
func (f family) members(status store.Status) []*store.Chunk {
	return slices.DeleteFunc(append([]*store.Chunk{f.parent}, f.followUps...), func(chunk *store.Chunk) bool {
		return chunk.Status != status || (chunk.EndedWithParent && f.parent.Status == store.Approved)
	})
}

func (f family) reasons(status store.Status) reasons {
	set := reasons{}
	for _, chunk := range f.members(status) {
		maps.Copy(set, reasonsFor(chunk))
	}
	return set
}

// holder returns the first member of a status that has one of some reasons, or else the parent.
func (f family) holder(status store.Status, wanted reasons) *store.Chunk {
	for _, chunk := range f.members(status) {
		if wanted.meets(reasonsFor(chunk)) {
			return chunk
		}
	}
	return f.parent
}

// placeUnder gives a proposal to the member of a family that would fix its denial,
// and opens a follow-up if none would.
func (s *submission) placeUnder(f family, p *store.Chunk) (*store.Chunk, error) {
	countOn := func(chunk *store.Chunk) (*store.Chunk, error) { return chunk, s.count(chunk, p) }
	asked, granted := reasonsFor(p), f.reasons(store.Approved)
	missing := asked.without(granted)
	if len(missing) == 0 {
		return countOn(f.holder(store.Approved, asked.without(reasonsFor(f.parent))))
	}
	refused := f.reasons(store.Rejected).without(granted)
	if missing.within(refused) {
		return countOn(f.holder(store.Rejected, missing))
	}
	if needed, err := s.needsFollowUp(f.parent, p); err != nil {
		return nil, err
	} else if !needed {
		return countOn(f.parent)
	}

	rule, inherited := s.followUpRule(f.parent, p, refused)
	if rule == nil {
		return countOn(f.holder(store.Rejected, missing))
	}
	p.Rule, p.Inherited, p.ParentID = rule, inherited, f.parent.ID
	setFindings(p, s.network, p.Findings)
	if pending := f.members(store.Pending); len(pending) > 0 {
		return pending[0], s.gather(pending[0], p)
	}
	return p, s.open(p)
}

// followUpRule returns a rule with an approved parent's reasons and the proposal's,
// less those that a reviewer refused. It is nil if what is left is no valid rule.
func (s *submission) followUpRule(parent, p *store.Chunk, refused reasons) (_ *sandboxv1.NetworkPolicyRule, inherited bool) {
	template := parent.Rule
	if parent.Edited { // it may be wider than what was seen
		template = p.Rule
	}
	if parent.Status == store.Approved && !parent.Edited { // first choice, unless it is too large
		endpoint, inherited := combine(parent, p)
		leaveOut(endpoint, refused)
		if rule, err := s.withEndpoint(template, endpoint); err == nil {
			return rule, inherited
		}
	}
	endpoint := proto.CloneOf(p.Endpoint())
	leaveOut(endpoint, refused)
	rule, _ := s.withEndpoint(template, endpoint) // a refusal comes with no rule
	return rule, p.Inherited
}

// needsFollowUp reports whether a new reason is what stands in a proposal's way.
func (s *submission) needsFollowUp(parent, p *store.Chunk) (bool, error) {
	if covered, err := s.isCovered(p); err != nil || covered {
		return false, err
	}
	if parent.Status == store.Approved {
		return true, nil
	}
	active, err := s.activePolicy()
	if err != nil {
		return false, err
	}
	return active.allowsName(s.ctx, p)
}
