package workload

import (
	"fmt"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/cgroup"
)

func TestWhichCgroupsCanBeAttached(t *testing.T) {
	const root, agent, caller = "/cg", "/cg/system/agent", "/cg/user/session"
	for target, want := range map[cgroup.Group]string{
		"/cg": "root cgroup", "/": "not below", "/cgroups/x": "not below", "/cg/system": "the agent", agent: "the agent", "/cg/user": "this command",
		caller: "this command", "/cg/openshell-0123456789ab/runs/a": "own runs", "/cg/openshell-ci.service": "<nil>",
		"/cg/system/agent2": "<nil>", "/cg/user/session/job": "<nil>",
	} {
		if got := fmt.Sprint(whyNotAttachable(root, target, agent, caller)); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", target, got, want)
		}
	}
}
