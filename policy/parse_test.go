package policy

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf16"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func everyKey(t testing.TB) string {
	t.Helper()
	data, err := os.ReadFile("testdata/every_key.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestEveryKeySurvivesAnExport(t *testing.T) {
	document := everyKey(t)
	p := mustParse(t, document)
	if exported := mustEncode(t, p); exported != document {
		t.Errorf("the export differs from the file:\n%s", exported)
	}
	if fromJSON := mustParse(t, string(EncodeJSON(p))); !proto.Equal(fromJSON, p) {
		t.Errorf("the JSON form loads as another policy:\n%s", mustEncode(t, fromJSON))
	}
	if normal, _, err := Normalize(p, Network{}); err != nil || !proto.Equal(normal, p) {
		t.Errorf("Normalize changes a parsed policy, or fails: %v", err)
	}
}

// This keeps the test above complete when a field is added.
func TestTheFixtureSetsEveryField(t *testing.T) {
	set := map[protoreflect.FullName]bool{}
	messages := map[protoreflect.MessageDescriptor]bool{}
	p := mustParse(t, everyKey(t))
	err := protorange.Range(p.ProtoReflect(), func(values protopath.Values) error {
		if field := values.Index(-1).Step.FieldDescriptor(); field != nil && field.ParentFile().Package() == "openshell.sandbox.v1" {
			set[field.FullName()], messages[field.ContainingMessage()] = true, true
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	dropped := []protoreflect.Name{"harness", "advisor_proposed", "provider_credentialed"}
	for message := range messages {
		for i := range message.Fields().Len() {
			if field := message.Fields().Get(i); !set[field.FullName()] && !slices.Contains(dropped, field.Name()) {
				t.Errorf("every_key.yaml does not set %s", field.FullName())
			}
		}
	}
}

const cleanFile = `version: 1
network_policies:
  web:
    endpoints:
      - host: xn--bcher-kva.example.com
        port: 443
        protocol: rest
        enforcement: audit
      - host: b.example.com
        port: 443
    binaries:
      - path: /usr/bin/curl
`

func TestFilesAsPeopleSaveThem(t *testing.T) {
	replace := func(from, to string) string {
		if !strings.Contains(cleanFile, from) {
			t.Fatalf("the clean file has no %q", from)
		}
		return strings.ReplaceAll(cleanFile, from, to)
	}
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(cleanFile)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	variants := map[string]string{
		"CRLF":              replace("\n", "\r\n"),
		"byte order mark":   "\ufeff" + cleanFile,
		"UTF-16":            string(wide),
		"comments":          "# top\n" + replace("\n", "  # why\n"),
		"document markers":  "---\n" + cleanFile + "...\n",
		"trailing marker":   cleanFile + "---\n",
		"no final newline":  strings.TrimSpace(cleanFile),
		"no version":        replace("version: 1\n", ""),
		"version 1.0":       replace("version: 1", "version: 1.0"),
		"preset":            "preset: {name: web, description: A fragment}\n" + cleanFile,
		"quoted port":       replace("443", `"443"`),
		"ports":             replace("port: 443", "ports: [443, 443]"),
		"upper case host":   replace("b.example.com", "B.Example.COM"),
		"upper case words":  replace("rest", "REST"),
		"trailing dot":      replace("b.example.com", "b.example.com."),
		"Unicode host":      replace("xn--bcher-kva", "Bücher"),
		"untidy path":       replace("/usr/bin/curl", "/usr//bin/./curl"),
		"harness":           cleanFile + "        harness: true\n",
		"blank section":     cleanFile + "process:\n",
		"name given as key": replace("  web:\n", "  web:\n    name: web\n"),
		"anchors": `network_policies:
  web:
    endpoints:
      - &plain {host: b.example.com, port: &port 443}
      - {<<: *plain, host: bücher.example.com, protocol: rest, enforcement: audit, port: *port}
    binaries: [{path: /usr/bin/curl}]`,
	}
	want := Hash(mustParse(t, cleanFile))
	for name, document := range variants {
		t.Run(name, func(t *testing.T) {
			if p := mustParse(t, document); Hash(p) != want {
				t.Errorf("loads as:\n%s", mustEncode(t, p))
			}
		})
	}
}

func TestJSONEscapes(t *testing.T) {
	p := mustParse(t, `{"network_policies": {"r": {"name": "\ud83d\uDE42 \\ud83d\\ude42 \u00e9\/"}}}`)
	if got, want := p.GetNetworkPolicies()["r"].GetName(), `🙂 \ud83d\ude42 é/`; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestLimits(t *testing.T) {
	if p := mustParse(t, withRules(MaxRules)); len(p.GetNetworkPolicies()) != MaxRules {
		t.Errorf("%d rules loaded, want %d", len(p.GetNetworkPolicies()), MaxRules)
	}
	padded := func(size int) string { return cleanFile + "#" + strings.Repeat("x", size-len(cleanFile)-1) }
	mustParse(t, padded(MaxBytes))

	bomb := "preset:\n  a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 40; i++ {
		bomb += fmt.Sprintf("  a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 9))
	}
	for name, c := range map[string]struct{ document, want string }{
		"rules":         {withRules(MaxRules + 1), "10001 rules, over the limit of 10,000"},
		"bytes":         {padded(MaxBytes + 1), "over the limit of 4 MiB"},
		"alias bomb":    {bomb, "aliases expanded, the policy is over the limit of 4 MiB"},
		"endless alias": {"network_policies: &a {r: *a}", "over the limit of 4 MiB"},
		"nesting":       {strings.Repeat("[", 100_000), "exceeded max depth"},
		"paths":         {"filesystem_policy: {read_only: [" + strings.Repeat("/a, ", 257) + "]}", "257 paths, over the limit of 256"},
		"errors":        {strings.ReplaceAll(withRules(60), "443", "0"), "and 10 more errors"},
	} {
		t.Run(name, func(t *testing.T) {
			if _, _, err := Parse("p.yaml", []byte(c.document), Network{}); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
}

func TestNormalize(t *testing.T) {
	given := &sandboxv1.SandboxPolicy{NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{"r": {
		Endpoints: []*sandboxv1.NetworkEndpoint{{Host: "A.Example.com.", Port: 443, AdvisorProposed: true}},
		Binaries:  []*sandboxv1.NetworkBinary{{Path: curl}},
	}}}
	before := proto.CloneOf(given)
	normal, _, err := Normalize(given, Network{})
	if want := mustParse(t, withEndpoint("host: a.example.com, port: 443")); err != nil || !proto.Equal(normal, want) {
		t.Errorf("got %v, %v; want %v", normal, err, want)
	}
	if !proto.Equal(given, before) {
		t.Error("the argument was changed")
	}

	endpoint := given.GetNetworkPolicies()["r"].GetEndpoints()[0]
	endpoint.Port = 70000
	if _, _, err := Normalize(given, Network{}); err == nil || !strings.HasPrefix(err.Error(), `rule "r": a port must be`) {
		t.Errorf("port 70000: got %v", err)
	}
	endpoint.Port = 443
	endpoint.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1))
	if _, _, err := Normalize(given, Network{}); err == nil || !strings.Contains(err.Error(), "does not know") {
		t.Errorf("a field from a newer format: got %v", err)
	}
}

func unprintable(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }

func TestAwkwardTextSurvivesAnExportAndIsEscaped(t *testing.T) {
	for _, text := range []string{
		"\x1b[2J", "\u009b31m", "a\u202eb", "\u00a0", "\U000e0041", "\x7f", "a\tb", " a\n b\n", "\ufeff", "\\\u202e",
		"<<", "null", "~", "1e3", "yes", "a: b", "#", "'\"", "日本語 🙂", strings.Repeat("long \u202e ", 50),
	} {
		p := mustParse(t, withEndpoint("host: a.example.com, port: 443"))
		rule := p.GetNetworkPolicies()["r"]
		rule.Name, rule.Binaries[0].Path = text, "/opt/"+text
		p.NetworkPolicies = map[string]*sandboxv1.NetworkPolicyRule{text: rule}
		exported := mustEncode(t, p)
		if strings.ContainsFunc(exported, unprintable) {
			t.Errorf("%q is exported raw: %q", text, exported)
		}
		if !proto.Equal(mustParse(t, exported), p) {
			t.Errorf("%q is changed by an export:\n%s", text, exported)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		everyKey(f), cleanFile, "", "a: &a [*a]", "\ufeffversion: 1\r\n", `{"network_policies": {"r": null}}`,
		withEndpoint(`port: 1, allowed_ips: ["::ffff:10.0.0.0/104"]`),
		withEndpoint(`host: "**.example.com", ports: [1, 443], protocol: rest, rules: [{allow: {path: "/{a,b}/[c-d]*"}}]`),
		strings.ReplaceAll(cleanFile, curl, `"/usr/{bin,sbin}/[a-c]*?"`),
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, problems, err := Parse("p.yaml", data, Network{})
		if (p == nil) == (err == nil) {
			t.Fatalf("got policy %v with error %v", p, err)
		}
		for _, problem := range problems {
			if problem.Line < 1 {
				t.Errorf("no line in %q", problem)
			}
		}
		if err != nil {
			return
		}
		exported := mustEncode(t, p)
		if Hash(mustParse(t, exported)) != Hash(p) {
			t.Errorf("an export changes the hash:\n%s", exported)
		}
		if _, err := mustEngine(t, p).Decide(t.Context(), Connection{Host: "b.example.com", Port: 443, Program: curl, Addresses: classified("10.0.0.1")}); err != nil {
			t.Errorf("a policy that loads cannot be evaluated: %v", err)
		}
	})
}
