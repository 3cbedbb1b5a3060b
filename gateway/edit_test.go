package gateway

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (b *bench) edit(id string, to *rule) (*openshellv1.EditDraftChunkResponse, error) {
	return b.EditDraftChunk(b.ctx, &openshellv1.EditDraftChunkRequest{Name: b.name, ChunkId: id, ProposedRule: to})
}

func anEditStaysAsItWasWritten(t *testing.T, b *bench) {
	id := b.propose(denial("a.corp.test", curl, at("10.0.0.1")))
	sibling := b.propose(denial("b.corp.test", curl))
	equal(t, "still denied", must(b.edit(id, allow("c.corp.test", 443, curl)))(t).GetStillDenied(), true)
	edited := must(b.edit(id, allow("*.corp.test", 443, curl, python)))(t)
	notes := edited.GetChunk().GetSecurityNotes()
	equal(t, "notes follow the rule", []bool{strings.Contains(notes, "wildcard"), strings.Contains(notes, "private"), edited.GetStillDenied()}, []bool{true, false, false})

	equal(t, "a repeat", b.propose(denial("a.corp.test", curl, at("10.0.0.2"))), id)
	equal(t, "rule", b.chunk(id).GetProposedRule(), edited.GetChunk().GetProposedRule())
	b.approve(id)
	fails(t, errorOf(b.edit(sibling, allow("b.test", 443, curl))), codes.NotFound, "no proposal")
	contains(t, "history", b.history()[len(b.history())-2].GetDescription(), "*.corp.test:443 for "+curl+", "+python)
	followUp := b.chunk(b.propose(denial("a.corp.test", curl, at("10.0.0.2"))))
	equal(t, "a follow-up is no wider than what was seen", []int{len(endpointOf(followUp).GetHost()), len(followUp.GetProposedRule().GetBinaries())}, []int{len("a.corp.test"), 1})
}

func badEditsChangeNothing(t *testing.T, b *bench) {
	id, decided := b.propose(denial("a.test", curl)), b.grant(denial("b.test", curl))
	before := b.state()
	for want, to := range map[string]*rule{"at least one": allow("a.test", 443), "is a URL": allow("https://a.test", 443, curl), "never be allowed": allow("224.0.0.1", 80, curl), "needs": nil} {
		fails(t, errorOf(b.edit(id, to)), codes.InvalidArgument, want)
	}
	fails(t, errorOf(b.edit(decided, allow("b.test", 80, curl))), codes.FailedPrecondition, "only a pending")
	stale := &openshellv1.EditDraftChunkRequest{Name: b.name, ChunkId: id, ProposedRule: allow("a.test", 80, curl), ReviewToken: "old"}
	fails(t, errorOf(b.EditDraftChunk(b.ctx, stale)), codes.FailedPrecondition, "not the one")
	must(b.edit(id, b.chunk(id).GetProposedRule()))(t)
	equal(t, "state", b.state(), before)
}

func anApprovalIsBoundToWhatWasLastShown(t *testing.T, b *bench) {
	show := func() {
		drafts := must(b.GetDraftPolicy(b.ctx, &openshellv1.GetDraftPolicyRequest{Name: b.name}))(t)
		must(b.NoteShown(b.ctx, &controlv1.NoteShownRequest{Name: b.name, DraftVersion: drafts.GetDraftVersion()}))(t)
	}
	approve := func(id string) error {
		return errorOf(b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{
			Name: b.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Chunks: []*approval{{ChunkId: id}}, AsLastShown: true,
		}))
	}
	changed, repeated := b.propose(denial("a.test", curl)), b.propose(denial("b.test", curl))
	show()
	unseen := b.propose(denial("c.test", curl))
	b.submit(denial("a.test", curl, at("10.0.0.1")), denial("b.test", curl), denial("c.test", curl, at("10.0.0.1")))
	fails(t, approve(changed), codes.FailedPrecondition, "not the one that was reviewed")
	equal(t, "the others", []error{approve(repeated), approve(unseen)}, []error{nil, nil})
	show()
	equal(t, "once it was shown again", approve(changed), nil)
}

func holdsAddUpAndRunOut(t *testing.T, b *bench) {
	id := b.propose(denial("a.test", curl))
	hold := func(agent string, connections uint32, lasts time.Duration) {
		holds := []*controlv1.Hold{{ChunkId: id, Connections: connections, LeaseMs: uint32(lasts.Milliseconds())}}
		must(b.ReportHolds(b.ctx, &controlv1.ReportHoldsRequest{SandboxId: b.id, AgentId: agent, Holds: holds}))(t)
	}
	hold("one", 9, time.Hour)
	hold("one", 2, time.Hour)
	hold("two", 3, time.Hour)
	hold("dead", 50, 0)
	equal(t, "held", []uint32{b.chunk(id).GetHeldConnections(), b.chunks("")[0].GetHeldConnections()}, []uint32{5, 5})
	b.approve(id)
	equal(t, "once it is decided", b.chunk(id).GetHeldConnections(), 0)
}
