package cli

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func TestAccessChangesAreDescribedByEndpointAndProgram(t *testing.T) {
	rule := func(name, endpoint string, programs ...string) *sandboxv1.SandboxPolicy {
		file := fmt.Sprintf("network_policies: {%s: {endpoints: [{%s}], binaries: [{path: %s}]}}",
			name, endpoint, strings.Join(programs, "}, {path: "))
		parsed, _, err := policy.Parse("policy.yaml", []byte(file), policy.Network{})
		if err != nil {
			t.Fatal(err)
		}
		return parsed
	}
	before := rule("web", "host: a.test, port: 443", "/bin/a")
	huge := rule("web", "host: a.test, port: 443", "/bin/a")
	huge.NetworkPolicies["web"].Endpoints[0].Ports = make([]uint32, maxComparedPairs)
	for name, c := range map[string]struct {
		after *sandboxv1.SandboxPolicy
		want  []string
	}{
		"a new name": {rule("other", "host: a.test, ports: [443]", "/bin/a"), nil},
		"a new host": {
			rule("web", "host: b.test, port: 443", "/bin/a"),
			[]string{"lost: a.test:443 for /bin/a", "gained: b.test:443 for /bin/a"},
		},
		"one more program": {rule("web", "host: a.test, port: 443", "/bin/a", "/bin/b"), []string{"gained: a.test:443 for /bin/b"}},
		"new limits": {
			rule("web", "host: a.test, port: 443, protocol: rest, access: read-only", "/bin/a"),
			[]string{"with other request rules or addresses: a.test:443 for /bin/a"},
		},
		"many ports": {
			rule("web", "host: a.test, ports: [1, 2, 3, 4, 5, 6, 443]", "/bin/a"),
			[]string{"gained: a.test:1 for /bin/a, a.test:2 for /bin/a, a.test:3 for /bin/a, a.test:4 for /bin/a and 2 others"},
		},
		"too many to compare": {huge, []string{"changed rules: web"}},
	} {
		if got := describeAccessChange(before, c.after); !slices.Equal(got, c.want) {
			t.Errorf("%s:\n got %q\nwant %q", name, got, c.want)
		}
	}
}
