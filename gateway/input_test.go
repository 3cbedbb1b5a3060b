package gateway

import (
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/openshell/openshell/internal/peer"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func methods() (all []protoreflect.MethodDescriptor) {
	for _, file := range []protoreflect.FileDescriptor{openshellv1.File_openshell_v1_openshell_proto, controlv1.File_openshell_control_v1_control_proto} {
		list := file.Services().Get(0).Methods()
		for i := range list.Len() {
			all = append(all, list.Get(i))
		}
	}
	return all
}

func (b *bench) dial() *grpc.ClientConn {
	conn := must(grpc.NewClient("passthrough:///gateway", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return peer.Dial(ctx, b.socket) })))(b.t)
	b.t.Cleanup(func() { conn.Close() })
	return conn
}

// Every call that names a sandbox is found by reflection, so that a new one is tested too.
func everyCallRefusesABadSandbox(t *testing.T, b *bench) {
	b.grant(denial("example.com", curl))
	before, conn := b.state(), b.dial()
	for _, method := range methods() {
		fields := method.Input().Fields()
		call := func(field protoreflect.Name, value string) error {
			request := dynamicpb.NewMessage(method.Input())
			for name, filler := range map[protoreflect.Name]protoreflect.Value{
				"name": protoreflect.ValueOf(b.name), "chunk_id": protoreflect.ValueOf("0"), "version": protoreflect.ValueOf(uint32(1)),
				"status": protoreflect.ValueOfEnum(2), "policy": protoreflect.ValueOf(policyOf(nil).ProtoReflect()),
				"proposed_rule": protoreflect.ValueOf(allow("example.com", 443, curl).ProtoReflect()),
			} {
				if fields.ByName(name) != nil {
					request.Set(fields.ByName(name), filler)
				}
			}
			if method.Name() == "DecideChunks" {
				request.Set(fields.ByName("verdict"), protoreflect.ValueOfEnum(1))
				request.Mutable(fields.ByName("chunks")).List().AppendMutable()
			}
			request.Set(fields.ByName(field), protoreflect.ValueOf(value))
			stream := must(conn.NewStream(b.ctx, &grpc.StreamDesc{ServerStreams: true}, fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())))(t)
			if err := stream.SendMsg(request); err != nil {
				return err
			}
			return stream.RecvMsg(dynamicpb.NewMessage(method.Output()))
		}
		if fields.ByName("name") == nil && fields.ByName("sandbox_id") == nil && fields.ByName("workspace") == nil {
			continue
		}
		t.Run(string(method.Name()), func(t *testing.T) {
			for _, value := range []string{"a\x00", "../box", "-box", "' OR ''='", "a\x1b[2J", strings.Repeat("a", 1<<16)} {
				if fields.ByName("name") != nil {
					fails(t, call("name", value), codes.InvalidArgument, "cannot name a sandbox")
				}
				if fields.ByName("sandbox_id") != nil {
					fails(t, call("sandbox_id", value), codes.NotFound, "with the id")
				}
				if fields.ByName("chunk_id") != nil {
					fails(t, call("chunk_id", value), codes.NotFound, "no proposal")
				}
				if fields.ByName("workspace") != nil {
					fails(t, call("workspace", value), codes.NotFound, "no workspace")
				}
			}
			if fields.ByName("name") != nil && method.Name() != "OpenSandbox" {
				fails(t, call("name", "missing"), codes.NotFound, `no sandbox named "missing"`)
			}
			if fields.ByName("name") != nil && method.Name() != "WatchChanges" {
				fails(t, call("name", ""), codes.InvalidArgument, "is required")
			}
		})
	}
	equal(t, "state", b.state(), before)
}

func badRequestsChangeNothing(t *testing.T, b *bench) {
	id := b.propose(denial("example.com", curl))
	before, ctx, name := b.state(), b.ctx, b.name
	bad, loaded := policyOf(map[string]*rule{"r": allow("https://example.com", 443, curl)}), openshellv1.PolicyStatus_POLICY_STATUS_LOADED
	merge := &openshellv1.UpdateConfigRequest{Name: name}
	merge.ProtoReflect().SetUnknown([]byte{7<<3 | 2, 0})
	for part, err := range map[string]error{
		"labels":                     errorOf(b.ListSandboxes(ctx, &openshellv1.ListSandboxesRequest{LabelSelector: "a=b"})),
		"id is required":             errorOf(b.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{})),
		"policy is required":         errorOf(b.UpdateConfig(ctx, &openshellv1.UpdateConfigRequest{Name: name})),
		"is a URL":                   errorOf(b.UpdateConfig(ctx, &openshellv1.UpdateConfigRequest{Name: name, Policy: bad})),
		"no settings":                errorOf(b.UpdateConfig(ctx, &openshellv1.UpdateConfigRequest{Name: name, SettingKey: "k"})),
		"no global policy":           errorOf(b.UpdateConfig(ctx, &openshellv1.UpdateConfigRequest{Name: name, Policy: policyOf(nil), Global: true})),
		"merge operations":           errorOf(b.UpdateConfig(ctx, merge)),
		"name a sandbox":             errorOf(b.ListSandboxPolicies(ctx, &openshellv1.ListSandboxPoliciesRequest{Global: true})),
		"LOADED or FAILED":           errorOf(b.ReportPolicyStatus(ctx, &openshellv1.ReportPolicyStatusRequest{SandboxId: b.id, Version: 1})),
		"version is required":        errorOf(b.ReportPolicyStatus(ctx, &openshellv1.ReportPolicyStatusRequest{SandboxId: b.id, Status: loaded})),
		"agent id must be":           errorOf(b.ReportPolicyStatus(ctx, &openshellv1.ReportPolicyStatusRequest{SandboxId: b.id, Version: 1, Status: loaded, AgentId: "\x00"})),
		"agent id is over":           errorOf(must(b.WatchPolicy(ctx, &controlv1.WatchPolicyRequest{SandboxId: b.id, AgentId: strings.Repeat("a", 257)}))(t).Recv()),
		"sender id":                  errorOf(b.SubmitPolicyAnalysis(ctx, &submitted{Name: name, SenderId: "\x00"})),
		"batch number":               errorOf(b.SubmitPolicyAnalysis(ctx, &submitted{Name: name, SenderId: "s", BatchNumber: math.MaxUint64})),
		"10001 proposals":            errorOf(b.SubmitPolicyAnalysis(ctx, &submitted{Name: name, ProposedChunks: make([]*chunk, 10_001)})),
		"want pending":               errorOf(b.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: name, StatusFilter: "open\x00"})),
		"proposal id is required":    errorOf(b.ApproveDraftChunk(ctx, &openshellv1.ApproveDraftChunkRequest{Name: name})),
		"a proposal id":              errorOf(b.decide(controlv1.Verdict_VERDICT_REJECT)),
		"10001 proposal ids":         errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, slices.Repeat([]string{id}, 10_001)...)),
		"APPROVE, REJECT or INSPECT": errorOf(b.decide(controlv1.Verdict_VERDICT_UNSPECIFIED, id)),
		"reason must be":             errorOf(b.RejectDraftChunk(ctx, &openshellv1.RejectDraftChunkRequest{Name: name, ChunkId: id, Reason: "\x00"})),
		"limit of 4096 bytes":        errorOf(b.RejectDraftChunk(ctx, &openshellv1.RejectDraftChunkRequest{Name: name, ChunkId: id, Reason: strings.Repeat("a", 4097)})),
		"write host: example.com":    errorOf(b.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Name: "new", Policy: bad})),
		`rule "r"`:                   errorOf(b.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Name: "new", DefaultPolicy: bad})),
		"not an absolute path":       errorOf(b.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Place: &controlv1.Place{Directory: "code"}})),
		"directory must be":          errorOf(b.find("/a\x00", true)),
		"directory is required":      errorOf(b.find("", false)),
		"not a whole proposal id":    errorOf(b.ReportChecks(ctx, &controlv1.ReportChecksRequest{SandboxId: b.id, CoveredChunkIds: []string{id, ""}})),
	} {
		fails(t, err, codes.InvalidArgument, part)
	}
	fails(t, errorOf(b.GetSandboxPolicyStatus(ctx, &openshellv1.GetSandboxPolicyStatusRequest{Name: name, Version: math.MaxUint32})), codes.NotFound, "its latest is 1")
	fails(t, errorOf(b.ReportPolicyStatus(ctx, &openshellv1.ReportPolicyStatusRequest{SandboxId: b.id, Version: 2, Status: loaded})), codes.NotFound, "no policy version 2")
	equal(t, "state", b.state(), before)
}
