// Package findings carries a proposal's findings over the wire. It is not part of the module's Go API.
package findings

import (
	"slices"
	"strings"

	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// NoteCode is the code of a security note that came without a finding.
const NoteCode = "note"

// Of returns all of a proposal's findings, as [WithNotes] does. A severity that is not known is a warning.
func Of(proposal *openshellv1.PolicyChunk) []policy.Finding {
	var typed []policy.Finding
	for _, sent := range proposal.GetFindings() {
		finding := policy.Finding{Code: sent.GetCode(), Severity: policy.Warning, Text: sent.GetText()}
		if sent.GetSeverity() == string(policy.Notice) {
			finding.Severity = policy.Notice
		}
		typed = append(typed, finding)
	}
	return WithNotes(typed, proposal.GetSecurityNotes())
}

// WithNotes adds a warning for each sentence of the security notes that no finding
// stands for. An older agent, an older database and other clients have only notes.
func WithNotes(typed []policy.Finding, notes string) []policy.Finding {
	all := slices.Clone(typed)
	for _, finding := range typed {
		notes = strings.Replace(notes, finding.Text, "", 1)
	}
	for sentence := range strings.SplitAfterSeq(notes, ". ") {
		sentence = strings.TrimSpace(sentence)
		if sentence != "" {
			all = append(all, policy.Finding{Code: NoteCode, Severity: policy.Warning, Text: sentence})
		}
	}
	return all
}

// Add appends findings to a proposal, and their texts to its security notes.
func Add(proposal *openshellv1.PolicyChunk, more ...policy.Finding) {
	proposal.Findings = append(proposal.Findings, Messages(more)...)
	proposal.SecurityNotes = strings.TrimSpace(proposal.GetSecurityNotes() + " " + Notes(more))
}

// Messages returns findings in their wire form.
func Messages(list []policy.Finding) []*openshellv1.Finding {
	var messages []*openshellv1.Finding
	for _, finding := range list {
		messages = append(messages, &openshellv1.Finding{
			Code: finding.Code, Severity: string(finding.Severity), Text: finding.Text,
		})
	}
	return messages
}

// Notes joins the texts of some findings.
func Notes(list []policy.Finding) string {
	var texts []string
	for _, finding := range list {
		texts = append(texts, finding.Text)
	}
	return strings.Join(texts, " ")
}

// HasWarning reports whether any of some findings is more than a notice.
func HasWarning(list []policy.Finding) bool {
	return slices.ContainsFunc(list, func(finding policy.Finding) bool { return finding.Severity != policy.Notice })
}
