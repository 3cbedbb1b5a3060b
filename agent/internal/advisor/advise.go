package advisor

import (
	"context"
	"fmt"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Advise returns the proposal for an aggregate, and then those that its job will need next. It
// returns none if no rule could fix the denials.
func (m Mapper) Advise(ctx context.Context, known *Known, s *access.Aggregate) []*openshellv1.PolicyChunk {
	if s.Capability != "" {
		return []*openshellv1.PolicyChunk{proposeCapability(s)}
	}
	if s.File.IsSet() {
		return []*openshellv1.PolicyChunk{proposeFile(s)}
	}
	first := m.Checked(ctx, known, s)
	if first == nil {
		return nil
	}
	proposals, job := []*openshellv1.PolicyChunk{first}, m.Patterns.match(s.Denial)
	if job == nil || len(s.Requests) > 0 || len(s.Packages) > 0 { // an install script is no part of its installer's job
		return proposals
	}
	var hosts []string
	for _, to := range job.after(destination{s.Host, s.Port}) {
		next := *s
		next.Access, next.Count, next.Secrets = access.Access{Host: to.host, Port: to.port}, 0, nil
		if s.SecretsAt != nil {
			next.Secrets = s.SecretsAt(to.host, to.port)
		}
		if proposal := m.Checked(ctx, known, &next); proposal != nil && proposal.GetValidationResult() != alreadyAllowed {
			proposal.Origin, proposal.Rationale = apiconst.Suggested, fmt.Sprintf("Not seen yet, but %s needs it after %s. %s", job.job, s.Host, proposal.GetRationale())
			proposals, hosts = append(proposals, proposal), append(hosts, to.host)
		}
	}
	sentence := "This looks like " + job.job + "."
	if len(hosts) > 0 {
		sentence += " It will need " + strings.Join(hosts, " and ") + " next."
	}
	first.Rationale = sentence + " " + first.GetRationale()
	for _, proposal := range proposals {
		proposal.GroupTitle = fmt.Sprintf("%s, as %.100s", job.job, text.Printable(s.Program))
	}
	return proposals
}

// Checked is Propose, with its replay and the risks that only the host can see. It is nil if the rule would fix nothing.
func (m Mapper) Checked(ctx context.Context, known *Known, s *access.Aggregate) *openshellv1.PolicyChunk {
	proposal := m.Propose(ctx, known.Engine, s)
	if proposal == nil {
		return nil
	}
	denied := policy.Connection{Host: s.Host, Port: s.Port, Program: s.Program, Ancestors: s.Common}
	var fixes bool
	if proposal.ValidationResult, fixes = m.Replay(ctx, known.Engine, proposal.GetProposedRule(), s.Requests, denied); !fixes {
		return nil
	}
	findings.Add(proposal, known.Risks(s.Host, s.Program)...)
	return proposal
}
