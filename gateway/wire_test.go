package gateway

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/emptypb"
)

// send makes any call with a request that is written by field number, and returns how its first answer ends.
func (b *bench) send(method string, fields ...message) error {
	b.t.Helper()
	request := &emptypb.Empty{}
	request.ProtoReflect().SetUnknown([]byte(slices.Concat(fields...)))
	stream := must(b.NewStream(b.ctx, &grpc.StreamDesc{ServerStreams: true}, method))(b.t)
	_ = stream.SendMsg(request) // the answer says why
	return stream.RecvMsg(&emptypb.Empty{})
}

const upstreamService = "/openshell.v1.OpenShell/"

func TestNoCallDropsAFieldThatItDoesNotKnow(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)})
	before := b.state()
	for _, method := range methods() {
		name := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
		fails(t, b.send(name, varint(99, 1)), codes.Unimplemented, "unknown field 99 in "+string(method.Input().Name()))
	}
	approval := field(4, slices.Concat(field(1, "0"), varint(3, 1)))
	fails(t, b.send(upstreamService+"ApproveAllDraftChunks", field(1, b.name), approval), codes.Unimplemented, "3 in DraftChunkApproval")
	equal(t, "the state", b.state(), before)
}

func TestAClientOfTheNewerFormatIsRefused(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)})
	name, named, all := field(1, b.name), field(1, "default"), field(2, "")
	timestamp := field(2, field(14, varint(1, 1)))
	for _, err := range []error{
		b.send(upstreamService+"GetSandbox", name, field(2, named)),
		b.send(upstreamService+"ListSandboxes", field(4, all)),
		b.send(upstreamService+"ListSandboxes", field(2, "a page token")),
		b.send(upstreamService+"GetSandboxConfig", name, field(3, named)),
		b.send(upstreamService+"SubmitPolicyAnalysis", field(4, b.name), timestamp),
	} {
		fails(t, err, codes.Unimplemented, "NVIDIA OpenShell 0.0.x and not that of 0.1")
	}
}

func TestAPolicyWithMoreBesideItIsRefused(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)})
	before := b.state()
	name, base := field(1, b.name), field(2, field(2, field(2, "/usr")))
	for cause, more := range map[string]message{
		"merge operations": field(7, field(3, field(1, "a rule to remove"))),
		"annotations":      field(9, slices.Concat(field(1, "key"), field(2, "value"))),
		"settings":         varint(5, 1),
	} {
		fails(t, b.send(upstreamService+"UpdateConfig", name, base, more), codes.InvalidArgument, cause)
	}
	equal(t, "the state", b.state(), before)
}

func TestAnUpstreamSubmissionMayHoldItsStatistics(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)})
	rule := slices.Concat(field(2, slices.Concat(field(1, "a.example"), varint(2, 443))), field(3, field(1, curl)))
	proposal := field(2, slices.Concat(field(3, "r"), field(4, rule), field(8, "an id"), field(11, "initial")))
	summary := field(1, slices.Concat(varint(11, 3), field(12, "curl a.example"), varint(17, 1)))
	equal(t, "the call", b.send(upstreamService+"SubmitPolicyAnalysis", summary, proposal, field(4, b.name), field(5, varint(1, 9))), nil)
	equal(t, "chunks", len(b.chunks("")), 1)
}
