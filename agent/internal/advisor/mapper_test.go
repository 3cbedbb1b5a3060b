package advisor

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const curl = "/usr/bin/curl"

func addresses(texts ...string) (ips []netip.Addr) {
	for _, text := range texts {
		ips = append(ips, netip.MustParseAddr(text))
	}
	return ips
}

func denied(host string, port uint16, program string, stage access.Stage, count int64, requests ...access.Request) access.Denial {
	what := access.Access{Host: host, Port: port, Stage: stage, Requests: requests}
	return access.Denial{Subject: access.Subject{Program: program}, Access: what, Count: count}
}

func request(method, path string) access.Request { return access.Request{Method: method, Path: path} }

func propose(t *testing.T, base string, d access.Denial) *openshellv1.PolicyChunk {
	t.Helper()
	parsed, _, err := policy.Parse("base.yaml", []byte("version: 1\n"+base), policy.Network{})
	if err != nil {
		t.Fatal(err)
	}
	engine, err := policy.NewEngine(parsed, policy.Network{})
	if err != nil {
		t.Fatal(err)
	}
	mapper := Mapper{Classify: new(egress.Network).Classify, LookUp: func(_ context.Context, name string, _ bool) []netip.Addr {
		return map[string][]netip.Addr{
			"db.corp.example": addresses("10.0.5.20"), "mixed.internal": addresses("93.184.216.34", "10.0.0.1"),
			"public.internal": addresses("93.184.216.34"), "multicast.internal": addresses("224.0.0.9"),
		}[name]
	}}
	var denials report.Aggregator
	if !denials.Add(d, "", time.Now()) {
		return nil
	}
	return mapper.Propose(t.Context(), engine, denials.Take()[0])
}

func TestWorkedRows(t *testing.T) {
	samples := []access.Request{request("GET", "/issues/42?x=1"), request("GET", "/issues/77"), request("POST", "/issues/7"), request("GET", "/u/42/repos")}
	for _, row := range []struct {
		denial     access.Denial
		name       string // empty for no proposal
		confidence float64
		notes      []string
		ips, rules []string
	}{
		{denied("httpbin.org", 443, curl, access.Connect, 1), "allow_httpbin_org_443", 0.65, nil, nil, nil},
		{denied("ip-api.com", 80, curl, access.Forward, 3), "allow_ip_api_com_80", 0.75, nil, nil, nil},
		{denied("pypi.org", 443, curl, access.Connect, 10), "allow_pypi_org_443", 0.85, nil, nil, nil},
		{denied("pypi.org", 443, "/usr/bin/pip", access.Connect, 10), "allow_pypi_org_443", 0.85, nil, nil, nil},
		{denied("db.corp.example", 5432, curl, access.SSRF, 12), "allow_db_corp_example_5432", 0.65, []string{"SSRF", "database", "internal"}, []string{"10.0.5.20"}, nil},
		{denied("10.1.2.3", 9999, curl, access.SSRF, 1), "allow_10_1_2_3_9999", 0.30, []string{"SSRF", "internal"}, nil, nil},
		{denied("172.32.0.1", 50000, curl, access.Connect, 2), "allow_172_32_0_1_50000", 0.50, []string{"ephemeral"}, nil, nil},
		{denied("localhost", 8080, curl, access.Connect, 1), "allow_localhost_8080", 0.65, []string{"loopback"}, nil, nil},
		{denied("fd00::1", 8443, curl, access.Forward, 1), "allow_fd001_8443", 0.65, []string{"internal"}, nil, nil},
		{denied("api.github.com", 443, curl, access.L7, 4, samples...), "allow_api_github_com_443", 0.75, nil, nil, []string{"GET /issues/*", "GET /u/42/repos", "POST /issues/7"}},
		{denied("cache.example", 49152, "", access.Connect, 3), "", 0, nil, nil, nil},

		{denied("mixed.internal", 443, curl, access.Connect, 1), "allow_mixed_internal_443", 0.65, []string{"internal"}, []string{"10.0.0.1", "93.184.216.34"}, nil},
		{denied("public.internal", 443, curl, access.Connect, 1), "allow_public_internal_443", 0.65, nil, nil, nil},
		{denied("multicast.internal", 443, curl, access.Connect, 1), "", 0, nil, nil, nil},
		{denied("a.example.com", 443, "/tmp/*", access.Connect, 1), "", 0, nil, nil, nil},
		{denied("a.example.com", 443, curl, access.Connect, 1, request("GET", "/**")), "", 0, nil, nil, nil},
	} {
		t.Run(fmt.Sprint(row.denial.Key()), func(t *testing.T) {
			proposal := propose(t, "", row.denial)
			if proposal.GetRuleName() != row.name || math.Abs(float64(proposal.GetConfidence())-row.confidence) > 0.001 {
				t.Fatalf("got %v", proposal)
			} else if proposal == nil {
				return
			}
			notes, endpoint := proposal.GetSecurityNotes(), proposal.GetProposedRule().GetEndpoints()[0]
			for _, word := range []string{"SSRF", "database", "internal", "ephemeral", "loopback"} {
				if strings.Contains(notes, word) != slices.Contains(row.notes, word) {
					t.Errorf("want %q in the notes, got %q", row.notes, notes)
				}
			}
			if found := findings.Of(proposal); findings.HasWarning(found) || findings.Notes(found) != notes {
				t.Errorf("want a notice for each note, got %v", found)
			}
			var rules []string
			for _, rule := range endpoint.GetRules() {
				rules = append(rules, rule.GetAllow().GetMethod()+" "+rule.GetAllow().GetPath())
			}
			inspected := endpoint.GetProtocol()+endpoint.GetTls()+endpoint.GetEnforcement() == "restterminateenforce"
			if !slices.Equal(endpoint.GetAllowedIps(), row.ips) || !slices.Equal(rules, row.rules) || inspected != (rules != nil) ||
				proposal.GetProposedRule().GetBinaries()[0].GetPath() != row.denial.Program {
				t.Errorf("the rule is %v", proposal.GetProposedRule())
			}
		})
	}
}

func TestANewProgramGetsTheRequestRulesOfTheOthers(t *testing.T) {
	const base = `network_policies:
  plain: {endpoints: [{host: a.example.com, port: 443}], binaries: [{path: /bin/a}]}
  open: {endpoints: [{host: a.example.com, port: 443, protocol: rest, access: full, credential_binding: {provider: p}}], binaries: [{path: /bin/c}]}
  strict: {endpoints: [{host: "*.example.com", port: 443, protocol: rest, enforcement: enforce, access: read-only}], binaries: [{path: /bin/b}]}`
	endpoint := propose(t, base, denied("a.example.com", 443, curl, access.Connect, 1)).GetProposedRule().GetEndpoints()[0]
	if endpoint.GetHost() != "a.example.com" || endpoint.GetAccess() != "read-only" || endpoint.GetEnforcement() != "enforce" || endpoint.GetCredentialBinding() != nil {
		t.Errorf("the endpoint is %v", endpoint)
	}
}

func TestTheRationaleWarnsOfWhatSpreadsAGrant(t *testing.T) {
	for program, want := range map[string]string{"/bin/dash": "is a shell", "/usr/bin/python3.11": "is an interpreter", "/tmp/a\nb": `Let a\nb connect`} {
		if got := propose(t, "", denied("a.example.com", 443, program, access.Connect, 1)).GetRationale(); !strings.Contains(got, want) {
			t.Errorf("for %q the rationale is %q", program, got)
		}
	}
}

func TestAProgramThatCanBeOverwrittenIsANoticeUnlessOnlyRootCould(t *testing.T) {
	for program, flagged := range map[string]bool{"/home/me/bin/tool": true, curl: false} {
		denial := denied("a.example.com", 443, program, access.Connect, 1)
		denial.Replaceable = true
		proposal := propose(t, "", denial)
		found := findings.Of(proposal)
		if (len(found) == 1) != flagged || findings.HasWarning(found) || strings.Contains(proposal.GetRationale(), "overwrite") == flagged {
			t.Errorf("%s has %v, and the rationale %q", program, found, proposal.GetRationale())
		}
	}
}
