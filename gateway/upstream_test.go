package gateway

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A message is written and read by field number alone, as by a client that was
// built from NVIDIA OpenShell's definitions.
type message []byte

func field[T string | message](number protowire.Number, value T) message {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), []byte(value))
}

func varint(number protowire.Number, value uint64) message {
	return protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.VarintType), value)
}

// raw returns the encoded value of the first field with a number.
func (m message) raw(wanted protowire.Number) []byte {
	for len(m) > 0 {
		number, kind, size := protowire.ConsumeTag(m)
		if number == wanted {
			return m[size:]
		}
		m = m[size+protowire.ConsumeFieldValue(number, kind, m[size:]):]
	}
	return nil
}

func (m message) get(number protowire.Number) message {
	value, _ := protowire.ConsumeBytes(m.raw(number))
	return value
}

func (m message) text(number protowire.Number) string { return string(m.get(number)) }

func (m message) number(number protowire.Number) uint64 {
	value, _ := protowire.ConsumeVarint(m.raw(number))
	return value
}

func TestUpstreamClientsRunTheLoop(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)})
	conn := b.dial()
	call := func(method string, fields ...message) message {
		t.Helper()
		request, response := &emptypb.Empty{}, &emptypb.Empty{}
		request.ProtoReflect().SetUnknown([]byte(slices.Concat(fields...)))
		if err := conn.Invoke(b.ctx, "/openshell.v1.OpenShell/"+method, request, response); err != nil {
			t.Fatalf("%s: %v", method, err)
		}
		return message(response.ProtoReflect().GetUnknown())
	}
	name := field(1, b.name)
	proposal := func(host string) message {
		endpoint := slices.Concat(field(1, host), varint(2, 443), varint(18, 1))
		rule := slices.Concat(field(1, "r"), field(2, endpoint), field(3, slices.Concat(field(1, curl), varint(2, 1))))
		return field(2, slices.Concat(field(3, "r"), field(4, rule), field(5, "Why."), varint(13, 3), field(16, curl), field(17, "unknown here")))
	}
	equal(t, "healthy", call("Health").number(1), 1)
	equal(t, "sandbox id", call("GetSandbox", name).get(1).get(1).text(1), b.id)
	equal(t, "listed", call("ListSandboxes").get(1).get(1).text(2), b.name)
	accepted := call("SubmitPolicyAnalysis", proposal("a.example"), field(3, "mechanistic"), field(4, b.name), field(6, "default"))
	equal(t, "accepted", accepted.number(1), 1)

	id, listed := accepted.text(4), call("GetDraftPolicy", name, field(2, "pending")).get(1)
	equal(t, "chunk", []string{listed.text(1), listed.text(2), listed.get(4).get(2).text(1), listed.text(5), listed.text(16)}, []string{id, "pending", "a.example", "Why.", curl})
	equal(t, "hits", listed.number(13), 3)
	approved := call("ApproveDraftChunk", name, field(2, id), field(4, listed.text(20)))
	equal(t, "version", approved.number(1), 2)
	equal(t, "hash", call("GetSandboxConfig", field(1, b.id)).text(3), approved.text(2))
	call("ReportPolicyStatus", field(1, b.id), varint(2, 2), varint(3, 2))
	equal(t, "active version", call("GetSandboxPolicyStatus", name).number(2), 2)
	call("RejectDraftChunk", name, field(2, id), field(3, "no"))
	equal(t, "reason", call("GetDraftPolicy", name).get(1).text(18), "no")

	call("SubmitPolicyAnalysis", proposal("b.example"), field(4, b.name))
	equal(t, "approved", call("ApproveAllDraftChunks", name, varint(2, 1)).number(3), 1)
	call("SubmitPolicyAnalysis", proposal("c.example"), field(4, b.name))
	equal(t, "cleared", call("ClearDraftChunks", name).number(1), 1)
	entry := call("GetDraftHistory", name).get(1)
	equal(t, "history", []string{entry.text(2), entry.text(4)}, []string{"proposed", id})
	equal(t, "new base", call("UpdateConfig", name, field(2, field(2, field(2, "/usr")))).number(1), 5)
	equal(t, "latest revision", call("ListSandboxPolicies", name).get(1).number(1), 5)
}
