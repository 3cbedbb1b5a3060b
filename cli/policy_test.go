package cli

import (
	"errors"
	"strings"
	"testing"
	"time"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func TestSetKeepsApprovals(t *testing.T) {
	p := newProject(t)
	p.run("rule approve --chunk-id", p.deny("approved.test")).exits(0)
	p.file("a.yaml", allowing("a.test", curlPath))
	p.file("b.yaml", allowing("b.test", "curl"))
	p.run("policy set --policy a.yaml --wait --timeout 5").exits(0).printsExactly("set the base policy of \"app\" and kept 1 approval; policy version 3\n")
	p.run("policy set --policy a.yaml -o json").exits(0).prints(`"version": 3`, `"changed": false`, `"approvals_kept": 1`)
	p.run("policy set --policy a.yaml --policy", p.file("typo.yaml", "versions: 1")).fails(exitFailure, "typo.yaml:1: ")
	p.run("policy set --policy a.yaml --policy b.yaml").exits(0).prints("version 4").says("b.yaml:4: warning")
	p.run("policy export").prints("approved.test", "a.test", "b.test")
}

func TestGetAndList(t *testing.T) {
	p := newProject(t)
	p.run("policy get -o json").exits(0).prints(`"version": 1`, `"network_policies": {}`)
	p.run("policy set --policy", p.file("p.yaml", allowing("base.test", curlPath))).exits(0)
	p.run("rule approve --chunk-id", p.deny("approved.test")).exits(0)

	p.run("policy get").exits(0).prints("Version:  3\n", "Hash:", "Status:").omits("---")
	p.run("policy get --full").prints("\n---\n", "base.test", "approved.test")
	p.run("policy get --base").prints("\n---\n", "base.test").omits("approved.test")
	p.run("policy get --rev 2 --full").prints("superseded", "base.test").omits("approved.test")
	p.run("policy get -o json").prints(`"hash": "`, `"status": "`, "approved.test").omits("base_policy")
	p.run("policy get --base -o json").prints("approved.test", "base_policy")
	p.run("policy get --rev 9").fails(exitFailure, "9")

	p.run("policy list").prints("VERSION", "\n3 ", "\n1 ")
	revisions := decoded[struct{ Revisions []revisionJSON }](p.run("policy list --limit 2 -o json")).Revisions
	if len(revisions) != 2 || revisions[0].Version != 3 || revisions[1].Status != "superseded" {
		t.Errorf("got %+v", revisions)
	}
}

func TestAnExportLoadsAsTheSamePolicy(t *testing.T) {
	p := newProject(t)
	p.deny("db.internal", "10.0.0.7")
	p.submit(proposal("example.com", "/opt/\u202e\U000e0041: #/tool"))
	p.run("rule approve-all").exits(0)
	want := decoded[revisionJSON](p.run("policy get -o json")).Hash
	for _, format := range []string{formatTable, formatJSON} {
		p.open(format, "/"+format)
		p.run("policy set", format, "--policy", p.file("export", p.run("policy export -o", format).stdout)).exits(0)
		if got := decoded[revisionJSON](p.run("policy get -o json", format)).Hash; got != want {
			t.Errorf("as %s: hash %s, want %s", format, got, want)
		}
	}
}

func TestWaitingForALateAgent(t *testing.T) {
	p := newProject(t)
	p.run("policy set --policy", p.file("p.yaml", allowing("a.test", curlPath))).exits(0)
	a, sandbox := &app{stderr: p.capture()}, target{p.rpc, "app"}
	rollout := &openshellv1.Rollout{Version: 2, SilentAgents: []string{"slow"}}
	p.ok(a.checkRollout(rollout))
	if stderr := p.captured(a.stderr); !strings.Contains(stderr, "no answer from agent slow") {
		t.Errorf("got %q", stderr)
	}

	err := awaitLoad(t.Context(), sandbox, rollout, time.Time{})
	if exit, _ := errors.AsType[exitError](err); exit.code != exitTimeout {
		t.Errorf("past the deadline: got %v", err)
	}
	p.startAgent("")
	if err := awaitLoad(t.Context(), sandbox, rollout, time.Time{}); err != nil || len(rollout.GetSilentAgents()) > 0 {
		t.Errorf("once it is loaded: got %v, %v", rollout, err)
	}
}
