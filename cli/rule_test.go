package cli

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/apiconst"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

type reviewJSON struct {
	rolloutJSON
	Chunks    []decidedJSON
	FollowUps []proposalJSON `json:"follow_ups"`
	Skipped   []proposalJSON
}

func expectKeys(t *testing.T, object map[string]json.RawMessage, keys string) {
	t.Helper()
	for _, key := range strings.Fields(keys) {
		if value := string(object[key]); value == "" || value == "null" {
			t.Errorf("%s is missing or null", key)
		}
	}
}

func TestRuleGet(t *testing.T) {
	p := newProject(t)
	p.run("rule get").exits(0).printsExactly("").says(`"app" has no proposals`)
	p.run("rule get -o json").exits(0).prints(`"chunks": []`)

	id := p.deny("example.com")
	p.run("rule get").exits(0).prints("\n" + id[:8] + "  pending  example.com:443  curl     1     65%").omits("approve them")
	listed := p.run("rule get -o json").prints(`"confidence": 0.65,`, `"hit_count": 1,`, `"ancestors": []`, `"port": 443`, `"path": "/usr/bin/curl"`)
	expectKeys(t, decoded[struct{ Chunks []map[string]json.RawMessage }](listed).Chunks[0], `id status origin rule_name host port binary
		ancestors denial_stage hit_count confidence rationale security_notes findings first_seen_ms last_seen_ms supersedes_chunk_id proposed_rule`)

	p.deny("db.internal", "10.0.0.7")
	p.run("rule approve --chunk-id", id).exits(0)
	p.run("rule get --status pending").prints("db.internal", "10.0.0.7", "! allowed_ips opens a private").omits("example.com")
	p.run("rule get --status rejected").exits(0).says("no rejected proposals")
}

func TestRuleShow(t *testing.T) {
	p := newProject(t)
	first, second := p.deny("example.com"), p.submit(proposal("example.com", "/usr/bin/wget"))
	p.run("rule show --chunk-id", first[:6]).exits(0).prints(first, "It was denied.", "would make", "\n+  allow_example_com_443:\n")
	p.run("rule approve --chunk-id", first).exits(0)
	p.run("rule show --chunk-id", second).prints("\n       - path: /usr/bin/curl\n+      - path: /usr/bin/wget\n")
	p.run("rule show -o json --chunk-id", first).prints(`"status": "approved"`, `"rules_without": {}`, `"allow_example_com_443": {`)
	p.run("rule show --chunk-id", first, "--chunk-id", "ffffffffff").fails(exitFailure, "ffffffffff")
}

func TestApproveRevokeAndHistory(t *testing.T) {
	p := newProject(t)
	id := p.deny("example.com")
	const check = "policy check --binary /usr/bin/curl example.com:443"
	p.run(check).exits(1)
	p.run("rule approve --chunk-id", id[:4]).exits(0).printsExactly("approved example.com:443 for /usr/bin/curl; policy version 2\n")
	p.run(check).exits(0)
	p.run("rule approve --chunk-id", id).exits(0).prints("already approved", "version 2, unchanged")
	p.run("rule reject --reason telemetry --chunk-id", id).exits(0).printsExactly("revoked example.com:443 for /usr/bin/curl; policy version 3\n")
	p.run(check).exits(1)
	p.run("rule show --chunk-id", id).prints("telemetry")

	history := p.run("rule history -o json")
	var events []string
	for _, entry := range decoded[struct{ Entries []historyEntryJSON }](history).Entries {
		if entry.ProposalID == id {
			events = append(events, entry.EventType)
		}
	}
	if !slices.Equal(events, []string{"proposed", "approved", "revoked"}) {
		t.Errorf("got events %q", events)
	}
	expectKeys(t, decoded[struct{ Entries []map[string]json.RawMessage }](history).Entries[0], "timestamp_ms event_type chunk_id actor description")
	p.run("rule history").prints("revoked", id[:8], "telemetry")
}

func TestSeveralProposalsAreDecidedTogetherOrNotAtAll(t *testing.T) {
	p := newProject(t)
	a, b := p.deny("a.test"), p.deny("b.test")
	p.open("other", "/elsewhere")
	p.run("rule approve --chunk-id", a, "--chunk-id", "ffffffffff").fails(exitFailure, "ffffffffff", "rule get")
	p.run("rule approve other -o json --chunk-id", a).fails(exitFailure, a[:8])
	p.run("rule approve --chunk-id", "").fails(exitFailure)
	p.expectStatus(apiconst.Pending, a, b)

	result := decoded[reviewJSON](p.run("rule approve -o json --chunk-id", a, "--chunk-id", b).exits(0).prints(`"follow_ups": []`))
	if result.Version != 2 || !result.Changed || len(result.Chunks) != 2 || result.Chunks[0].PreviousStatus != apiconst.Pending {
		t.Errorf("got %+v", result)
	}
	p.expectStatus(apiconst.Approved, a, b)
}

func TestRejectSaysWhenTheAccessStays(t *testing.T) {
	p := newProject(t)
	id := p.deny("example.com")
	p.run("rule approve --chunk-id", id).exits(0)
	p.run("policy set --policy", p.file("p.yaml", allowing("example.com", curlPath))).exits(0)
	p.run("rule reject --chunk-id", id).exits(0).prints("revoked").says(`still allowed by rule "web"`)
}

func TestFollowUps(t *testing.T) {
	p := newProject(t)
	p.startAgent("")
	followUp := func(parent string) string {
		t.Helper()
		for _, proposal := range p.proposals() {
			if proposal.SupersedesProposalID == parent {
				return proposal.ID
			}
		}
		t.Fatalf("%s has no follow-up", parent)
		return ""
	}

	id := p.deny("unattended.test")
	p.run("rule approve --chunk-id", id).exits(0).omits("[y/N]").
		says("unattended.test:443 is still blocked", "10.0.0.7", "openshell rule approve app --chunk-id "+followUp(id)[:8])
	p.run("rule get").prints("follow-up to " + id[:8])

	id = p.deny("declined.test")
	p.answer("\n", "rule approve --chunk-id", id).exits(0).says("private", "[y/N]", "approve it with")
	p.expectStatus(apiconst.Pending, followUp(id))

	id = p.deny("accepted.test")
	p.answer("y\n", "rule approve --chunk-id", id).exits(0).prints("approved accepted.test:443 for /usr/bin/curl at 10.0.0.7").omits("approve it with")
	p.expectStatus(apiconst.Approved, id, followUp(id))

	p.run("rule clear").exits(0).printsExactly("cleared 2 pending proposals\n")
	id = p.deny("all.test")
	result := decoded[reviewJSON](p.run("rule approve-all -o json").exits(0))
	if len(result.FollowUps) != 1 || result.FollowUps[0].ID != followUp(id) {
		t.Errorf("got %+v", result)
	}
}

func TestAFailedLoadIsAFailure(t *testing.T) {
	p := newProject(t)
	p.startAgent("out of \x1b[31mmemory")
	p.run("rule approve --chunk-id", p.deny("a.test")).exits(exitFailure).prints("approved").says("could not load it", "memory")
	p.run("policy set -o json --policy", p.file("p.yaml", allowing("b.test", curlPath))).exits(exitFailure).prints("memory")
	p.run("policy list").prints("failed", "memory")
}

func TestApproveAll(t *testing.T) {
	for name, c := range map[string]struct {
		typed, flags   string
		code           int
		plain, flagged string
	}{
		"no terminal":      {"", "", 0, apiconst.Approved, apiconst.Approved},
		"yes":              {"Y\n", "", 0, apiconst.Approved, apiconst.Approved},
		"no":               {"n\n", "", exitFailure, apiconst.Pending, apiconst.Pending},
		"end of input":     {"\x04", "", exitFailure, apiconst.Pending, apiconst.Pending},
		"include, unasked": {"n\n", "--include-security-flagged", 0, apiconst.Approved, apiconst.Approved},
		"skip, unasked":    {"y\n", "--skip-security-flagged", 0, apiconst.Approved, apiconst.Pending},
	} {
		t.Run(name, func(t *testing.T) {
			p := newProject(t)
			plain, flagged := p.deny("example.com"), p.deny("db.internal", "10.0.0.7")
			var o outcome
			if c.typed == "" {
				o = p.run("rule approve-all")
			} else {
				o = p.answer(c.typed, "rule approve-all "+c.flags)
			}
			o.exits(c.code).says("db.internal:443", "private")
			o.expect(strings.Contains(o.stderr, "[y/N]") == (c.typed != "" && c.flags == ""), "a question only on a terminal, without a flag")
			o.expect(strings.Contains(o.stdout, "policy version 2\n") == (c.code == 0), "one revision on success")
			p.expectStatus(c.plain, plain)
			p.expectStatus(c.flagged, flagged)
		})
	}
}

func withFinding(proposal *openshellv1.PolicyChunk, severity string) *openshellv1.PolicyChunk {
	proposal.Findings = []*openshellv1.Finding{{Code: "drop_site", Severity: severity, Text: "Anyone can receive data."}}
	return proposal
}

func TestApproveAllInAScriptLeavesWarningsPending(t *testing.T) {
	p := newProject(t)
	bare := proposal("bare.test", curlPath)
	bare.SecurityNotes = "An older agent says so."
	noticed, warned := p.deny("db.internal", "10.0.0.7"), p.submit(withFinding(proposal("paste.test", curlPath), "warning"))
	noted := p.submit(bare)

	o := p.run("rule approve-all -o json").exits(0).says("Anyone can receive data.", "left 2 proposals with a warning pending", warned[:8])
	p.expectStatus(apiconst.Approved, noticed)
	p.expectStatus(apiconst.Pending, warned, noted)
	o.prints(`"code": "drop_site"`, `"severity": "warning"`, `"text": "Anyone can receive data."`, `"severity": "notice"`)
	o.expect(len(decoded[reviewJSON](o).Skipped) == 2, "two under skipped")

	p.answer("y\n", "rule approve-all").exits(0).says("2 with security notes")
	p.expectStatus(apiconst.Approved, warned, noted)
	last := p.submit(withFinding(proposal("tunnel.test", curlPath), "warning"))
	p.run("rule approve-all --include-security-flagged").exits(0)
	p.expectStatus(apiconst.Approved, last)
}

func TestApproveAllWithNothingToAskOrApprove(t *testing.T) {
	p := newProject(t)
	p.run("rule approve-all").exits(0).printsExactly("").says("nothing to approve")
	p.run("rule approve-all -o json").exits(0).prints(`"version": 1`, `"changed": false`, `"chunks": []`)

	flagged := p.deny("db.internal", "10.0.0.7")
	p.run("rule approve-all --skip-security-flagged").exits(0).says("nothing to approve")
	p.expectStatus(apiconst.Pending, flagged)
	p.run("rule clear -o json").exits(0).prints(`"cleared": 1`)

	written := proposal("written.test", curlPath)
	written.Origin = "program"
	own, plain := p.submit(written), p.deny("example.com")
	p.answer("n\n", "rule approve-all").exits(0).omits("[y/N]").says("only be approved by its id")
	p.expectStatus(apiconst.Approved, plain)
	p.expectStatus(apiconst.Pending, own)
}

func TestApproveAllIsBoundToWhatWasListed(t *testing.T) {
	p := newProject(t)
	changed, steady := p.deny("db.internal", "10.0.0.7"), p.deny("example.com")
	warned := p.deny("paste.test")
	r := &review{app: &app{stdout: p.capture(), stderr: p.capture()}, sandbox: target{p.rpc, "app"}}
	listed, err := p.rpc.GetDraftPolicy(t.Context(), &openshellv1.GetDraftPolicyRequest{Name: "app"})
	p.ok(err)

	p.deny("db.internal", "10.0.0.8")
	p.submit(withFinding(proposal("paste.test", curlPath), "warning"))
	late := p.deny("late.test")
	p.ok(r.approveAsShown(t.Context(), listed.GetChunks(), skipWarnings))
	p.expectStatus(apiconst.Approved, steady)
	p.expectStatus(apiconst.Pending, changed, warned, late)
	if stderr := p.captured(r.stderr); !strings.Contains(stderr, "changed after it was listed") {
		t.Errorf("got %q", stderr)
	}
}

// The harness fails any command that prints a control character.
func TestTextFromASandboxIsEscaped(t *testing.T) {
	const hostile = "\x1b]0;x\a\u009b2J\u202e\U000e0041\x7f\r\t\nforged"
	p := newProject(t)
	p.open("odd", "/home/"+hostile)
	proposal := proposal("example.com", "/tmp/"+hostile)
	proposal.Ancestors, proposal.Rationale, proposal.SecurityNotes = []string{"/bin/" + hostile}, hostile, hostile
	id := p.submit(proposal)
	for _, line := range []string{
		"rule get", "rule show --chunk-id " + id, "rule approve-all --include-security-flagged", "rule approve --chunk-id " + id,
		"policy get --full", "policy export", "rule reject --chunk-id " + id, "rule history", "sandbox list", "sandbox get odd",
	} {
		p.run(line).exits(0).prints("forged").omits("\nforged")
		p.run(line + " -o json").exits(0).omits("\nforged")
	}
	p.run("__complete rule approve --chunk-id", "").prints("forged").omits("\nforged")
	p.run("__complete rule get", "").prints("forged").omits("\nforged")
	p.run("rule show --chunk-id", hostile).exits(exitFailure).omits("\nforged")
	p.run("rule get", hostile).exits(exitFailure).omits("\nforged")
	if got := p.proposals()[0].Binary; got != proposal.GetBinary() {
		t.Errorf("JSON gives the program as %q", got)
	}
}

func TestCompletion(t *testing.T) {
	p := newProject(t)
	p.open("apt", "/apt")
	p.open("web", "/web")
	pending, approved := p.deny("a.test"), p.deny("b.test")
	p.run("rule approve --chunk-id", approved).exits(0)

	p.run("__complete rule get ap").prints("app\t", "apt\t/apt\n").omits("web")
	p.run("__complete rule get app", "").printsExactly(":4\n")
	p.run("__complete sandbox delete web", "").prints("app", "apt").omits("web")
	p.run("__complete rule approve --chunk-id", "").prints(pending[:8] + "\tpending a.test:443").omits(approved[:8])
	p.run("__complete rule reject --chunk-id", approved[:6]).prints(approved[:8]).omits(pending[:8])
	p.run("__complete rule reject web --chunk-id", "").printsExactly(":4\n")
	p.run("__complete rule get --status", "").prints("pending\napproved\nrejected\n")
	p.run("__complete policy set --policy", "").prints("yaml\n", ":8\n")
	t.Setenv("OPENSHELL_HOME", t.TempDir())
	p.run("__complete rule get --home", p.home, "w").prints("web")
}
