package policy

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// withSets gives each "PROGRAM KEYS" an endpoint at a.test:443, in a rule of its own.
func withSets(t fataler, sets ...string) *sandboxv1.SandboxPolicy {
	document := "network_policies:\n"
	for i, set := range sets {
		program, keys, _ := strings.Cut(set, " ")
		if !strings.HasPrefix(keys, "host:") {
			keys = "host: a.test, " + keys
		}
		document += fmt.Sprintf("  r%d: {endpoints: [{port: 443, %s}], binaries: [{path: '%s'}]}\n", i, keys, program)
	}
	return mustParse(t, document)
}

func endpointWith(t fataler, keys string) *sandboxv1.NetworkEndpoint {
	return withSets(t, "/new "+keys).GetNetworkPolicies()["r0"].GetEndpoints()[0]
}

func restrict(t fataler, base *sandboxv1.SandboxPolicy, own *sandboxv1.NetworkEndpoint) *sandboxv1.NetworkEndpoint {
	restricted, _, err := mustEngine(t, base).Restrict(context.Background(), own)
	if err != nil {
		t.Fatalf("Restrict: %v", err)
	}
	return restricted
}

// allowing writes rules from "METHOD PATH".
func allowing(requests ...string) string {
	var rules []string
	for _, request := range requests {
		method, path, _ := strings.Cut(request, " ")
		rules = append(rules, fmt.Sprintf("{allow: {method: '%s', path: '%s'}}", method, path))
	}
	return "rules: [" + strings.Join(rules, ", ") + "]"
}

func TestRestrictKeepsWhatEverySetAllows(t *testing.T) {
	const enforced, audited = "protocol: rest, enforcement: enforce, ", "protocol: rest, enforcement: audit, "
	const readOnly, none = enforced + "access: read-only", enforced + "access: none"
	const noWebSockets = ", deny_rules: [{method: WEBSOCKET_TEXT, path: '**'}]"
	for name, c := range map[string]struct {
		sets []string
		want string
	}{
		"plain sets":          {[]string{"/a", "/b access: full, credential_binding: {provider: p}"}, ""},
		"the widest is first": {[]string{"/a " + enforced + "access: full", "/b access: read-write", "/c access: read-only", "/d"}, readOnly},
		"credential keys": {
			[]string{"/a access: read-only, credential_binding: {provider: p}, credential_signing: sigv4, signing_service: s3"},
			readOnly,
		},
		"a wildcard host":     {[]string{"/a host: '*.b.test', access: none", "/b host: 'a.test', access: read-only"}, readOnly},
		"rules and a preset":  {[]string{"/a access: read-only", "/b " + allowing("* /v1/**", "POST /v2")}, enforced + allowing("GET /v1/**", "OPTIONS /v1/**") + noWebSockets},
		"globs that overlap":  {[]string{"/a " + allowing("GET /repos/*/issues"), "/b " + allowing("GET /repos/acme/**")}, enforced + allowing("GET /repos/acme/issues")},
		"nothing in common":   {[]string{"/a " + allowing("GET /a"), "/b " + allowing("GET /b")}, none},
		"one program's rules": {[]string{"/a " + allowing("GET /a"), "/a " + allowing("GET /b")}, enforced + allowing("GET /a", "GET /b")},
		"a pattern's rules":   {[]string{"/* access: read-only", "/a " + allowing("POST /b")}, readOnly},
		"deny rules": {
			[]string{"/a access: full, deny_rules: [{path: /x}]", "/b access: read-only, deny_rules: [{path: /y}]"},
			readOnly + ", deny_rules: [{path: /x}, {path: /y}]",
		},
		"an endpoint's path": {[]string{"/a access: full, path: /v1/**"}, enforced + allowing("* /v1/**", "* /v1")},
		"a path's filter":    {[]string{"/a access: read-only", "/a protocol: sql, access: full, path: /gql"}, readOnly + ", deny_rules: [{path: /gql}]"},
		"a path's messages": {
			[]string{"/a " + allowing("GET /**"), "/a protocol: graphql, access: full, path: /g"},
			enforced + allowing("GET **") + ", deny_rules: [{method: GET, path: '/[gG]'}, {method: GET, path: '/[gG]/'}]",
		},
		"a filter":             {[]string{"/a protocol: graphql, access: full", "/b access: read-only"}, none},
		"all skip TLS":         {[]string{"/a access: read-only, tls: skip", "/b"}, readOnly + ", tls: skip"},
		"one skips TLS":        {[]string{"/a access: read-only, tls: skip", "/b access: read-write"}, readOnly},
		"one encoded slash":    {[]string{"/a access: read-only, allow_encoded_slash: true", "/b access: read-only"}, readOnly},
		"all encoded slashes":  {[]string{"/a access: read-only, allow_encoded_slash: true"}, readOnly + ", allow_encoded_slash: true"},
		"an audit":             {[]string{"/a " + audited + "access: read-only", "/b"}, audited + "access: read-only"},
		"an audit and a limit": {[]string{"/a " + audited + allowing("GET /a"), "/b access: read-only"}, readOnly},
		"private addresses":    {[]string{"/a host: '', allowed_ips: [10.0.0.0/8], access: none"}, ""},
		"public addresses":     {[]string{"/a host: '', allowed_ips: [93.184.0.0/16], access: none"}, none},
	} {
		got := restrict(t, withSets(t, c.sets...), endpointWith(t, ""))
		if want := endpointWith(t, c.want); Hash(got) != Hash(want) {
			t.Errorf("%s:\n got %s\nwant %s", name, EncodeJSON(got), EncodeJSON(want))
		}
	}
}

func TestALargeSetIsCutToFitAProposal(t *testing.T) {
	var requests, denies []string
	for i := range 1000 {
		requests = append(requests, fmt.Sprintf("GET /a/rather/long/path/%d", i))
		denies = append(denies, fmt.Sprintf("{path: /a/rather/long/path/%d}", i))
	}
	many := restrict(t, withSets(t, "/a "+allowing(requests...)), endpointWith(t, ""))
	if size := proto.Size(many); size > 15<<10 || len(many.GetRules()) < 100 {
		t.Errorf("%d rules in %d bytes", len(many.GetRules()), size)
	}
	denying := withSets(t, "/a access: full, deny_rules: ["+strings.Join(denies, ", ")+"]")
	if got := restrict(t, denying, endpointWith(t, "")); got.GetAccess() != accessNone || len(got.GetDenyRules()) > 0 {
		t.Errorf("without room for the deny rules, the access is %q", got.GetAccess())
	}
}

func drawKeys(t *rapid.T) string {
	pick := func(choices ...string) string { return rapid.SampledFrom(choices).Draw(t, "choice") }
	matcher := func() string {
		return fmt.Sprintf("{method: '%s', path: '%s'%s}", pick("*", "GET", "*", "HEAD", "POST"),
			pick("/**", "/a/**", "/*/b", "/*/**", "/a/*", "/a", "/a/b", "/**/b", "/{a,b}/b", "/?/b*", "/%61/**", "/b**"),
			pick("", "", "", ", query: {q: '*'}", ", query: {q: {any: [x, y]}}", ", query: {q: x}"))
	}
	if pick("plain", "inspected", "inspected", "inspected") == "plain" {
		return pick("", "access: full, tls: skip")
	}
	keys := pick("access: read-only", "access: read-write", "protocol: rest, access: full", "rules", "rules", "filter")
	switch keys {
	case "filter":
		return "protocol: " + pick("sql", "graphql", "websocket") + ", access: " + pick("full", "read-only") + pick(", path: /b/**", ", path: /a/b", ", path: /*/**", "")
	case "rules":
		keys = "rules: [{allow: " + matcher() + "}, {allow: " + matcher() + "}]"
	}
	return keys + pick("", "", ", enforcement: audit") + pick("", "", "", ", path: /a/**", ", path: /*/b", ", path: /*/**") +
		pick("", "", ", deny_rules: ["+matcher()+"]") + pick("", ", tls: skip") + pick("", ", allow_encoded_slash: true")
}

func TestARestrictedEndpointNeverAllowsMoreThanAnyProgramHas(t *testing.T) {
	var allowed, refused int
	rapid.Check(t, func(t *rapid.T) {
		var sets []string
		for range rapid.IntRange(1, 3).Draw(t, "sets") {
			sets = append(sets, rapid.SampledFrom([]string{"/a", "/b", "/*"}).Draw(t, "program")+" "+drawKeys(t))
		}
		base, own := withSets(t, sets...), rapid.SampledFrom([]string{"", drawKeys(t)}).Draw(t, "own")
		restricted := restrict(t, base, endpointWith(t, own))
		if again := restrict(t, base, restricted); Hash(again) != Hash(restricted) {
			t.Fatalf("%s changes again, to %s", EncodeJSON(restricted), EncodeJSON(again))
		}
		rule := &sandboxv1.NetworkPolicyRule{
			Name: "new", Endpoints: []*sandboxv1.NetworkEndpoint{restricted}, Binaries: []*sandboxv1.NetworkBinary{{Path: "/new"}},
		}
		proposed := mustEngine(t, mustParse(t, mustEncode(t, Merge(nil, []*sandboxv1.NetworkPolicyRule{rule}))))
		present := mustEngine(t, base)
		bounds := map[string]*Engine{"/new": mustEngine(t, withSets(t, "/new "+own)), "/a": present, "/b": present, "/c": present}
		for range 12 {
			request, err := ParseRequest(
				rapid.SampledFrom([]string{"GET", "HEAD", "POST", "DELETE"}).Draw(t, "method"),
				rapid.SampledFrom([]string{"/a/b", "/a", "/b/b", "/a/c", "/b", "/a/b/b", "/a/", "/a%2Fb", "/*", "/A/b/"}).Draw(t, "path")+
					rapid.SampledFrom([]string{"", "?q=x", "?q=y"}).Draw(t, "query"))
			if err != nil {
				t.Fatal(err)
			}
			request.Transport = rapid.SampledFrom([]Transport{PlainHTTP, PlainHTTP, WebSocketMessage}).Draw(t, "transport")
			judge := func(engine *Engine, program string) Decision {
				d, err := engine.Decide(context.Background(), Connection{Host: "a.test", Port: 443, Program: program, Request: request})
				if err != nil {
					t.Fatal(err)
				}
				return d
			}
			got := judge(proposed, "/new")
			if got.Allows() {
				allowed++
			} else if refused++; !got.SkipsTLS {
				continue
			}
			for program, engine := range bounds {
				has := judge(engine, program)
				passesUnread := has.SkipsTLS || has.Inspection == NotInspected
				if has.Reason != ProgramNotListed && ((got.Allows() && !has.Allows()) || (got.SkipsTLS && !passesUnread)) {
					t.Fatalf("%v is %s for %s under %q and %q, but passes %s", request, has.Reason, program, sets, own, EncodeJSON(restricted))
				}
			}
		}
	})
	if allowed < 100 || refused < 100 {
		t.Errorf("only %d requests were allowed, and %d refused", allowed, refused)
	}
}
