package amend

import (
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func TestARangeIsAddedAndCut(t *testing.T) {
	p := &sandboxv1.SandboxPolicy{}
	for _, step := range []struct {
		Request
		want string
	}{
		{Request{AddEndpoints: []string{"a.test:10-20"}, Binaries: []string{"/a"}, RuleName: "r"}, "a.test:10-20"},
		{Request{RemoveEndpoints: []string{"a.test:11"}}, "a.test:10 a.test:12-20"},
		{Request{AddEndpoints: []string{"a.test:13-14"}, Binaries: []string{"/a"}}, "a.test:10 a.test:12-20"},
		{Request{RemoveEndpoints: []string{"a.test:15-99"}}, "a.test:10 a.test:12-14"},
		{Request{RemoveEndpoints: []string{"a.test:1-14"}}, ""},
	} {
		amendment, err := step.Parse(policy.Network{})
		if err == nil {
			p, _, err = amendment.Apply(p)
		}
		if got := strings.Join(ruletext.Endpoints(p.GetNetworkPolicies()["r"]), " "); err != nil || got != step.want {
			t.Fatalf("%+v: got %q, %v", step.Request, got, err)
		}
	}
}
