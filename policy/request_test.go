package policy

import (
	"bufio"
	"net/http"
	"net/url"
	"path"
	"strings"
	"testing"
)

var canonicalForms = map[string]string{
	"/": "/", "/a//b/": "/a/b/", "/a/./b/../c": "/a/c", "/a/b/..": "/a/", "//a": "/a", "/%61%2e%2E": "/a..", "/a/%2e%2e/b": "/b",
	"/a;x=1/b;y": "/a/b", "/a/..;x/b": "/b", "/a%3bx": "/a", "/@s%2fn": "/@s%2Fn", "/%252F": "/%252F", "/caf%c3%a9": "/caf%C3%A9",
	`/a\b"[c]`: "/a%5Cb%22%5Bc%5D", "/a%20b%3F+": "/a%20b%3F+", "/a?/../b": "/a",
	"": "", "*": "", "a": "", "/..": "", "/a/../..": "", "/a%": "", "/%zz": "", "/a%00": "", "/a%0d%0a": "", "/é": "", "/a#b": "", "/a b": "",
	"/a?b HTTP/1.1": "", "/a%2F..%2Fb": "", "/a/..%5Cb": "", "/" + strings.Repeat("a", 4096): "", "/" + strings.Repeat("[", 2000): "",
}

func TestCanonicalPaths(t *testing.T) {
	for target, want := range canonicalForms {
		if got, err := ParseRequest("get", target); (err != nil) != (want == "") || (err == nil && (got.Path != want || got.Method != http.MethodGet)) {
			t.Errorf("%.40q: got %v, %v; want %q", target, got, err, want)
		}
	}
}

func FuzzParseRequest(f *testing.F) {
	for target := range canonicalForms {
		f.Add(target[:min(len(target), 100)])
	}
	f.Fuzz(func(t *testing.T, target string) {
		judged, err := ParseRequest("GET", target)
		if err != nil {
			return
		}
		if again, err := ParseRequest("GET", judged.Path); err != nil || again.Path != judged.Path {
			t.Fatalf("%q gives %q, and then %v, %v", target, judged.Path, again, err)
		}
		var wire strings.Builder
		if err := (&http.Request{Method: http.MethodGet, URL: &url.URL{Host: "a", Opaque: judged.Path, RawQuery: judged.Query}}).Write(&wire); err != nil {
			t.Fatal(err)
		}
		arrived, err := http.ReadRequest(bufio.NewReader(strings.NewReader(wire.String())))
		if err != nil || arrived.URL.EscapedPath() != judged.Path || arrived.URL.RawQuery != judged.Query {
			t.Fatalf("%q is judged as %v, and arrives as %v, %v", target, judged, arrived, err)
		}
		// A server that decodes everything, cuts parameters and takes \ for / finds nothing more to resolve.
		lax := strings.ReplaceAll(arrived.URL.Path, `\`, "/")
		segments := func(p string) string {
			return strings.Join(strings.FieldsFunc(p, func(r rune) bool { return r == '/' }), "/")
		}
		if strings.Contains(lax, ";") || segments(path.Clean(lax)) != segments(lax) {
			t.Fatalf("%q is judged as %q, which a server may read as %q", target, judged.Path, path.Clean(lax))
		}
	})
}

func TestRequestVerdicts(t *testing.T) {
	const enforcing, auditing = "protocol: rest, enforcement: enforce, ", "protocol: rest, enforcement: audit, "
	const passesAudit = "audited: "
	for _, c := range []struct {
		endpoints []string
		verdicts  map[string]Reason
	}{
		{[]string{enforcing + "access: read-only"}, map[string]Reason{"GET /": Allowed, "head /a/b": Allowed, "POST /": RequestNotListed, "GET /a%2fb": EncodedSlash}},
		{[]string{enforcing + "access: read-write, allow_encoded_slash: true"}, map[string]Reason{"PATCH /a%2fb": Allowed, "DELETE /": RequestNotListed}},
		{[]string{enforcing + "access: raed-only"}, map[string]Reason{"GET /": RequestNotListed}},
		{
			[]string{enforcing + "rules: [{allow: {method: get, path: '/v[0-9]/*/x?'}}, {allow: {method: '*', path: /any/**}}, {allow: {path: /bare}}]"},
			map[string]Reason{"HEAD /v1/a/xy": Allowed, "GET /v1/a/b/xy": RequestNotListed, "GET /V1/a/xy": RequestNotListed, "PURGE /any/a/b": Allowed, "GET /any/../z": RequestNotListed, "GET /bare": RequestNotListed},
		},
		{
			[]string{enforcing + "access: full, allow_encoded_slash: true, deny_rules: [{method: GET, path: /admin/**}, {method: DELETE}, {path: '/é %7e'}]", enforcing + "access: full"},
			map[string]Reason{"HEAD /admin/a": DenyRule, "GET //admin;x/%61": DenyRule, "GET /admin%2Fa": DenyRule, "POST /admin/a": Allowed, "DELETE /a": DenyRule, "PUT /%c3%a9%20~": DenyRule},
		},
		{
			[]string{enforcing + "rules: [{allow: {method: GET, path: /s, query: {tag: {any: [a*, b c]}}}}]"},
			map[string]Reason{"GET /s?tag=a.b/c&x=1": Allowed, "GET /s?t%61g=b+c": Allowed, "GET /s?tag=a&tag=z": RequestNotListed, "GET /s": RequestNotListed, "GET /s?tag=a&x=1;tag=z": RequestNotListed},
		},
		{
			[]string{enforcing + "access: full, deny_rules: [{method: GET, path: /s, query: {force: 'true', on: '*'}}]"},
			map[string]Reason{"GET /s?force=no&force=true&on=": DenyRule, "GET /s?force=true": Allowed, "GET /s?on=1;force=true": DenyRule, "GET /t?a;b": Allowed},
		},
		{
			[]string{enforcing + "access: read-only", "", auditing + "access: full, deny_rules: [{method: GET, path: /secret}]"},
			map[string]Reason{"POST /": RequestNotListed, "GET /secret": DenyRule, "GET /": Allowed},
		},
		{[]string{auditing + "access: read-only, deny_rules: [{path: /x}]"}, map[string]Reason{"GET /": Allowed, "POST /": passesAudit + RequestNotListed, "GET /x": passesAudit + DenyRule}},
		{
			[]string{enforcing + "path: /api/**, access: read-only", auditing + "path: /beta/**", "path: /api/graphql, protocol: graphql, access: full"},
			map[string]Reason{"GET /api": Allowed, "POST /api/a": RequestNotListed, "POST /beta/a": passesAudit + RequestNotListed, "GET /api/graphql": Unenforceable, "GET /z": NoEndpoint},
		},
		{[]string{""}, map[string]Reason{"DELETE /a%2fb": Allowed}},
	} {
		document := "network_policies:\n  other: {endpoints: [{host: a.test, port: 443, " + enforcing + "access: full}], binaries: [{path: /other}]}\n"
		for i, keys := range c.endpoints {
			document += "  r" + string(rune('a'+i)) + ": {endpoints: [{host: a.test, port: 443, " + keys + "}], binaries: [{path: " + curl + "}]}\n"
		}
		engine := mustEngine(t, mustParse(t, document))
		for line, want := range c.verdicts {
			method, target, _ := strings.Cut(line, " ")
			request, err := ParseRequest(method, target)
			if err != nil {
				t.Fatal(err)
			}
			d := decide(t, engine, Connection{Host: "a.test", Port: 443, Program: curl, Request: request})
			if d.Audit != "" && d.Allows() {
				d.Reason = passesAudit + d.Audit
			}
			if d.Reason != want {
				t.Errorf("%s under %q: got %s, want %s", line, c.endpoints, d.Reason, want)
			}
		}
	}
}

func TestOneEndpointsSkipDoesNotBlindAnother(t *testing.T) {
	const skipping = "{host: a.test, port: 443, protocol: rest, enforcement: enforce, access: full, tls: skip}"
	for other, want := range map[string]bool{"": true, "protocol: rest, enforcement: audit": true, "protocol: rest, enforcement: enforce, access: full": false} {
		engine := mustEngine(t, mustParse(t, "network_policies: {r: {endpoints: ["+skipping+", {host: a.test, port: 443, "+other+"}], binaries: [{path: /**}]}}"))
		if got := decide(t, engine, Connection{Host: "a.test", Port: 443, Program: curl}).SkipsTLS; got != want {
			t.Errorf("beside %q: got %t", other, got)
		}
	}
}
