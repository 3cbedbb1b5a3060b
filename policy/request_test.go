package policy

import (
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

var canonicalForms = map[string]string{
	"/": "/", "/a//b/": "/a/b/", "/a/./b/../c": "/a/c", "/a/b/..": "/a/", "//a": "/a", "/%61%2e%2E": "/a..", "/a/%2e%2e/b": "/b",
	"/a;x=1/b;y": "/a/b", "/a/..;x/b": "/b", "/a%3bx": "/a", "/@s%2fn": "/@s%2Fn", "/%252F": "/%252F", "/caf%c3%a9": "/caf%C3%A9",
	`/a\b"[c]`: "/a%5Cb%22%5Bc%5D", "/a%20b%3F+": "/a%20b%3F+", "/a?/../b": "/a", "*": "*", "/..": "/", "/100%": "/100%25",
	"/%zz": "/%25zz", "/a%0d%0a": "/a%0D%0A", "/é": "/%C3%A9", "/a%2F..%2Fb": "/a%2F..%2Fb",
	"": "", "a": "", "/a#b": "", "/a b": "", "/a?b HTTP/1.1": "", "/%u002e": "", "/" + strings.Repeat("a", 4096): "",
	`//a/%2e%2e;b/..%2F\c%5C..%3Bd//./e%00f`: "", "/?_method=A,B,C,D,E": "",
}

func TestCanonicalPaths(t *testing.T) {
	for target, want := range canonicalForms {
		if got, err := ParseRequest("get", target); (err != nil) != (want == "") || (err == nil && (got.Path != want || got.Method != http.MethodGet)) {
			t.Errorf("%.40q: got %v, %v; want %q", target, got, err, want)
		}
	}
}

// The readings must hold what Go's own libraries make of a path, alone and after the steps of laxer servers.
func FuzzParseRequest(f *testing.F) {
	for target := range canonicalForms {
		f.Add(target[:min(len(target), 100)])
	}
	f.Fuzz(func(t *testing.T, target string) {
		request, err := ParseRequest("GET", target)
		if err != nil {
			return
		}
		readings, err := request.readings()
		if err != nil {
			t.Fatalf("%q is parsed, but has no readings: %v", target, err)
		}
		judged := map[string]bool{}
		for _, r := range readings {
			decoded, err := url.PathUnescape(r.path)
			if err != nil {
				t.Fatalf("%q has the reading %q: %v", target, r.path, err)
			}
			judged[decoded], judged[strings.TrimSuffix(decoded, "/")] = true, true
		}
		arrived, err := url.ParseRequestURI(target)
		if err != nil {
			return
		}
		onWindows := strings.ReplaceAll(arrived.Path, `\`, "/")
		withoutParameters := regexp.MustCompile(`;[^/]*`).ReplaceAllString(onWindows, "")
		for _, understood := range []string{arrived.Path, path.Clean(arrived.Path), path.Clean(onWindows), path.Clean(withoutParameters)} {
			if utf8.ValidString(understood) && !judged[understood] {
				t.Fatalf("a server may read %q as %q, but only %v are judged", target, understood, readings)
			}
		}
	})
}

func TestEveryReadingOfARequestMustBeAllowed(t *testing.T) {
	engine := mustEngine(t, mustParse(t, withEndpoint(`host: a.test, port: 443, protocol: rest, enforcement: enforce, allow_encoded_slash: true,
		rules: [{allow: {method: GET, path: /public/**}}, {allow: {method: "*", path: /files/*}}, {allow: {method: PUT, path: /*.txt}}],
		deny_rules: [{method: DELETE, path: /files/key}]`)))
	for sent, want := range map[string]string{
		"DELETE /files/report%3Bold.txt": "",
		"GET /files/a%2Bb%20100%":        "",
		"GET /files/@scope%2Fname":       "",
		"GET /public/a//b/../c;v=1":      "",
		"DELETE /files/key%3Bold":        "DELETE /files/key",
		"DELETE /files/key%00.txt":       "DELETE /files/key",
		"DELETE /files%2Fkey":            "DELETE /files/key",
		"PUT /a;b.txt":                   "PUT /a",
		"GET /admin/../public/a":         "GET /admin/../public/a",
		"GET /public/%2e%2e/admin":       "GET /admin",
		"GET /public/..;/admin":          "GET /, GET /admin",
		"GET /public/..%2fadmin":         "GET /admin",
		`GET /public/..\admin`:           "GET /admin",
		"GET //public/a":                 "GET //public/a, GET /a",

		"GET /public/a?_method=delete":                    "DELETE /public/a",
		"GET /public/a?x;%24httpMethod=PUT":               "PUT /public/a",
		"GET /public/a X-HTTP-Method-Override:DELETE":     "DELETE /public/a",
		"GET /public/a x_http_method:GET,patch":           "PATCH /public/a",
		"POST /files/key X-Method-Override:DELETE":        "DELETE /files/key",
		"POST /public/a X-HTTP-Method-Override:GET":       "POST /public/a",
		"GET /public/a X-Original-URL:/admin":             "GET /admin",
		"GET /public/a X-Rewrite-Url:http://a.test/admin": "GET /admin",
		"GET /public/a X-HTTP-Method-Override:HEAD":       "",
		"GET /public/a X-Other:DELETE":                    "",
	} {
		parts := strings.Fields(sent + " Accept:*/*")
		request, err := ParseRequest(parts[0], parts[1])
		if err != nil {
			t.Fatal(sent, err)
		}
		name, value, _ := strings.Cut(parts[2], ":")
		if err := request.AddHeader(name, value); err != nil {
			t.Fatal(sent, err)
		}
		decision := decide(t, engine, Connection{Host: "a.test", Port: 443, Program: curl, Request: request})
		var denied []string
		for _, reading := range decision.Denied {
			denied = append(denied, reading.Method+" "+reading.Path)
		}
		slices.Sort(denied)
		if got := strings.Join(denied, ", "); got != want || decision.Allows() != (want == "") {
			t.Errorf("%s: %s for %q, want %q denied", sent, decision.Reason, got, want)
		}
	}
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
			[]string{enforcing + "path: /api/**, access: read-only", auditing + "path: /beta/**", "path: /api/graphql, protocol: sql, access: full"},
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
