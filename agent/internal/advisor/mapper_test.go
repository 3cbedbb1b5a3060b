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

	"github.com/openshell/openshell/agent/internal/host"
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

func propose(t *testing.T, base string, d Denial) *openshellv1.PolicyChunk {
	t.Helper()
	parsed, _, err := policy.Parse("base.yaml", []byte("version: 1\n"+base), policy.Network{})
	if err != nil {
		t.Fatal(err)
	}
	engine, err := policy.NewEngine(parsed, policy.Network{})
	if err != nil {
		t.Fatal(err)
	}
	mapper := Mapper{Classify: new(host.Network).Classify, LookUp: func(_ context.Context, name string, _ bool) []netip.Addr {
		return map[string][]netip.Addr{
			"db.corp.example": addresses("10.0.5.20"), "mixed.internal": addresses("93.184.216.34", "10.0.0.1"),
			"public.internal": addresses("93.184.216.34"), "multicast.internal": addresses("224.0.0.9"),
		}[name]
	}}
	var denials Aggregator
	if !denials.Add(d, "", time.Now()) {
		return nil
	}
	return mapper.Chunk(t.Context(), engine, denials.Take()[0])
}

func TestWorkedRows(t *testing.T) {
	samples := []Request{{"GET", "/issues/42?x=1"}, {"GET", "/issues/77"}, {"POST", "/issues/7"}, {"GET", "/u/42/repos"}}
	for _, row := range []struct {
		denial     Denial
		name       string // empty for no chunk
		confidence float64
		notes      []string
		ips, rules []string
	}{
		{Denial{Key: Key{"httpbin.org", 443, curl}, Count: 1, Stage: Connect}, "allow_httpbin_org_443", 0.65, nil, nil, nil},
		{Denial{Key: Key{"ip-api.com", 80, curl}, Count: 3, Stage: Forward}, "allow_ip_api_com_80", 0.75, nil, nil, nil},
		{Denial{Key: Key{"pypi.org", 443, curl}, Count: 10, Stage: Connect}, "allow_pypi_org_443", 0.85, nil, nil, nil},
		{Denial{Key: Key{"pypi.org", 443, "/usr/bin/pip"}, Count: 10, Stage: Connect}, "allow_pypi_org_443", 0.85, nil, nil, nil},
		{Denial{Key: Key{"db.corp.example", 5432, curl}, Count: 12, Stage: SSRF}, "allow_db_corp_example_5432", 0.65, []string{"SSRF", "database", "internal"}, []string{"10.0.5.20"}, nil},
		{Denial{Key: Key{"10.1.2.3", 9999, curl}, Count: 1, Stage: SSRF}, "allow_10_1_2_3_9999", 0.30, []string{"SSRF", "internal"}, nil, nil},
		{Denial{Key: Key{"172.32.0.1", 50000, curl}, Count: 2, Stage: Connect}, "allow_172_32_0_1_50000", 0.50, []string{"ephemeral"}, nil, nil},
		{Denial{Key: Key{"localhost", 8080, curl}, Count: 1, Stage: Connect}, "allow_localhost_8080", 0.65, []string{"loopback"}, nil, nil},
		{Denial{Key: Key{"fd00::1", 8443, curl}, Count: 1, Stage: Forward}, "allow_fd001_8443", 0.65, []string{"internal"}, nil, nil},
		{Denial{Key: Key{"api.github.com", 443, curl}, Count: 4, Stage: L7, Requests: samples}, "allow_api_github_com_443", 0.75, nil, nil, []string{"GET /issues/*", "GET /u/42/repos", "POST /issues/7"}},
		{Denial{Key: Key{"cache.example", 49152, ""}, Count: 3, Stage: Connect}, "", 0, nil, nil, nil},

		{Denial{Key: Key{"mixed.internal", 443, curl}, Count: 1}, "allow_mixed_internal_443", 0.65, []string{"internal"}, []string{"10.0.0.1", "93.184.216.34"}, nil},
		{Denial{Key: Key{"public.internal", 443, curl}, Count: 1}, "allow_public_internal_443", 0.65, nil, nil, nil},
		{Denial{Key: Key{"multicast.internal", 443, curl}, Count: 1}, "", 0, nil, nil, nil},
		{Denial{Key: Key{"a.example.com", 443, "/tmp/*"}, Count: 1}, "", 0, nil, nil, nil},
		{Denial{Key: Key{"a.example.com", 443, curl}, Count: 1, Requests: []Request{{"GET", "/**"}}}, "", 0, nil, nil, nil},
	} {
		t.Run(fmt.Sprint(row.denial.Key), func(t *testing.T) {
			chunk := propose(t, "", row.denial)
			if chunk.GetRuleName() != row.name || math.Abs(float64(chunk.GetConfidence())-row.confidence) > 0.001 {
				t.Fatalf("got %v", chunk)
			} else if chunk == nil {
				return
			}
			notes, endpoint := chunk.GetSecurityNotes(), chunk.GetProposedRule().GetEndpoints()[0]
			for _, word := range []string{"SSRF", "database", "internal", "ephemeral", "loopback"} {
				if strings.Contains(notes, word) != slices.Contains(row.notes, word) {
					t.Errorf("want %q in the notes, got %q", row.notes, notes)
				}
			}
			if found := findings.Of(chunk); findings.HasWarning(found) || findings.Notes(found) != notes {
				t.Errorf("want a notice for each note, got %v", found)
			}
			var rules []string
			for _, rule := range endpoint.GetRules() {
				rules = append(rules, rule.GetAllow().GetMethod()+" "+rule.GetAllow().GetPath())
			}
			inspected := endpoint.GetProtocol()+endpoint.GetTls()+endpoint.GetEnforcement() == "restterminateenforce"
			if !slices.Equal(endpoint.GetAllowedIps(), row.ips) || !slices.Equal(rules, row.rules) || inspected != (rules != nil) ||
				chunk.GetProposedRule().GetBinaries()[0].GetPath() != row.denial.Program {
				t.Errorf("the rule is %v", chunk.GetProposedRule())
			}
		})
	}
}

func TestANewProgramGetsTheRequestRulesOfTheOthers(t *testing.T) {
	const base = `network_policies:
  plain: {endpoints: [{host: a.example.com, port: 443}], binaries: [{path: /bin/a}]}
  open: {endpoints: [{host: a.example.com, port: 443, protocol: rest, access: full, credential_binding: {provider: p}}], binaries: [{path: /bin/c}]}
  strict: {endpoints: [{host: "*.example.com", port: 443, protocol: rest, enforcement: enforce, access: read-only}], binaries: [{path: /bin/b}]}`
	endpoint := propose(t, base, Denial{Key: Key{"a.example.com", 443, curl}}).GetProposedRule().GetEndpoints()[0]
	if endpoint.GetHost() != "a.example.com" || endpoint.GetAccess() != "read-only" || endpoint.GetEnforcement() != "enforce" || endpoint.GetCredentialBinding() != nil {
		t.Errorf("the endpoint is %v", endpoint)
	}
}

func TestTheRationaleWarnsOfWhatSpreadsAGrant(t *testing.T) {
	for program, want := range map[string]string{"/bin/dash": "is a shell", "/usr/bin/python3.11": "is an interpreter", "/tmp/a\nb": `Let a\nb connect`} {
		if got := propose(t, "", Denial{Key: Key{"a.example.com", 443, program}}).GetRationale(); !strings.Contains(got, want) {
			t.Errorf("for %q the rationale is %q", program, got)
		}
	}
}

func TestAProgramThatCanBeOverwrittenIsANoticeUnlessOnlyRootCould(t *testing.T) {
	for program, flagged := range map[string]bool{"/home/me/bin/tool": true, curl: false} {
		chunk := propose(t, "", Denial{Key: Key{"a.example.com", 443, program}, Replaceable: true})
		found := findings.Of(chunk)
		if (len(found) == 1) != flagged || findings.HasWarning(found) || strings.Contains(chunk.GetRationale(), "overwrite") == flagged {
			t.Errorf("%s has %v, and the rationale %q", program, found, chunk.GetRationale())
		}
	}
}
