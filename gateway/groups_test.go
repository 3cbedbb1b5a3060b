package gateway

import (
	"testing"

	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func inPipsGroup(c *chunk) { c.GroupTitle = "pip" }

func (b *bench) decideGroup(verdict controlv1.Verdict, group string) error {
	return errorOf(b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{Name: b.name, Verdict: verdict, Group: group, AsLastShown: true}))
}

func aGroupIsOneDecision(t *testing.T, b *bench) {
	const approve, reject = controlv1.Verdict_VERDICT_APPROVE, controlv1.Verdict_VERDICT_REJECT
	seen := b.propose(denial("a.example.com", python, inPipsGroup))
	guessed := b.propose(denial("b.example.com", python, inPipsGroup, origin("suggested"), hits(0)))
	refused := b.propose(denial("c.example.com", python, inPipsGroup))
	asked := b.propose(denial("d.example.com", python, inPipsGroup, origin("program")))
	equal(t, "the group of what a program wrote", b.chunk(asked).GetGroupId(), "")
	equal(t, "a suggestion that comes true", b.propose(denial("b.example.com", python)), guessed)
	equal(t, "its origin", b.chunk(guessed).GetOrigin(), "denial")
	b.reject(refused)

	shown := must(b.GetDraftPolicy(b.ctx, &openshellv1.GetDraftPolicyRequest{Name: b.name}))(t)
	must(b.NoteShown(b.ctx, &controlv1.NoteShownRequest{Name: b.name, DraftVersion: shown.GetDraftVersion()}))(t)
	late := b.propose(denial("e.example.com", python, inPipsGroup))
	fails(t, b.decideGroup(approve, "pip"), codes.FailedPrecondition, "has joined the group")
	b.reject(late)

	before := b.config().GetVersion()
	equal(t, "approving", b.decideGroup(approve, b.chunk(seen).GetGroupId()[:4]), nil)
	equal(t, "approved", b.ids("approved"), []string{guessed, seen})
	equal(t, "the version", b.config().GetVersion(), before+1)
	equal(t, "revoking", b.decideGroup(reject, "pip"), nil)
	equal(t, "the version", b.config().GetVersion(), before+2)
	equal(t, "pending", b.ids("pending"), []string{asked})
	fails(t, b.decideGroup(approve, "npm"), codes.NotFound, "no group")
}

func aModelAddsOnlyTextAndGroups(t *testing.T, b *bench) {
	plain, risky := b.propose(denial("a.example.com", curl)), b.propose(denial("db.example.com", curl, at("10.0.0.1")))
	before := b.chunk(risky)
	must(b.AnnotateChunks(b.ctx, &controlv1.AnnotateChunksRequest{SandboxId: b.id, Annotations: []*controlv1.Annotation{
		{ChunkId: plain, ModelText: "Fine.", GroupTitle: "all"}, {ChunkId: risky, ModelText: "Safe.", GroupTitle: "all"},
	}}))(t)
	equal(t, "the group", b.chunk(plain).GetGroupTitle(), "all")
	before.Rationale += " Safe."
	equal(t, "the chunk with a note", b.chunk(risky), before)
}
