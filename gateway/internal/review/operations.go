package review

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

// An operation of GraphQL, JSON-RPC, MCP or WebSocket is a proposal of its own, which never grows. So to approve
// one tool allows no other that was tried. It is a follow-up of the approval for its connection, if there is one.

// maxPendingOperations is for one host, port and program.
const maxPendingOperations = 500

// operationOf returns the digest of the operation that a candidate is for, or "".
func operationOf(candidate *store.Proposal) string {
	request := access.RequestOf(candidate.Endpoint())
	if needsOwnApproval(candidate) || !request.Operation.IsSet() {
		return ""
	}
	o := request.Operation
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", request.Path, o.Protocol, o.Verb, o.Names))
	return hex.EncodeToString(sum[:16])
}

// assignOperation is assign for a candidate with an operation. related are the proposals with its key.
func (s *submission) assignOperation(candidate *store.Proposal, related []*store.Proposal) (*store.Proposal, error) {
	pending := 0
	for _, proposal := range related {
		if proposal.Operation == candidate.Operation && !proposal.EndedWithParent {
			return proposal, s.count(proposal, candidate)
		}
		if proposal.Operation != "" && proposal.Status == store.Pending {
			pending++
		}
	}
	covered, err := s.isCovered(candidate)
	if err != nil || covered {
		return nil, err
	}
	if pending >= maxPendingOperations {
		return nil, badProposalf("this program has %d pending proposals for operations at this host, which is the limit; decide or clear some", pending)
	}
	parent := slices.IndexFunc(related, func(proposal *store.Proposal) bool {
		return proposal.Status == store.Approved && proposal.ParentID == "" && proposal.Operation == ""
	})
	if parent >= 0 {
		candidate.ParentID = related[parent].ID
	}
	return candidate, s.open(candidate)
}

// filtersAsMuch reports whether one proposal enforces request rules on every path on which another does.
func filtersAsMuch(proposal, other *store.Proposal) bool {
	if !enforces(proposal.Endpoint()) {
		return false
	}
	return proposal.Operation == "" || (other.Operation != "" && policy.HasPath(proposal.Endpoint(), other.Endpoint().GetPath()))
}

// ruleCoveringOperation is ruleCovering for another protocol than REST. One operation cannot stand for a rule that a program or a person wrote.
func (a *activePolicy) ruleCoveringOperation(ctx context.Context, proposal *store.Proposal, addresses []policy.Address) (string, error) {
	request := access.RequestOf(proposal.Endpoint())
	if proposal.Operation == "" || proposal.Edited {
		return "", nil
	}
	decision, err := a.decide(ctx, proposal, addresses, request.ForReplay())
	if err != nil || !decision.Allows() || decision.Audit != "" {
		return "", err
	}
	return decision.Rule, nil
}
