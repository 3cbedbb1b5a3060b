package cli

import (
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func TestRulesToAddFitBesideTheLockedPolicy(t *testing.T) {
	proposal := func(id, host, program string) *openshellv1.PolicyChunk {
		return &openshellv1.PolicyChunk{Id: id, Host: host, Origin: apiconst.FromDenial, ProposedRule: &sandboxv1.NetworkPolicyRule{
			Name: id, Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: 443}}, Binaries: []*sandboxv1.NetworkBinary{{Path: program}},
		}}
	}
	proposals := []*openshellv1.PolicyChunk{
		proposal("taken", "a.test", "/home/u/bin/tool"), proposal("hostile", "b.test", "/x\n```\n# y"),
		proposal("expected", "quiet.test", curlPath), proposal("earlier", "earlier.test", curlPath),
	}
	r := report{Denials: []denialJSON{
		{ProposalID: "taken", Outcome: access.Denied}, {ProposalID: "hostile", Outcome: access.Denied}, {ProposalID: "expected", Outcome: access.Hidden},
	}}
	locked := policy.Merge(&sandboxv1.SandboxPolicy{}, []*sandboxv1.NetworkPolicyRule{proposal("taken", "a.test", curlPath).GetProposedRule()})
	lines, err := r.rulesToAdd(proposals, locked, anchors{home: "/home/u", project: "/src"})
	if err != nil || !containsAll(lines, []string{"  taken_more:\n", "~/bin/tool", "b.test"}) || strings.Contains(lines, "quiet") || strings.Contains(lines, "earlier") {
		t.Errorf("got %v:\n%s", err, lines)
	}
	for line := range strings.Lines(lines) {
		if strings.HasPrefix(strings.TrimSpace(line), "```") && !strings.HasPrefix(line, "    ") {
			t.Errorf("%q ends the code block", line)
		}
	}
}
