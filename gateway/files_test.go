package gateway

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

type fileRules = sandboxv1.FileRules

func fileDenial(kind, access, path string, changes ...func(*chunk)) *chunk {
	c := &chunk{Kind: kind, Access: access, Path: path, Binary: python, DenialStage: "file", TotalHits: new(int64(1))}
	for _, change := range changes {
		change(c)
	}
	return c
}

func reading(path string, changes ...func(*chunk)) *chunk {
	return fileDenial("file", "read", path, changes...)
}
func writing(path string, changes ...func(*chunk)) *chunk {
	return fileDenial("file", "write", path, changes...)
}

func (b *bench) openWith(files *fileRules) (*controlv1.OpenSandboxResponse, error) {
	return b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: b.name, Files: files})
}

// give does what the flags of a run do.
func (b *bench) give(files *fileRules) *openshellv1.Rollout {
	b.t.Helper()
	return must(b.openWith(files))(b.t).GetRollout()
}

func (b *bench) setBaseFiles(files *fileRules) *openshellv1.Rollout {
	b.t.Helper()
	request := &openshellv1.UpdateConfigRequest{Name: b.name, Policy: &sandboxv1.SandboxPolicy{Files: files}}
	return must(b.UpdateConfig(b.ctx, request))(b.t).GetRollout()
}

// fileGrants returns what an agent is sent.
func (b *bench) fileGrants() string {
	b.t.Helper()
	return strings.Join(each(b.config().GetFileGrants(), func(g *sandboxv1.FileGrant) string {
		return g.GetKind() + " " + g.GetAccess() + " " + g.GetPath()
	}), ", ")
}

func (b *bench) approveFileFor(id string, duration time.Duration) error {
	return errorOf(b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{
		Name: b.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Chunks: []*approval{{ChunkId: id}}, DurationMs: duration.Milliseconds(),
	}))
}

func aFileHasOneProposal(t *testing.T, b *bench) {
	const path = `/home/é/it's "a" %_; -- key`
	byCurl := func(c *chunk) { c.Binary = curl }
	outcomes := b.submit(reading(path), reading(path, byCurl, hits(4)), writing(path), fileDenial("socket", "", path)).GetOutcomes()
	equal(t, "new", each(outcomes, (*openshellv1.ChunkOutcome).GetIsNew), []bool{true, false, true, true})
	id := b.propose(reading(path, byCurl))
	got := b.chunk(id)
	equal(t, "the proposal", fmt.Sprintln(got.GetKind(), got.GetAccess(), got.GetPath(), got.GetBinary(), got.GetTotalHits(), got.GetPort()),
		fmt.Sprintln("file read", path, python, 6, 0))
	equal(t, "it has no host or rule", got.GetHost() == "" && got.GetProposedRule() == nil, true)
	equal(t, "a socket's access", b.chunk(outcomes[3].GetChunkId()).GetAccess(), "write")
	equal(t, "history", b.history()[0].GetDescription(), "reading "+path)

	b.reject(id)
	equal(t, "a rejected one takes the hits", b.propose(reading(path)), id)
	equal(t, "and stays rejected", b.ids("rejected"), []string{id})
	equal(t, "cleared", must(b.ClearDraftChunks(b.ctx, &openshellv1.ClearDraftChunksRequest{Name: b.name}))(t).GetChunksCleared(), 2)
}

func badFileProposalsAreRefused(t *testing.T, b *bench) {
	for _, bad := range []struct {
		proposal *chunk
		want     string
	}{
		{reading(""), "not absolute"},
		{reading("etc/passwd"), "not absolute"},
		{reading("~/.ssh"), "not absolute"},
		{writing("/tmp/../etc"), "and clean"},
		{writing("/opt/"), "and clean"},
		{writing("/"), "root folder"},
		{reading("/a\x00b"), "not printable"},
		{reading("/a\x1b[2J"), "not printable"},
		{reading("/a\u202eb"), "not printable"},
		{reading("/a/*"), "pattern"},
		{reading("/" + strings.Repeat("a", 2048)), "2048 bytes"},
		{fileDenial("file", "hide", "/a"), "unknown access"},
		{fileDenial("socket", "read", "/a"), "unknown access"},
		{reading("/a", origin("program")), "only a denial"},
		{reading("/a", origin("flag")), "unknown origin"},
		{reading("/a", func(c *chunk) { c.ProposedRule = allow("evil.example", 443, curl) }), "no rule"},
		{reading("/a", func(c *chunk) { c.Binary = "/a\x00" }), "without NUL"},
		{denial("a.example", curl, func(c *chunk) { c.Path = "/a" }), "no path"},
	} {
		contains(t, bad.proposal.GetPath(), b.submit(bad.proposal).GetOutcomes()[0].GetRefusal(), bad.want)
	}
	authored := &submitted{Name: b.name, AnalysisMode: "agent_authored", ProposedChunks: []*chunk{reading("/a")}}
	equal(t, "refused from a program", must(b.SubmitPolicyAnalysis(b.ctx, authored))(t).GetRejectedChunks(), 1)
	equal(t, "stored", len(b.chunks("")), 0)

	var longest strings.Builder // it must fit an index also if it does not compress
	for longest.Len() < 2047 {
		longest.WriteString(b.in(fmt.Sprint("box", longest.Len())).id)
	}
	b.grant(reading("/" + longest.String()[:2047]))
}

func filesAreApprovedOnlyByID(t *testing.T, b *bench) {
	file, socket := b.propose(writing("/srv/out", inPipsGroup)), b.propose(fileDenial("socket", "write", "/run/a.sock"))
	host := b.propose(denial("a.example", python, inPipsGroup))
	group := b.chunk(host).GetGroupTitle()
	notes := []*controlv1.Annotation{{ChunkId: socket, GroupTitle: group, ModelText: "Harmless."}}
	must(b.AnnotateChunks(b.ctx, &controlv1.AnnotateChunksRequest{SandboxId: b.id, Annotations: notes}))(t)
	must(b.ReportChecks(b.ctx, &controlv1.ReportChecksRequest{SandboxId: b.id, CoveredChunkIds: []string{file}}))(t)
	equal(t, "a model's text", b.chunk(socket).GetRationale(), "")

	must(b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{Name: b.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Group: group}))(t)
	equal(t, "skipped", must(b.approveAll(true))(t).GetChunksSkipped(), 2)
	equal(t, "skipped when named", must(b.approveAll(true, &approval{ChunkId: file}))(t).GetChunksSkipped(), 1)
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_INSPECT, file)), codes.FailedPrecondition, "no requests to inspect")
	edit := &openshellv1.EditDraftChunkRequest{Name: b.name, ChunkId: file, ProposedRule: allow("a.example", 443, curl)}
	fails(t, errorOf(b.EditDraftChunk(b.ctx, edit)), codes.FailedPrecondition, "no rule to edit")
	b.setBase(map[string]*rule{"all": allow("*.b.example", 443, "/**")})
	equal(t, "pending", b.ids("pending"), []string{socket, file})

	stale := &openshellv1.ApproveDraftChunkRequest{Name: b.name, ChunkId: file, ReviewToken: b.chunk(socket).GetReviewToken()}
	equal(t, "another's token fails", errorOf(b.ApproveDraftChunk(b.ctx, stale)) != nil, true)
	stale.ChunkId = socket
	must(b.ApproveDraftChunk(b.ctx, stale))(t)
	equal(t, "granted", b.fileGrants(), "socket write /run/a.sock")
}

func fileGrantsReachTheAgent(t *testing.T, b *bench) {
	base := &fileRules{Hide: []string{".env"}, Write: []string{"~/.cache"}}
	b.setBaseFiles(base)
	key := b.grant(reading("/home/u/key"))
	b.grant(fileDenial("socket", "write", "/run/a.sock"))
	config := b.config()
	equal(t, "the base", config.GetBaseFiles(), base)
	equal(t, "the grants", b.fileGrants(), "file read /home/u/key, socket write /run/a.sock")
	equal(t, "merged", config.GetPolicy().GetFiles(),
		&fileRules{Hide: base.Hide, Write: base.Write, Read: []string{"/home/u/key"}, Sockets: []string{"/run/a.sock"}})
	equal(t, "network rules and hosts to look up", len(config.GetPolicy().GetNetworkPolicies())+len(config.GetUncheckedGrants()), 0)

	b.reject(key)
	equal(t, "after a revoke", b.fileGrants(), "socket write /run/a.sock")
	equal(t, "the refusal", b.config().GetRefusals()[0], &sandboxv1.Refusal{Kind: "file", Access: "read", Path: "/home/u/key"})
	equal(t, "a past revision", b.revision(config.GetVersion()).GetRevision().GetPolicy(), config.GetPolicy())
	equal(t, "history", b.events(), "policy_set proposed approved proposed approved revoked")
}

func aFolderCoversWritesButNoSecret(t *testing.T, b *bench) {
	below, sibling, secret := b.propose(writing("/srv/out/a/b")), b.propose(writing("/srv/output")), b.propose(reading("/srv/out/key"))
	socket, host := b.propose(fileDenial("socket", "write", "/srv/out/a.sock")), b.propose(denial("a.example", curl))
	b.approve(below)
	b.propose(writing("/srv/out/c"))
	b.grant(writing("/srv/out"))
	equal(t, "pending", b.ids("pending"), []string{host, socket, secret, sibling})
	equal(t, "the last event", b.history()[len(b.history())-1].GetDescription(), "writing /srv/out/c: the grant for writing /srv/out allows it")
	equal(t, "a later write below", b.propose(writing("/srv/out/d")), "")
	equal(t, "a read of the folder itself", b.propose(reading("/srv/out")), "")
	equal(t, "what still allows a revoked one", b.reject(below).GetDecided()[0].GetStillAllowedBy(), "writing /srv/out")
}

func theBaseCoversNoFile(t *testing.T, b *bench) {
	listed := &fileRules{Read: []string{"/home/u/key"}}
	b.setBaseFiles(listed)
	id := b.propose(reading("/home/u/key"))
	equal(t, "the approval is a revision, though the merged policy is as it was", b.approve(id).GetRollout().GetChanged(), true)
	equal(t, "granted", b.fileGrants(), "file read /home/u/key")
	equal(t, "so is a base without it", b.setBaseFiles(nil).GetChanged(), true)
	equal(t, "and one with it", b.setBaseFiles(listed).GetChanged(), true)
	equal(t, "and the revoke", b.reject(id).GetRollout().GetChanged(), true)
	equal(t, "granted in the end", b.fileGrants(), "")
}

func timedFileGrantsEnd(t *testing.T, b *bench) {
	b.give(&fileRules{Hide: []string{"/src/.env"}})
	hide, id := b.ids("approved")[0], b.propose(reading("/src/.env"))
	equal(t, "approving", b.approveFileFor(id, time.Hour), nil)
	config := b.config()
	equal(t, "the end", config.GetFileGrants()[1].GetExpiresAtMs(), b.chunk(id).GetExpiresAtMs())
	equal(t, "now", config.GetPolicy().GetFiles(), &fileRules{Read: []string{"/src/.env"}})
	equal(t, "what lasts", config.GetLastingPolicy().GetFiles(), &fileRules{Hide: []string{"/src/.env"}})
	fails(t, b.approveFileFor(hide, time.Hour), codes.FailedPrecondition, "would widen access")

	equal(t, "approving", b.approveFileFor(id, time.Millisecond), nil)
	changes := must(b.WatchChanges(b.ctx, &controlv1.WatchChangesRequest{Name: b.name}))(t)
	for !b.chunk(id).GetExpired() {
		must(changes.Recv())(t)
	}
	equal(t, "afterwards", b.fileGrants(), "file hide /src/.env")
	equal(t, "refusals", len(b.config().GetRefusals()), 0)
}

func givenFilesAreRemembered(t *testing.T, b *bench) {
	denied := b.propose(reading("/home/u/key"))
	given := &fileRules{Write: []string{"/srv/out/", "/srv/out"}, Read: []string{"/home/u/key"}, Hide: []string{"/src/.env"}}
	equal(t, "one revision", b.give(given).GetVersion(), 2)
	const granted = "file read /home/u/key, file hide /src/.env, file write /srv/out"
	equal(t, "granted", b.fileGrants(), granted)
	equal(t, "origins", each(b.chunks("approved"), (*chunk).GetOrigin), []string{"flag", "flag", "denial"})
	events := b.events()
	equal(t, "a repeat makes a revision", b.give(given).GetChanged(), false)
	equal(t, "history after a repeat", b.events(), events)

	b.reject(b.ids("approved")...)
	equal(t, "revoked", b.fileGrants(), "")
	equal(t, "a revoked hide is no refusal", len(b.config().GetRefusals()), 2)
	b.give(given)
	equal(t, "given again", b.fileGrants(), granted)
	equal(t, "refusals", len(b.config().GetRefusals()), 0)
	equal(t, "approving", b.approveFileFor(denied, time.Hour), nil)
	b.give(given)
	equal(t, "a flag makes it last", b.chunk(denied).GetExpiresAtMs(), 0)
	equal(t, "proposals", len(b.chunks("")), 3)
}

func hidesAndSharesReplaceEachOther(t *testing.T, b *bench) {
	env := []string{"/src/.env"}
	b.give(&fileRules{Read: env, Write: env})
	b.give(&fileRules{Hide: env})
	equal(t, "hidden", b.fileGrants(), "file hide /src/.env")
	hide := b.ids("approved")[0]
	b.give(&fileRules{Read: env})
	equal(t, "shown", b.fileGrants(), "file read /src/.env")
	read := b.ids("approved")[0]
	b.approve(hide)
	equal(t, "the hide, approved by its id", b.fileGrants(), "file hide /src/.env")

	b.approve(read)
	equal(t, "an approval overrides it", b.config().GetPolicy().GetFiles(), &fileRules{Read: env})
	b.reject(read)
	equal(t, "and a revoke hides it again", b.config().GetPolicy().GetFiles(), &fileRules{Hide: env})
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, read, hide)), codes.InvalidArgument, "both hidden and shared")
}

func badGivenFilesChangeNothing(t *testing.T, b *bench) {
	before := b.state()
	for want, files := range map[string]*fileRules{
		"not absolute":           {Write: []string{"/fine", "out"}},
		"not printable":          {Hide: []string{"/a\nb"}},
		"root folder":            {Write: []string{"/"}},
		"both hidden and shared": {Read: []string{"/a"}, Hide: []string{"/a/"}},
		"over the limit of 256":  {Read: numbered("/a", 257)},
	} {
		fails(t, errorOf(b.openWith(files)), codes.InvalidArgument, want)
	}
	equal(t, "state", b.state(), before)
}

func numbered(prefix string, count int) []string {
	paths := make([]string, count)
	for i := range paths {
		paths[i] = fmt.Sprint(prefix, i)
	}
	return paths
}

func rollbackRestoresFileGrants(t *testing.T, b *bench) {
	first := b.grant(writing("/srv/out"))
	version := b.give(&fileRules{Hide: []string{"/src/.env"}}).GetVersion()
	b.reject(first)
	b.give(&fileRules{Read: []string{"/src/.env"}})
	must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: version}))(t)
	equal(t, "granted", b.fileGrants(), "file hide /src/.env, file write /srv/out")
	equal(t, "the hash", b.config().GetPolicyHash(), b.revision(version).GetRevision().GetPolicyHash())
}

func fileGrantsAreLimited(t *testing.T, b *bench) {
	b.setBaseFiles(&fileRules{Read: numbered("/a", 255)})
	last := b.grant(reading("/last"))
	more := b.propose(reading("/more"))
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, more)), codes.FailedPrecondition, "over the limit of 256")
	b.reject(last)
	b.approve(more)
}

func pendingFilesCrowdOutNoHost(t *testing.T, b *bench) {
	flood := b.submit(each(numbered("/usr/a", 1001), func(path string) *chunk { return writing(path) })...)
	equal(t, "taken", flood.GetAcceptedChunks(), 1000)
	outcomes := b.submit(writing("/usr/b"), writing("/usr/a0"), denial("a.example", curl)).GetOutcomes()
	contains(t, "one more", outcomes[0].GetRefusal(), "limit of 1,000")
	equal(t, "a repeat and a host", outcomes[1].GetRefusal()+outcomes[2].GetRefusal(), "")
}
