package review

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A proposalTree is a decided proposal and its follow-ups.
type proposalTree struct {
	parent    *store.Proposal
	followUps []*store.Proposal // newest first
}

func treeOf(parent *store.Proposal, related []*store.Proposal) proposalTree {
	f := proposalTree{parent: parent}
	for _, proposal := range related {
		if proposal.ParentID == parent.ID {
			f.followUps = append(f.followUps, proposal)
		}
	}
	return f
}

// members returns those with a status, the parent first. Follow-ups that were revoked with
// the parent are forgotten once it is approved again, because nobody refused them.
func (f proposalTree) members(status store.Status) []*store.Proposal {
	return slices.DeleteFunc(append([]*store.Proposal{f.parent}, f.followUps...), func(proposal *store.Proposal) bool {
		return proposal.Status != status || (proposal.EndedWithParent && f.parent.Status == store.Approved)
	})
}

func (f proposalTree) permissions(status store.Status) permissions {
	set := permissions{}
	for _, proposal := range f.members(status) {
		maps.Copy(set, permissionsFor(proposal))
	}
	return set
}

// holder returns the first member of a status that has one of some permissions, or else the parent.
func (f proposalTree) holder(status store.Status, wanted permissions) *store.Proposal {
	for _, proposal := range f.members(status) {
		if wanted.meets(permissionsFor(proposal)) {
			return proposal
		}
	}
	return f.parent
}

// assignUnder gives a candidate to the member of a tree that would fix its denial,
// and opens a follow-up if none would.
func (s *submission) assignUnder(f proposalTree, candidate *store.Proposal) (*store.Proposal, error) {
	countOn := func(proposal *store.Proposal) (*store.Proposal, error) { return proposal, s.count(proposal, candidate) }
	asked, granted := permissionsFor(candidate), f.permissions(store.Approved)
	missing := asked.without(granted)
	if len(missing) == 0 {
		return countOn(f.holder(store.Approved, asked.without(permissionsFor(f.parent))))
	}
	refused := f.permissions(store.Rejected).without(granted)
	if missing.within(refused) {
		return countOn(f.holder(store.Rejected, missing))
	}
	needed, err := s.needsFollowUp(f.parent, candidate)
	if err != nil {
		return nil, err
	}
	if !needed {
		return countOn(f.parent)
	}

	rule, inherited := s.followUpRule(f.parent, candidate, refused)
	if rule == nil {
		return countOn(f.holder(store.Rejected, missing))
	}
	candidate.Rule, candidate.Inherited, candidate.ParentID = rule, inherited, f.parent.ID
	setFindings(candidate, s.network, candidate.Findings)
	if pending := f.members(store.Pending); len(pending) > 0 {
		return pending[0], s.merge(pending[0], candidate)
	}
	return candidate, s.open(candidate)
}

// followUpRule returns a rule with an approved parent's permissions and the candidate's,
// less those that a reviewer refused. It is nil if what is left is no valid rule.
func (s *submission) followUpRule(
	parent, candidate *store.Proposal, refused permissions,
) (_ *sandboxv1.NetworkPolicyRule, inherited bool) {
	template := parent.Rule
	if parent.Edited { // it may be wider than what was seen
		template = candidate.Rule
	}
	if parent.Status == store.Approved && !parent.Edited { // first choice, unless it is too large
		endpoint, inherited := combine(parent, candidate)
		leaveOut(endpoint, refused)
		if rule, err := s.withEndpoint(template, endpoint); err == nil {
			return rule, inherited
		}
	}
	endpoint := proto.CloneOf(candidate.Endpoint())
	leaveOut(endpoint, refused)
	rule, _ := s.withEndpoint(template, endpoint) // the rule is nil after an error
	return rule, candidate.Inherited
}

// needsFollowUp reports whether a new permission is what stands in a candidate's way.
func (s *submission) needsFollowUp(parent, candidate *store.Proposal) (bool, error) {
	covered, err := s.isCovered(candidate)
	if err != nil || covered {
		return false, err
	}
	if parent.Status == store.Approved {
		return true, nil
	}
	active, err := s.activePolicy()
	if err != nil {
		return false, err
	}
	return active.allowsName(s.ctx, candidate)
}
