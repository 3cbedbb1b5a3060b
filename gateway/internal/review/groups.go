package review

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

const maxTitleBytes = 1024

// GroupID returns the id of a proposal's group, which is a hash of its title, or "" if it is in none.
func GroupID(proposal *store.Proposal) string {
	if proposal.GroupTitle == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(proposal.GroupTitle))
	return hex.EncodeToString(sum[:6])
}

// joinGroup puts a proposal into a group, unless it has one. Whoever has seen the group must look at it again.
func (c *change) joinGroup(proposal *store.Proposal, title string) {
	if proposal.GroupTitle == "" && title != "" && !needsOwnApproval(proposal) {
		c.sandbox.DraftVersion++
		proposal.GroupTitle, proposal.GroupVersion = title, c.sandbox.DraftVersion
	}
}

// Annotate adds a model's text and groups to pending proposals. It can change nothing else.
func (s *Service) Annotate(ctx context.Context, request *controlv1.AnnotateChunksRequest) error {
	if err := checkLength("annotations", len(request.GetAnnotations())); err != nil {
		return err
	}
	_, err := s.update(ctx, WithID(request.GetSandboxId()), "", func(c *change) error {
		for _, note := range request.GetAnnotations() {
			said, title := shorten(text.Printable(note.GetModelText())), text.Printable(note.GetGroupTitle())
			if err := checkWholeID(note.GetChunkId()); err != nil {
				return err
			}
			if err := checkText("a group's title", title, maxTitleBytes); err != nil {
				return err
			}
			proposal, err := FindProposal(c.tx, c.sandbox, note.GetChunkId())
			if hasCode(err, NotFound) || (err == nil && (proposal.Status != store.Pending || !proposal.HasRule())) {
				continue
			} else if err != nil {
				return err
			}
			proposal.ModelText = cmp.Or(said, proposal.ModelText)
			if proposal.SecurityNotes == "" { // a group must not hide a risk among harmless ones
				c.joinGroup(proposal, title)
			}
			if err := c.tx.SaveEvidence(proposal); err != nil {
				return err
			}
			c.topics |= watch.Records
		}
		return nil
	})
	return err
}

// members returns the proposals of a group, oldest first. It is named by its title, or by a unique start of its id.
func (d *decisionTx) members(group string) ([]*store.Proposal, error) {
	proposals, err := d.tx.Proposals(d.sandbox.ID, "")
	if err != nil {
		return nil, err
	}
	proposals = slices.DeleteFunc(proposals, func(proposal *store.Proposal) bool {
		return proposal.GroupTitle != group && !strings.HasPrefix(GroupID(proposal), strings.ToLower(group))
	})
	if len(proposals) == 0 {
		return nil, errorf(NotFound, "sandbox %q has no group %s", d.sandbox.Name, quote(group))
	}
	inOtherGroup := func(proposal *store.Proposal) bool { return proposal.GroupTitle != proposals[0].GroupTitle }
	if slices.ContainsFunc(proposals, inOtherGroup) {
		return nil, invalid("group id %s is ambiguous", quote(group))
	}
	slices.Reverse(proposals)
	return proposals, nil
}

// ApproveGroup approves a group in one revision.
// It passes over a proposal that was rejected while others of its group were not.
func (s *Service) ApproveGroup(ctx context.Context, ref Ref, actor, group string, terms Terms) (Decisions, error) {
	return s.decide(ctx, ref, actor, func(d *decisionTx) error {
		members, err := d.members(group)
		if err != nil {
			return err
		}
		if err := d.takeScope(terms); err != nil {
			return err
		}
		if slices.ContainsFunc(members, func(proposal *store.Proposal) bool { return !isRefused(proposal) }) {
			members = slices.DeleteFunc(members, isRefused)
		}
		for _, proposal := range members {
			if terms.AsLastShown {
				if err := d.checkSeenInGroup(proposal); err != nil {
					return err
				}
				if err := d.checkReviewed(proposal, "", true); err != nil {
					return err
				}
			}
			if err := d.approveFor(proposal, terms.Duration); err != nil {
				return err
			}
		}
		return nil
	})
}

// checkSeenInGroup fails if a pending proposal has joined its group since the actor was last shown it.
func (d *decisionTx) checkSeenInGroup(proposal *store.Proposal) error {
	shown, err := d.tx.ShownVersion(proposal, d.actor)
	if err != nil || proposal.Status != store.Pending || shown == 0 ||
		shown >= max(proposal.DraftVersion, proposal.GroupVersion) {
		return err
	}
	return staleError("proposal %s has joined the group since it was reviewed", proposal.ID)
}

// RejectGroup rejects or revokes all of a group, in one revision.
func (s *Service) RejectGroup(ctx context.Context, ref Ref, actor, group, reason string) (Decisions, error) {
	if err := checkText("the reason", reason, maxProseBytes); err != nil {
		return Decisions{}, err
	}
	return s.decide(ctx, ref, actor, func(d *decisionTx) error {
		members, err := d.members(group)
		if err != nil {
			return err
		}
		for _, proposal := range members {
			if d.seen[proposal.ID] { // it has ended with its parent
				continue
			}
			if err := d.refuse(proposal, reason); err != nil {
				return err
			}
		}
		return nil
	})
}
