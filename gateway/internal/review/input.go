package review

import (
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
)

const (
	maxPendingProposals = 10_000
	maxPendingFiles     = 1000   // of those, so that a walk through the disk crowds out no host
	maxListLength       = 10_000 // of proposals or proposal ids in one call
	maxNameLength       = 63
	maxIDBytes          = 256
	maxPathBytes        = 4096
	maxProseBytes       = 4096
	maxBinaryBytes      = 2048 // with the host, it must fit a row of a Postgres index
	maxRuleNameBytes    = 400  // leaves room for the merge's suffix
	maxRuleBytes        = 16 << 10
	maxAncestors        = 64
	maxAncestorBytes    = 8 << 10
)

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

func checkName(name string) error {
	switch {
	case name == "":
		return invalid("a sandbox name is required")
	case len(name) > maxNameLength || !validName.MatchString(name):
		return invalid(`%s cannot name a sandbox: use 1 to %d letters, digits, ".", "_" or "-", `+
			`and start with a letter or digit`, quote(name), maxNameLength)
	}
	return nil
}

// checkText refuses what is too long, or what a database cannot hold as text.
func checkText(what, value string, maxBytes int) error {
	switch {
	case len(value) > maxBytes:
		return invalid("%s is over the limit of %d bytes", what, maxBytes)
	case strings.ContainsRune(value, 0) || !utf8.ValidString(value):
		return invalid("%s must be UTF-8 text without NUL", what)
	}
	return nil
}

// CheckAgentID refuses an id that cannot be stored. An empty one passes.
func CheckAgentID(id string) error { return checkText("the agent id", id, maxIDBytes) }

func checkLength(what string, length int) error {
	if length > maxListLength {
		return invalid("%d %s are over the limit of 10,000 in one call", length, what)
	}
	return nil
}

// shorten cuts prose to its limit, on a character's edge.
func shorten(prose string) string { return shortenTo(prose, maxProseBytes) }

func shortenTo(prose string, maxBytes int) string {
	const ellipsis = "..."
	if len(prose) <= maxBytes {
		return prose
	}
	return strings.ToValidUTF8(prose[:maxBytes-len(ellipsis)], "") + ellipsis
}

// quote keeps a caller's value short and printable.
func quote(value string) string {
	const limit = 80
	if len(value) > limit {
		return strconv.Quote(value[:limit]) + "..."
	}
	return strconv.Quote(value)
}

// describe names a proposal's access in text that is safe to print.
func describe(proposal *store.Proposal) string {
	if proposal.Kind == store.Capability {
		return ruletext.Capability(proposal.Access)
	}
	if proposal.IsFile() {
		return text.Printable(ruletext.File(string(proposal.Kind), proposal.Access, proposal.Path))
	}
	if proposal.Edited || !ruletext.IsSingle(proposal.Rule) {
		return shorten(text.Printable(ruletext.Summary(proposal.Rule) + ruletext.Inspection(proposal.Rule)))
	}
	return shorten(text.Printable(text.Endpoint(proposal.Host, proposal.Port) + " for " + proposal.Binary +
		ruletext.Inspection(proposal.Rule)))
}

// checkProposalText is like checkText, but fails only one item of a batch.
func checkProposalText(what, value string, maxBytes int) error {
	if err := checkText(what, value, maxBytes); err != nil {
		return badProposal(err.Error())
	}
	return nil
}
