package advisor

import (
	"context"
	"fmt"
	"strings"

	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A chunk's origins.
const (
	FromDenial  = "denial"
	Suggested   = "suggested"
	FromProgram = "program"
	Offered     = "offer"
)

// Advise returns the chunk for a summary, and then those that its job will need next. It
// returns none if no rule could fix the denials.
func (m Mapper) Advise(ctx context.Context, known *Known, s *Summary) []*openshellv1.PolicyChunk {
	first := m.Checked(ctx, known, s)
	if first == nil {
		return nil
	}
	chunks, job := []*openshellv1.PolicyChunk{first}, m.Patterns.match(s.Denial)
	if job == nil || len(s.Requests) > 0 {
		return chunks
	}
	var hosts []string
	for _, to := range job.after(destination{s.Host, s.Port}) {
		next := *s
		next.Key, next.Stage, next.Count, next.Addresses = Key{to.host, to.port, s.Program}, "", 0, nil
		if chunk := m.Checked(ctx, known, &next); chunk != nil && chunk.GetValidationResult() != alreadyAllowed {
			chunk.Origin, chunk.Rationale = Suggested, fmt.Sprintf("Not seen yet, but %s needs it after %s. %s", job.job, s.Host, chunk.GetRationale())
			chunks, hosts = append(chunks, chunk), append(hosts, to.host)
		}
	}
	sentence := "This looks like " + job.job + "."
	if len(hosts) > 0 {
		sentence += " It will need " + strings.Join(hosts, " and ") + " next."
	}
	first.Rationale = sentence + " " + first.GetRationale()
	for _, chunk := range chunks {
		chunk.GroupTitle = fmt.Sprintf("%s, as %.100s", job.job, text.Printable(s.Program))
	}
	return chunks
}

// Checked is Chunk, with its replay and the risks that only the host can see. It is nil if the rule would fix nothing.
func (m Mapper) Checked(ctx context.Context, known *Known, s *Summary) *openshellv1.PolicyChunk {
	chunk := m.Chunk(ctx, known.Engine, s)
	if chunk == nil {
		return nil
	}
	denied := policy.Connection{Host: s.Host, Port: s.Port, Program: s.Program, Ancestors: s.Common}
	var fixes bool
	if chunk.ValidationResult, fixes = m.Replay(ctx, known.Engine, chunk.GetProposedRule(), s.Requests, denied); !fixes {
		return nil
	}
	findings.Add(chunk, known.Risks(s.Host, s.Program)...)
	return chunk
}
