package gateway

import (
	"os"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/pgtest"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// listPython sets a base in which Python has some access to a.test.
func (b *bench) listPython(access string) {
	b.t.Helper()
	api := allow("a.test", 443, python)
	api.Endpoints[0].Access = access
	b.setBase(map[string]*rule{"api": api})
}

// copying gives a denied connection another rule's keys, as an agent that is old or behind would.
func copying(access string) func(*chunk) {
	return func(c *chunk) {
		e := endpointOf(c)
		e.Protocol, e.Enforcement, e.Access = "rest", "enforce", access
		e.CredentialBinding = &sandboxv1.NetworkCredentialBinding{Provider: "forge"}
	}
}

// passing returns which of a few requests by curl the active policy lets through to a.test.
func (b *bench) passing() string {
	b.t.Helper()
	engine := must(policy.NewEngine(b.config().GetPolicy(), policy.Network{}))(b.t)
	var passing []string
	for _, line := range []string{"GET /a", "GET /b", "POST /a", "DELETE /a"} {
		method, path, _ := strings.Cut(line, " ")
		c := policy.Connection{Host: "a.test", Port: 443, Program: curl, Request: must(policy.ParseRequest(method, path))(b.t)}
		if must(engine.Decide(b.ctx, c))(b.t).Allows() {
			passing = append(passing, line)
		}
	}
	return strings.Join(passing, ", ")
}

const everything, reads = "GET /a, GET /b, POST /a, DELETE /a", "GET /a, GET /b"

func (b *bench) revisionsMatchTheirHashes() {
	b.t.Helper()
	for version := range b.config().GetVersion() {
		revision := b.revision(version + 1).GetRevision()
		equal(b.t, "a revision's hash", policy.Hash(revision.GetPolicy()), revision.GetPolicyHash())
	}
}

func inheritedRulesFollowTheBaseDown(t *testing.T, b *bench) {
	b.listPython("full")
	id := b.grant(denial("a.test", curl))
	wide := b.config()
	equal(t, "beside a plain tunnel", b.passing(), everything)
	b.listPython("read-write")
	equal(t, "tightened", b.passing(), reads+", POST /a")
	equal(t, "in one revision", b.config().GetVersion(), wide.GetVersion()+1)
	b.listPython("read-only")
	equal(t, "tightened again", b.passing(), reads)
	equal(t, "the chunk", []string{b.chunk(id).GetStatus(), endpointOf(b.chunk(id)).GetAccess()}, []string{"approved", "read-only"})
	contains(t, "the history", b.state(), "narrowed to the base policy")
	b.listPython("full")
	equal(t, "loosened", b.passing(), reads)
	b.setBase(nil)
	equal(t, "no longer listed", b.passing(), reads)

	must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: wide.GetVersion()}))(t)
	equal(t, "rolled back", b.config().GetPolicyHash(), wide.GetPolicyHash())
	b.reject(id)
	b.listPython("read-only")
	b.approve(id)
	equal(t, "approved again under a tighter base", b.passing(), reads)
	b.revisionsMatchTheirHashes()
}

func pendingChunksStayWithinTheBase(t *testing.T, b *bench) {
	early := b.propose(denial("a.test", bash))
	b.listPython("read-write")
	equal(t, "proposed before the base had the host", endpointOf(b.chunk(early)).GetAccess(), "read-write")
	id := b.propose(denial("a.test", curl, copying("full")))
	equal(t, "too wide a copy", endpointOf(b.chunk(id)).GetAccess(), "read-write")
	equal(t, "credential keys", endpointOf(b.chunk(id)).GetCredentialBinding() == nil, true)
	loose := b.config().GetVersion()

	b.listPython("read-only")
	tight := b.config().GetVersion()
	b.propose(denial("a.test", curl, copying("read-write")))
	equal(t, "after a late flush", endpointOf(b.chunk(id)).GetAccess(), "read-only")

	must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: loose}))(t)
	b.propose(denial("a.test", curl, copying("read-write")))
	equal(t, "denied again under a looser base", endpointOf(b.chunk(id)).GetAccess(), "read-write")
	must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: tight}))(t)
	equal(t, "rolled back to a tighter base", endpointOf(b.chunk(id)).GetAccess(), "read-only")
	b.approve(id)
	equal(t, "approved", b.passing(), reads)
}

func chosenRulesOutlastTheBase(t *testing.T, b *bench) {
	b.grant(denial("a.test", curl))
	b.listPython("read-write")
	b.listPython("none")
	equal(t, "approved before the base had the host", b.passing(), everything)

	b = b.in("edited")
	b.listPython("read-only")
	id := b.propose(denial("a.test", curl))
	must(b.EditDraftChunk(b.ctx, &openshellv1.EditDraftChunkRequest{Name: b.name, ChunkId: id, ProposedRule: allow("a.test", 443, curl)}))(t)
	b.approve(id)
	b.listPython("none")
	equal(t, "edited", b.passing(), everything)

	b = b.in("audited")
	b.listPython("read-only")
	must(b.decide(controlv1.Verdict_VERDICT_INSPECT, b.propose(denial("a.test", curl))))(t)
	b.listPython("none")
	equal(t, "put in audit", b.passing(), everything)
}

func followUpsKeepNoInheritedRules(t *testing.T, b *bench) {
	listing := func(c *chunk) {
		getting("/b")(c)
		c.DenialStage = "connect"
	}
	b.listPython("read-only")
	b.grant(denial("a.test", curl, listing))
	b.grant(denial("a.test", curl, getting("/a")))
	b.grant(denial("a.test", curl, listing, at("10.0.0.1")))
	equal(t, "approved", len(b.ids("approved")), 3)
	equal(t, "with its follow-ups", b.passing(), reads)
	b.listPython("none")
	equal(t, "only the request that was approved", b.passing(), "GET /a")
	b.revisionsMatchTheirHashes()
}

func narrowingNeverWidensAPool(t *testing.T, b *bench) {
	audited := allow("a.test", 443, python)
	audited.Endpoints[0].Protocol = "rest"
	b.setBase(map[string]*rule{"api": audited})
	b.grant(denial("a.test", curl))
	b.grant(denial("a.test", curl, getting("/a")))
	equal(t, "under its follow-up", b.passing(), "GET /a")
	b.listPython("read-write")
	equal(t, "tightened", b.passing(), "GET /a")
}

func TestChunksOfTheFirstSchemaFollowTheBase(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	// An audit from `rule inspect` has the same rationale, and no validation result.
	for validation, want := range map[string]string{"Replayed.": "read-only", "": ""} {
		for kind, database := range map[string]string{"sqlite": sqliteFile(t), "postgres": freshDatabase(t, server)} {
			execute(t, database, string(must(os.ReadFile("testdata/"+kind+"-1.sql"))(t)))
			execute(t, database, `UPDATE draft_policy_chunks SET validation_result = '`+validation+`',
				rationale = 'Let curl connect, under the request rules that the policy already has for it.' WHERE status = 'approved'`)
			b := start(t, Config{Database: database})
			limited := allow("db.example", 443, python)
			limited.Endpoints[0].Access = "read-only"
			b.setBase(map[string]*rule{"db": limited})

			approved := b.chunks("approved")[0]
			equal(t, kind+": the approved chunk", endpointOf(approved).GetAccess(), want)
			equal(t, kind+": its note", b.findings(approved.GetId()), []string{"note warning"})
			pending := b.chunks("pending")
			followUp := pending[len(pending)-1]
			equal(t, kind+": its pending follow-up", endpointOf(followUp).GetAccess(), "read-only")
			b.revisionsMatchTheirHashes()
		}
	}
}
