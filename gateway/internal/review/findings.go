package review

import (
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	maxFindings     = 32
	maxFindingBytes = maxProseBytes / 2
	omittedCode     = "omitted"
	omittedText     = "More findings were left out."
)

var validCode = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[a-z0-9_]{1,64}$`) })

// Findings returns a proposal's findings, with a warning for each note that was stored without one.
func Findings(proposal *store.Proposal) []policy.Finding {
	return findings.WithNotes(proposal.Findings, proposal.SecurityNotes)
}

// readFindings checks the findings and notes that an agent sent. Every error is a badProposal.
func readFindings(sent *openshellv1.PolicyChunk) ([]policy.Finding, error) {
	if len(sent.GetFindings()) > maxFindings {
		return nil, badProposalf("a proposal may have up to %d findings", maxFindings)
	}
	said := findings.Of(sent)
	for i, finding := range said {
		text := shortenTo(strings.TrimSpace(finding.Text), maxFindingBytes)
		if !validCode().MatchString(finding.Code) || text == "" {
			return nil, badProposalf("a finding needs a text, and a code of up to 64 lower-case letters, digits and underscores")
		}
		if err := checkProposalText("a security note", text, maxFindingBytes); err != nil {
			return nil, err
		}
		said[i].Text = text
	}
	return said, nil
}

// setFindings gives a proposal what its rule shows, and then what agents said. The rule's
// come first, so that a talkative agent cannot push them past the limit.
func setFindings(proposal *store.Proposal, network policy.Network, said ...[]policy.Finding) {
	all := slices.Concat(policy.Findings(proposal.Rule, network), capabilityFindings(proposal.Key), slices.Concat(said...))
	proposal.Findings = withinLimits(distinctFindings(all))
	proposal.SecurityNotes = findings.Notes(proposal.Findings)
}

// distinctFindings keeps one finding for each text. A typed one replaces a bare note, and a warning a notice.
func distinctFindings(all []policy.Finding) []policy.Finding {
	var kept []policy.Finding
	places := map[string]int{}
	for _, finding := range all {
		at, repeated := places[finding.Text]
		switch {
		case !repeated:
			places[finding.Text] = len(kept)
			kept = append(kept, finding)
		case finding.Code == findings.NoteCode:
		case kept[at].Code == findings.NoteCode, finding.Severity == policy.Warning:
			kept[at] = finding
		}
	}
	return kept
}

// withinLimits replaces the findings that do not fit by one that is as severe as the worst of them.
func withinLimits(all []policy.Finding) []policy.Finding {
	var kept, omitted []policy.Finding
	size := len(omittedText)
	for _, finding := range all {
		size += len(finding.Text) + len(" ")
		if finding.Code == omittedCode || size > maxProseBytes || len(kept) == maxFindings-1 {
			omitted = append(omitted, finding)
		} else {
			kept = append(kept, finding)
		}
	}
	switch {
	case findings.HasWarning(omitted):
		return append(kept, policy.Finding{Code: omittedCode, Severity: policy.Warning, Text: omittedText})
	case len(omitted) > 0:
		return append(kept, policy.Finding{Code: omittedCode, Severity: policy.Notice, Text: omittedText})
	}
	return kept
}
