package advisor

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func advisorFor(t *testing.T, rules, ownPatterns string) (Mapper, *Known) {
	t.Helper()
	parsed, _, err := policy.Parse("base.yaml", []byte("version: 1\nnetwork_policies: {"+rules+"}"), policy.Network{})
	if err != nil {
		t.Fatal(err)
	}
	engine, err := policy.NewEngine(parsed, policy.Network{})
	patterns, patternsErr := LoadPatterns([]byte(ownPatterns))
	if err != nil || patternsErr != nil {
		t.Fatal(err, patternsErr)
	}
	return Mapper{Patterns: patterns, Classify: new(egress.Network).Classify, LookUp: func(context.Context, string, bool) []netip.Addr { return nil }}, NewKnown(engine, parsed)
}

func denialOf(host, program string, ancestors ...string) *access.Aggregate {
	denial := denied(host, 443, program, access.Connect, 1)
	denial.Ancestors = ancestors
	return &access.Aggregate{Denial: denial}
}

func TestPatternsNameTheJobAndItsNextHosts(t *testing.T) {
	const own = "\ufeff- job: our deploy tool\r\n  programs: [/opt/deploy/*]\r\n  hosts: [Deploy.Example.com]\r\n  next: ['blobs.example.com:8443']\r\n"
	mapper, known := advisorFor(t, "crates: {endpoints: [{host: static.crates.io, port: 443}], binaries: [{path: /opt/cargo}]}", own)
	for _, row := range []struct {
		denial    *access.Aggregate
		job, next string
	}{
		{denialOf("pypi.org", "/usr/bin/python3.11"), "pip or uv", "files.pythonhosted.org:443"},
		{denialOf("pypi.org", curl, "/bin/sh", "/home/a/.local/bin/uv"), "pip or uv", "files.pythonhosted.org:443"},
		{denialOf("files.pythonhosted.org", "/usr/bin/python3.11"), "pip or uv", ""},
		{denialOf("index.crates.io", "/usr/bin/cargo"), "cargo", "static.crates.io:443"},
		{denialOf("index.crates.io", "/opt/cargo"), "cargo", ""},
		{denialOf("repo.maven.apache.org", "/usr/lib/jvm/bin/java"), "Maven", ""},
		{denialOf("rubygems.org", "/usr/bin/ruby3.1"), "RubyGems", "index.rubygems.org:443"},
		{denialOf("github.com", "/usr/lib/git-core/git-remote-http"), "git using GitHub", ""},
		{denialOf("ghcr.io", "/usr/bin/podman"), "container images", "pkg-containers.githubusercontent.com:443"},
		{denialOf("api.anthropic.com", "/home/a/.local/share/claude/versions/2.1.0"), "Claude Code", ""},
		{denialOf("mirror.example.com", "/usr/local/go/bin/go"), "Go fetching", ""},
		{denialOf("mirror.example.com", "/usr/lib/apt/methods/http"), "apt", ""},
		{denialOf("deploy.example.com", "/opt/deploy/run"), "our deploy tool", "blobs.example.com:8443"},
		{denialOf("pypi.org", curl), "", ""},
		{denialOf("evil.example.com", "/usr/bin/python3.11", "/usr/bin/uv"), "", ""},
		{denialOf("evil.example.com", curl, "/usr/bin/npm"), "", ""},
	} {
		proposals := mapper.Advise(t.Context(), known, row.denial)
		var next []string
		for _, proposal := range proposals[1:] {
			next = append(next, fmt.Sprint(proposal.GetHost(), ":", proposal.GetPort()))
			if proposal.GetOrigin() != apiconst.Suggested || proposal.GetTotalHits() != 0 || proposal.GetGroupTitle() != proposals[0].GetGroupTitle() || proposal.GetBinary() != row.denial.Program {
				t.Errorf("%v suggests %v", row.denial.Key(), proposal)
			}
		}
		if first := proposals[0]; !strings.Contains(first.GetRationale(), row.job) || (first.GetGroupTitle() == "") != (row.job == "") || strings.Join(next, " ") != row.next {
			t.Errorf("%v: %q in group %q, then %q", row.denial.Key(), first.GetRationale(), first.GetGroupTitle(), next)
		}
	}
}

func TestABadPatternIsNamed(t *testing.T) {
	for file, cause := range map[string]string{
		"job: x": "want a list", "- {job: x, program: [a]}": "field program", "- {job: x}": "pattern 1: it needs programs",
		"- {job: x, programs: ['[']}": `the program "["`, "- {job: x, programs: [a], hosts: ['*.a.com']}": `the host "*.a.com"`,
		"- {job: x, programs: [a], next: [a.com]}": "needs hosts",
	} {
		if _, err := LoadPatterns([]byte(file)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %q", file, err, cause)
		}
	}
}

func TestAProposalThatFixesNothingIsDropped(t *testing.T) {
	mapper, known := advisorFor(t, "api: {binaries: [{path: "+curl+"}], endpoints: [{host: api.example.com, port: 443, protocol: rest, enforcement: enforce,"+
		" access: read-only, deny_rules: [{method: DELETE, path: '/**'}]}]}", "")
	asking := func(method string) []*openshellv1.PolicyChunk {
		s := denialOf("api.example.com", curl)
		s.Stage, s.Requests = access.L7, []access.Request{request(method, "/issues/*")}
		return mapper.Advise(t.Context(), known, s)
	}
	if proposals := asking("DELETE"); len(proposals) > 0 {
		t.Errorf("a deny rule would still refuse %v", proposals)
	}
	if result := asking("POST")[0].GetValidationResult(); !strings.Contains(result, "denied without this rule, and allowed with it") || !strings.Contains(result, "POST /issues/*") {
		t.Errorf("POST: %s", result)
	}
	if result := asking("GET")[0].GetValidationResult(); result != alreadyAllowed {
		t.Errorf("GET: %s", result)
	}
}

func TestRiskNotes(t *testing.T) {
	_, known := advisorFor(t, "a: {binaries: [{path: /a}], endpoints: [{host: api.github.com, port: 443}, {host: pypi.org, port: 443}, {host: '*.paypal.com', port: 443}]}", "")
	for host, want := range map[string]string{
		"github.com": "", "raw.github.com": "", "gitlab.com": "", "example.com": "", "files.pythonhosted.org": "", "ec2-203-0-113-5.compute-1.amazonaws.com": "",
		"githuh.com": "like github.com", "api.gihtub.com": "like github.com", "g1thub.com": "like github.com", "pypi.org.evil.net": "like pypi.org",
		"xn--pypal-4ve.com": "like paypal.com", "mzxw6ytboi2dgnrzgu3tqojq.example.com": "encoded", "4d7953656372657450617373776f7264a1b2.example.com": "encoded",
		"pastebin.com": "paste", "a.ngrok-free.app": "tunnel", "webhook.site": "webhook",
	} {
		if got := known.Risks(host, curl); !strings.Contains(findings.Notes(got), want) || (want != "") != findings.HasWarning(got) {
			t.Errorf("%s: got %q, want %q", host, got, want)
		}
	}
	if got := known.Risks("example.com", "/var/tmp/x"); !strings.Contains(findings.Notes(got), "temporary folder") || !findings.HasWarning(got) {
		t.Errorf("a temporary program: %q", got)
	}
}

func TestOffers(t *testing.T) {
	mapper, known := advisorFor(t, "", "")
	offered := func(lastStatus string, denials ...*access.Aggregate) (list []string) {
		var offers Offers
		for i, s := range denials {
			for _, wider := range offers.Note(mapper.Checked(t.Context(), known, s), map[bool]string{true: lastStatus}[i == len(denials)-1]) {
				if proposal := offers.Ready(t.Context(), mapper, known.Engine, wider); proposal != nil {
					list = append(list, proposal.GetHost()+" "+proposal.GetBinary())
				}
			}
		}
		return list
	}
	under := func(domain string, count int) (denials []*access.Aggregate) {
		for i := range count {
			denials = append(denials, denialOf(fmt.Sprintf("h%d.%s", i, domain), curl))
		}
		return denials
	}
	by := func(programs ...string) (denials []*access.Aggregate) {
		for _, program := range programs {
			denials = append(denials, denialOf("example.com", program))
		}
		return denials
	}
	for want, got := range map[string][]string{
		"*.cdn.example.com " + curl:                    offered("", under("cdn.example.com", 12)...),
		"example.com /opt/node/v*/bin/node":            offered("", by("/opt/node/v20.1.0/bin/node", "/opt/node/v20.2.0/bin/node")...),
		"example.com /tmp/go-build*/b001/exe/main":     offered("", by("/tmp/go-build123/b001/exe/main", "/tmp/go-build98765/b001/exe/main")...),
		`example.com /opt/[x]/*/tool`:                  offered("", by("/opt/[x]/1/tool", "/opt/[x]/2/tool")...),
		"example.com /nix/store/*-curl-8.4.0/bin/curl": offered("", by("/nix/store/"+strings.Repeat("az", 16)+"-curl-8.4.0/bin/curl", "/nix/store/"+strings.Repeat("by", 16)+"-curl-8.4.0/bin/curl")...),
	} {
		if !slices.Equal(got, []string{want}) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	for _, domain := range []string{"com", "co.uk", "github.io", "s3.amazonaws.com", "blob.core.windows.net", "ngrok.io", "internal"} {
		if got := offered("", under(domain, 6)...); got != nil {
			t.Errorf("strangers share %s, but got %q", domain, got)
		}
	}
	if got := slices.Concat(offered("", under("example.com", 4)...), offered("rejected", under("example.com", 5)...), offered("", by("/a/tool", "/b/tool")...)); got != nil {
		t.Errorf("got %q too soon", got)
	}
}
