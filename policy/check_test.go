package policy

import (
	"strings"
	"testing"
)

type problemCase struct {
	document string
	line     int
	want     string
}

func onEndpoint(keys, want string) problemCase { return problemCase{withEndpoint(keys), 4, want} }

func onWeb(keys, want string) problemCase {
	return onEndpoint("host: a.example.com, port: 443, "+keys, want)
}

func onHost(host, want string) problemCase { return onEndpoint(`host: "`+host+`", port: 443`, want) }

func expectProblems(t *testing.T, warning bool, cases []problemCase) {
	t.Helper()
	for _, c := range cases {
		t.Run(c.want, func(t *testing.T) {
			p, problems, err := Parse("p.yaml", []byte(c.document), Network{})
			if (err == nil) != warning || (p != nil) != warning {
				t.Fatalf("loaded: %t, error: %v\n%s", p != nil, err, c.document)
			}
			for _, problem := range problems {
				if problem.Warning == warning && problem.File == "p.yaml" && problem.Line == c.line && strings.Contains(problem.Message, c.want) {
					return
				}
			}
			t.Errorf("want it on line %d, got %q", c.line, []Problem(problems))
		})
	}
}

func TestErrorsGiveTheLineAndTheFix(t *testing.T) {
	expectProblems(t, false, []problemCase{
		{"", 1, "the file is empty"},
		{"# only a comment\n", 1, "the file is empty"},
		{"- a\n", 1, "must be a mapping"},
		{"version: 1\nnetwork_polices: {}\n", 2, `did you mean "network_policies"?`},
		{"version: 1\r\n\r\nfilesystem: {}\r\n", 3, `did you mean "filesystem_policy"?`},
		{"version: 1\nzzzzzz: 1\n", 2, "want one of: version, filesystem_policy"},
		{"version: 1\nversion: 1\n", 2, "given twice; the first is on line 1"},
		{"version: 1\n---\nversion: 1\n", 2, "a second document"},
		{"```yaml\nversion: 1\n```\n", 1, "Markdown code fence"},
		{"version:\u00a01\nprocess: {}\n", 1, "no-break space"},
		{"// mine\n{\n  \"version\": 1\n}\n", 1, "a comment starts with #"},
		{"network_policies:\n\tr: {}\n", 2, "indented with a tab"},
		{"network_policies:\n  r:\n    endpoints:\n      - host: *.example.com\n", 4, "needs quotes"},
		{"network_policies:\n  r:\n    endpoints:\n      host: a.example.com\n", 4, "must be a list"},
		onWeb("protocol: mcp, mcp: {versions: [latest]}", "is not a revision of MCP"),
		{"network_policies:\n  r:\n    binaries: [{path: '/usr/*\\'}]\n", 3, "not a valid pattern"},
		{"network_policies:\n  _provider_x: {}\n", 2, "reserved"},
		{"filesystem_policy:\n  read_only:\n    - /usr\n    - ~bob/etc\n", 4, "only for the caller's own home folder"},
		{"filesystem_policy:\n  read_only: [/usr/../etc]\n", 2, "must not hold .."},
		{"filesystem_policy:\n  read_write: [/]\n", 2, "/ cannot be writable"},
		{"filesystem_policy:\n  include_workdir: perhaps\n", 2, "true or false"},
		{"landlock:\n  compatibility: best-effort\n", 2, `did you mean "best_effort"?`},
		{"process:\n  run_as_user: root\n", 2, `must be "sandbox" or a number`},
		{"process:\n  run_as_group: 0\n", 2, `must be "sandbox" or a number`},
		{"network_middlewares:\n  m: {middleware: x}\n", 2, "needs endpoints.include"},
		{"network_middlewares:\n  a: &m {middleware: x, endpoints: {include: [a.b]}}\n  b: *m\n", 3, "order 0 is also that of"},

		onHost("https://api.example.com/v1", "is a URL; write host: api.example.com and port: 443"),
		onHost("http://example.com", "write host: example.com and port: 80"),
		onHost("example.com:8443", "write host: example.com and port: 8443"),
		onHost("10.0.0.0/8", "write allowed_ips: [10.0.0.0/8]"),
		onHost("${API_HOST}", "placeholder"),
		onHost("*", "too wide"),
		onHost("**.com", "too wide"),
		onHost("a**.example.com", "** can only be the whole first part"),
		onHost("a.**.example.com", "** can only be the whole first part"),
		onHost("a.b*.example.com", "must stand alone"),
		onHost("169.254.169.254", "can never be allowed"),
		onHost("Metadata.Google.Internal.", "can never be allowed"),
		onHost("198.18.0.7", "can never be allowed"),
		onEndpoint("port: 443", "needs a host"),
		onEndpoint("host: a.example.com", "needs a port"),
		onEndpoint("host: a.example.com, port: 65536", "from 1 to 65535"),
		onEndpoint("host: a.example.com, port: '80,90'", "ports: [80, 443]"),
		onEndpoint("host: a.example.com, port: 90-80", "write 80-90"),
		onEndpoint("host: a.example.com, ports: [1-65536]", "from 1 to 65535"),
		onEndpoint("hots: a.example.com, port: 443", `did you mean "host"?`),
		onWeb("allowed_ips: [10.0.0.0/33]", "neither an address nor a range"),
		onWeb("allowed_ips: [169.254.1.0/24]", "can never be allowed"),
		onWeb("protocol: http", "unknown protocol"),
		onWeb("protocol: rest, access: full, enforcement: enforced", `did you mean "enforce"?`),
		onWeb("protocol: rest, enforcement: enforce", "needs rules or access"),
		onWeb("protocol: rest, rules: []", "empty list"),
		onWeb("protocol: rest, rules: [{allow: {}}]", "every entry of rules is blank"),
		onWeb("protocol: rest, rules: [{method: GET}]", `unknown key "method"`),
		onWeb("protocol: rest, access: full, rules: [{allow: {method: GET}}]", "either access or rules"),
		onWeb("protocol: tcp, access: full", "takes no access"),
		onWeb("deny_rules: [{method: GET}]", "add access: full"),
		onWeb("protocol: rest, deny_rules: [{method: GET}]", "deny_rules needs rules or access"),
		onWeb("protocol: tcp, deny_rules: [{method: GET}]", "takes no deny_rules"),
		onWeb("access: ", "access is blank"),
		{"network_policies:\n  r:\n    endpoints:\n      - host: a.b\n        port: 1\n        rules:\n          # - allow: {}\n", 6, "rules is blank"},
		onWeb("protocol: tcp, path: /v1/**", "takes no path"),
		onWeb("path: v1", "must start with /"),
		onWeb("mcp: {strict_tool_names: true}", "need protocol: mcp"),
		onWeb("protocol: mcp, rules: [{allow: {tool: x}}]", "needs method: tools/call"),
		onWeb("protocol: graphql, rules: [{allow: {fields: [a]}}]", "needs operation_type"),
		onWeb("protocol: json-rpc, rules: [{allow: {method: get*}}]", "exact, or *"),
		onWeb("credential_signing: sigv4", "needs signing_service"),
		onWeb("advisor_proposed: true", `unknown key "advisor_proposed"`),
	})
}

func TestWarnings(t *testing.T) {
	expectProblems(t, true, []problemCase{
		{"version: 2\n", 1, "read as version 1"},
		{"network_policies:\n  r: {}\n", 2, "has no endpoints"},
		{"network_policies:\n  r: {endpoints: [{host: a.b, port: 1}]}\n", 2, "has no binaries"},
		{strings.Replace(withEndpoint("host: a.b, port: 1"), curl, "curl", 1), 5, `"**/curl"`},
		{"network_middlewares:\n  m: {middleware: x, endpoints: {include: [a.b]}}\n", 2, "these hosts are denied: a.b"},
		onWeb("ports: [80]", "port 443 has no effect"),
		onWeb("allowed_ips: [0.0.0.0/0]", "very wide"),
		onWeb("allowed_ips: [127.0.0.0/24]", "never covers loopback"),
		onEndpoint("host: localhost, port: 80, allowed_ips: [10.0.0.1]", "allowed_ips has no effect"),
		onEndpoint("host: a.b, port: 5432, access: read-only", "all other traffic to a.b:5432 is refused"),
		onWeb("access: read-only, tls: skip", "over TLS is allowed"),
		onWeb("rules: [{allow: {method: POST, path: /graphql, operation_type: query}}]", "a key of GraphQL"),
		onWeb("rules: [{allow: {method: GET, path: v1}}]", "a path starts with /"),
		onWeb("protocol: rest, access: readonly", `did you mean "read-only"?`),
		onWeb("protocol: rest", "only audited"),
		onWeb("protocol: rest, access: full, enforcement: enforce, tls: skip", "only requests without TLS are judged"),
		onWeb("protocol: rest, enforcement: enforce, rules: [{allow: {path: /a}}]", "allows nothing without both"),
		onWeb("protocol: rest, enforcement: enforce, access: full, deny_rules: [{path: admin/**}]", "matches no request"),
		onWeb("protocol: sql, access: full", "a.example.com:443 is denied, on every path"),
		onWeb("protocol: sql, access: full, path: /db/**", `the path "/db/**" of a.example.com:443 is denied`),
		onWeb("protocol: graphql, access: full, graphql_max_body_bytes: 99999999", "over the ceiling"),
		onWeb("protocol: graphql, rules: [{allow: {operation_type: query, fields: ['[a']}}]", "not a valid pattern"),
		onWeb("protocol: mcp, rules: [{allow: {method: resources/read, params: {uri: 'a/*'}}}]", "this rule allows nothing"),
		onWeb("credential_binding: {provider: p}, tls: skip", "gets no secret"),
	})
}

func TestACleanFileHasNoProblems(t *testing.T) {
	if _, problems, _ := Parse("p.yaml", []byte(cleanFile), Network{}); len(problems) > 0 {
		t.Errorf("got %q", []Problem(problems))
	}
}

func TestTheErrorListsErrorsInOrderWithoutWarnings(t *testing.T) {
	_, _, err := Parse("p.yaml", []byte("version: 2\nprocess: {run_as_user: root}\nfilesystem_policy: {read_write: [/]}\n"), Network{})
	if err == nil {
		t.Fatal("the file loads")
	}
	lines := strings.Split(err.Error(), "\n")
	if len(lines) != 2 || !strings.HasPrefix(lines[0], "p.yaml:2: ") || !strings.HasPrefix(lines[1], "p.yaml:3: ") {
		t.Errorf("got %q", lines)
	}
}
