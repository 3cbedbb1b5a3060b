package gateway

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/client"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (b *bench) token(name, role string, sandboxes ...string) string {
	b.t.Helper()
	return must(b.CreateToken(b.ctx, &controlv1.CreateTokenRequest{TokenName: name, Role: role, Sandboxes: sandboxes}))(b.t).GetSecret()
}

// holding returns the bench for a remote caller.
func (b *bench) holding(token string) *bench {
	remote := *b
	remote.Gateway = must(client.NewRemoteGateway(client.Remote{Endpoints: "http://" + b.address, Token: token}))(b.t)
	b.t.Cleanup(func() { remote.Close() })
	return &remote
}

// Who may make each call: v a viewer, r a reviewer, a an agent of the sandbox, o an agent of others, A an admin, n nobody in particular.
var whoMay = map[string]string{
	"Check": "vraoAn", "List": "vraoA", "Watch": "vraoA", "ServerReflectionInfo": "vraoA", "Health": "vraoA", "GetGatewayStatus": "vraoA", "FindSandbox": "vraoA",
	"FindDeletedSandboxes": "vraoA",

	"GetSandbox": "vraA", "GetSandboxConfig": "vraA", "GetSandboxPolicyStatus": "vraA", "ListSandboxPolicies": "vraA", "GetDraftPolicy": "vraA",
	"GetChunk": "vraA", "NoteShown": "vraA", "WatchChanges": "vraA", "ListSandboxes": "vrA", "GetDraftHistory": "vrA",

	"ApproveDraftChunk": "rA", "RejectDraftChunk": "rA", "ApproveAllDraftChunks": "rA", "EditDraftChunk": "rA", "ClearDraftChunks": "rA",
	"DecideChunks": "rA", "AwaitFollowUps": "rA",

	"AddChunks": "A",

	"OpenSandbox": "aA", "SubmitPolicyAnalysis": "aA", "ReportPolicyStatus": "aA", "WatchPolicy": "aA", "ReportChecks": "aA", "ReportHolds": "aA",
	"AnnotateChunks": "aA", "LeaveSandbox": "aA",

	"UpdateConfig": "A", "RollbackPolicy": "A", "DeleteSandbox": "A", "CreateToken": "A", "ListTokens": "A", "RevokeToken": "A",
}

func TestEveryCallWithEveryRole(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)}, impatient)
	callers := map[string]*bench{
		"v": b.holding(b.token("v", "viewer")), "r": b.holding(b.token("r", "reviewer")), "A": b.holding(b.token("A", "admin")),
		"a": b.holding(b.token("a", "agent", "x", "bo*")), "o": b.holding(b.token("o", "agent", "bo", "box-*")),
		"n": b.holding(""), "nn": b.holding("osh_unknown"),
	}
	all, unseen := methods(), maps.Clone(whoMay)
	for _, file := range []protoreflect.FileDescriptor{
		grpc_health_v1.File_grpc_health_v1_health_proto, grpc_reflection_v1.File_grpc_reflection_v1_reflection_proto,
		grpc_reflection_v1alpha.File_grpc_reflection_v1alpha_reflection_proto, //nolint:staticcheck // it is served
	} {
		for i := range file.Services().Get(0).Methods().Len() {
			all = append(all, file.Services().Get(0).Methods().Get(i))
		}
	}
	for _, method := range all {
		name := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
		delete(unseen, path.Base(name))
		for who, caller := range callers {
			box := b.in("box") // an admin may have deleted it
			request := dynamicpb.NewMessage(method.Input())
			for field, value := range map[protoreflect.Name]string{"name": box.name, "sandbox_id": box.id} {
				if field := method.Input().Fields().ByName(field); field != nil {
					request.Set(field, protoreflect.ValueOf(value))
				}
			}
			ctx, cancel := context.WithCancel(b.ctx)
			stream := must(caller.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, name))(t)
			_ = stream.SendMsg(request) // the answer says why
			code := status.Code(stream.RecvMsg(dynamicpb.NewMessage(method.Output())))
			cancel()
			refusal := map[bool]codes.Code{true: codes.Unauthenticated, false: codes.PermissionDenied}[who[0] == 'n']
			if may := strings.Contains(whoMay[path.Base(name)], who[:1]); may == (code == refusal) || (who == "A" && whoMay[path.Base(name)] == "") {
				t.Errorf("%s by %s: got %v", name, who, code)
			}
		}
	}
	equal(t, "calls that do not exist", len(unseen), 0)
}

func TestACallThatIsNotInTheTableIsRefused(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)})
	admin := metadata.NewIncomingContext(peer.NewContext(b.ctx, &peer.Peer{}), metadata.Pairs("authorization", "Bearer "+b.token("boss", "admin")))
	equal(t, "a call in the table", errorOf(b.server.authorizer.Authorize(admin, openshellv1.OpenShell_Health_FullMethodName)), nil)
	fails(t, errorOf(b.server.authorizer.Authorize(admin, "/openshell.v1.OpenShell/Tomorrow")), codes.PermissionDenied, "Tomorrow")
}

func TestOnlyLoopbackServesWithoutTLS(t *testing.T) {
	for _, address := range []string{":0", "0.0.0.0:0", "[::]:0", "192.0.2.1:0"} {
		contains(t, address, fmt.Sprint(errorOf(Listen(address, nil))), "needs TLS")
	}
	contains(t, "a client", fmt.Sprint(errorOf(client.NewRemoteGateway(client.Remote{Endpoints: "http://192.0.2.1", Token: "x"}))), "must be https")
}

func tokensAreHashedAndEnd(t *testing.T, b *bench) {
	secret := b.token("alice", "reviewer")
	alice := b.holding(secret)
	alice.approve(b.propose(denial("example.com", curl)))
	equal(t, "the actor", b.history()[1].GetActor(), "token:alice")
	equal(t, "reading the table", b.server.store.View(b.ctx, func(tx store.Tx) error {
		stored, err := tx.Tokens(store.Everything)
		equal(t, "the secret is stored", strings.Contains(fmt.Sprint(stored), secret[4:]), false)
		return err
	}), nil)
	for request, cause := range map[*controlv1.CreateTokenRequest]string{
		{TokenName: "a\x00", Role: "admin"}: "cannot be a name", {TokenName: "a", Role: "root"}: "want viewer", {TokenName: "a", Role: "agent"}: "needs from 1",
		{TokenName: "a", Role: "agent", Sandboxes: []string{"["}}: "not a sandbox's name", {TokenName: "a", Role: "viewer", Sandboxes: []string{"a"}}: "only an agent",
	} {
		fails(t, errorOf(b.CreateToken(b.ctx, request)), codes.InvalidArgument, cause)
	}
	fails(t, errorOf(b.CreateToken(b.ctx, &controlv1.CreateTokenRequest{TokenName: "alice", Role: "admin"})), codes.AlreadyExists, "alice")

	stream := alice.watchChanges(b.name, "")
	must(b.RevokeToken(b.ctx, &controlv1.RevokeTokenRequest{TokenName: "alice"}))(t)
	fails(t, endOf(stream), codes.Unauthenticated, "revoked")
	b.token("alice", "viewer")
	fails(t, errorOf(alice.Health(b.ctx, &openshellv1.HealthRequest{})), codes.Unauthenticated, "revoked")

	brief := b.holding(must(b.CreateToken(b.ctx, &controlv1.CreateTokenRequest{TokenName: "brief", Role: "viewer", DurationMs: 200}))(t).GetSecret())
	fails(t, endOf(must(brief.WatchChanges(b.ctx, &controlv1.WatchChangesRequest{}))(t)), codes.Unauthenticated, "expired")
	fails(t, errorOf(brief.Health(b.ctx, &openshellv1.HealthRequest{})), codes.Unauthenticated, "expired")
}

func endOf[T any](stream grpc.ServerStreamingClient[T]) (err error) {
	for err == nil {
		_, err = stream.Recv()
	}
	return err
}

func anAgentOpensOnlyItsOwnSandboxes(t *testing.T, b *bench) {
	agent, open := b.holding(b.token("runner", "agent", "ci-*")), policyOf(map[string]*rule{"all": allow("example.com", 443, "/**")})
	opened := must(agent.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{
		Place: &controlv1.Place{Directory: "/src/ci-1"}, DefaultPolicy: open, Sockets: &openshellv1.HostSockets{Paths: []string{"/run/docker.sock"}},
		Files: &fileRules{Write: []string{"/etc"}},
	}))(t).GetSandbox()
	equal(t, "the files that an agent has stored", opened.GetStatus().GetApprovedChunks(), 0)
	equal(t, "what an agent has stored", len(opened.GetSpec().GetPolicy().GetNetworkPolicies())+len(opened.GetSpec().GetSockets().GetPaths()), 0)
	for _, err := range []error{
		errorOf(agent.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: "ci-1", Policy: open})),
		errorOf(agent.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Place: &controlv1.Place{Directory: "/src/other"}})),
		endOf(must(agent.WatchChanges(b.ctx, &controlv1.WatchChangesRequest{}))(t)),
	} {
		fails(t, err, codes.PermissionDenied, "only")
	}
	fails(t, errorOf(agent.SubmitPolicyAnalysis(b.ctx, &submitted{Name: "ci-1", SandboxId: b.id})), codes.NotFound, "with the id")
	equal(t, "sandboxes", len(must(b.ListSandboxes(b.ctx, &openshellv1.ListSandboxesRequest{}))(t).GetSandboxes()), 2)
}

func aHostThatIsCutOffIsNamed(t *testing.T, b *bench) {
	agent := b.holding(b.token("runners", "agent", "*"))
	ending, end := context.WithCancel(b.ctx)
	defer end()
	agent.watchPolicy(ending, "lost-1")
	agent.watchPolicy(ending, "done-1")
	must(agent.LeaveSandbox(b.ctx, &controlv1.LeaveSandboxRequest{SandboxId: b.id, AgentId: "done-1"}))(t)
	end()
	id := b.propose(denial("example.com", curl))
	equal(t, "absent", b.approve(id).GetRollout().GetAbsentAgents(), []string{"lost-1"})

	agent.watchPolicy(b.ctx, "lost-2")
	agent.acknowledge("lost-2", 2, "")
	rollout := b.approve(id).GetRollout()
	equal(t, "after the host's agent has restarted", slices.Concat(rollout.GetAbsentAgents(), rollout.GetLoadedAgents()), []string{"lost-2"})
}
