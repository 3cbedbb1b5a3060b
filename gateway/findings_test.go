package gateway

import (
	"fmt"
	"strings"
	"testing"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func finding(code, severity, text string) func(*chunk) {
	return func(c *chunk) {
		c.Findings = append(c.Findings, &openshellv1.Finding{Code: code, Severity: severity, Text: text})
		c.SecurityNotes += " " + text
	}
}

func bareNote(text string) func(*chunk) { return func(c *chunk) { c.SecurityNotes += " " + text } }

func (b *bench) findings(id string) []string {
	b.t.Helper()
	return each(b.chunk(id).GetFindings(), func(f *openshellv1.Finding) string { return f.GetCode() + " " + f.GetSeverity() })
}

func findingsKeepTheirSeverity(t *testing.T, b *bench) {
	const private = "allowed_ips opens a private, internal address."
	noticed := b.propose(denial("db.test", curl, at("10.0.0.1"), bareNote(private), finding("seen", "notice", "One. Two.")))
	equal(t, "the rule's and the agent's", b.findings(noticed), []string{"private_address notice", "seen notice"})
	equal(t, "their texts", b.chunk(noticed).GetSecurityNotes(), private+" One. Two.")

	bare := b.propose(denial("bare.test", curl, bareNote("Odd.")))
	equal(t, "a note alone", b.findings(bare), []string{"note warning"})
	unknown := b.propose(denial("unknown.test", curl, finding("new", "critical", "Odd.")))
	equal(t, "an unknown severity", b.findings(unknown), []string{"new warning"})

	raised := b.propose(denial("raised.test", curl, finding("seen", "notice", "Odd.")))
	b.propose(denial("raised.test", curl, finding("seen", "warning", "Odd.")))
	b.propose(denial("raised.test", curl, finding("seen", "notice", "Odd.")))
	b.propose(denial("raised.test", curl))
	equal(t, "a warning stays", b.findings(raised), []string{"seen warning"})

	typed := b.propose(denial("typed.test", curl, bareNote("Odd.")))
	b.propose(denial("typed.test", curl, finding("seen", "notice", "Odd.")))
	equal(t, "a note that gets its finding", b.findings(typed), []string{"seen notice"})

	request := &openshellv1.ApproveAllDraftChunksRequest{Name: b.name, SkipWarnings: true}
	equal(t, "without flagged ones", must(b.ApproveAllDraftChunks(b.ctx, request))(t).GetChunksApproved(), 0)
	request.IncludeSecurityFlagged = true
	equal(t, "with notices", must(b.ApproveAllDraftChunks(b.ctx, request))(t).GetApprovedChunkIds(), []string{noticed, typed})
}

func findingsAreBounded(t *testing.T, b *bench) {
	var id string
	for i := range 40 {
		id = b.propose(denial("a.test", curl, finding("seen", "notice", fmt.Sprint("Number ", i))))
	}
	equal(t, "past the limit", b.findings(id)[31:], []string{"omitted notice"})
	b.propose(denial("a.test", curl, finding("late", "warning", "Odd.")))
	b.propose(denial("a.test", curl, finding("seen", "notice", "One more.")))
	equal(t, "a warning past the limit", b.findings(id)[31:], []string{"omitted warning"})

	long := func(letter string) func(*chunk) { return finding("long", "warning", strings.Repeat(letter, 9000)) }
	id = b.propose(denial("b.test", curl, long("é"), long("a"), long("b")))
	equal(t, "long texts", b.findings(id), []string{"long warning", "omitted warning"})

	for _, bad := range []func(*chunk){finding("", "notice", "a"), finding("A\n", "notice", "a"), finding("a", "notice", " "), finding("a", "notice", "\x00")} {
		equal(t, "refused", b.submit(denial("c.test", curl, bad)).GetRejectedChunks(), 1)
	}
}
