package cli

import (
	"testing"

	"github.com/openshell/openshell/internal/apiconst"
)

func TestAllowStoresAnApprovedProposal(t *testing.T) {
	p := newProject(t)
	p.run("allow Example.com --binary /opt/tool").exits(0).prints("approved example.com:443 for /opt/tool")
	p.run("policy check --binary /opt/tool example.com:443").exits(0).prints("from an approval in this sandbox")
	p.run("policy check --binary /opt/other example.com:443").exits(exitDenied)

	p.run("allow svc.test:6990-7010 --for 1h").exits(0).prints("svc.test:6990-7010 for /**, until")
	p.run("policy check --binary /opt/other svc.test:7010").exits(0)
	p.run("policy check --binary /opt/other svc.test:7011").exits(exitDenied)
	p.run("rule reject svc.test").exits(0).prints("revoked")
	p.run("policy check --binary /opt/other svc.test:7010").exits(exitDenied)

	p.run("allow pastebin.com -o json").exits(0).prints("drop_site", "program_pattern")
	p.run("allow [2001:db8::1]:22 --binary /opt/tool").exits(0).prints("[2001:db8::1]:22")
}

func TestAllowRefusesBadInput(t *testing.T) {
	p := newProject(t)
	for line, cause := range map[string]string{
		"allow https://example.com":                "want HOST",
		"allow example.com:0":                      "port",
		"allow example.com:9-1":                    "backwards",
		"allow :443":                               "a host is required",
		"allow example.com --binary no-such-thing": "PATH",
	} {
		p.run(line).fails(exitUsage, cause)
	}
	if got := p.proposals(); len(got) > 0 {
		t.Errorf("stored %v", got)
	}
}

func TestAnApprovalEverywhereIsListedAndRevokedFromAnySandbox(t *testing.T) {
	p := newProject(t)
	p.open("web", "/srv/web")
	id := p.deny("a.test")
	p.run("rule approve a.test --everywhere").exits(0).prints(", everywhere")
	p.run("rule get web").exits(0).prints(id[:8], "everywhere")
	p.run("rule get web -o json").exits(0).prints(`"everywhere": true`)
	p.run("policy check web --binary /usr/bin/curl a.test:443").exits(0).prints("from an approval everywhere")
	p.run("rule reject web", id[:8]).exits(0).prints("revoked", ", everywhere")
	p.expectStatus(apiconst.Rejected, id)
}

func TestAWordNamesAProposalOnlyIfOneFits(t *testing.T) {
	p := newProject(t)
	byCurl, other := p.deny("a.test"), p.submit(proposal("a.test", "/opt/tool"))
	p.run("rule approve a.test").fails(exitFailure, "fits 2 proposals", byCurl[:8], other[:8])
	p.run("rule approve b.test").fails(exitFailure, "rule get")
	p.run("rule approve app").fails(exitUsage, "is a sandbox")
	p.run("rule approve").fails(exitUsage, "--chunk-id")
	p.expectStatus(apiconst.Pending, byCurl, other)

	p.run("rule reject", other[:8]).exits(0)
	p.run("rule approve a.test:443").exits(0)
	p.expectStatus(apiconst.Approved, byCurl)
	p.expectStatus(apiconst.Rejected, other)
}
