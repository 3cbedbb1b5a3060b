package policy

import (
	"fmt"
	"net/netip"
	"strings"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	curl   = "/usr/bin/curl"
	python = "/usr/bin/python3"
)

// fataler is what testing.TB and rapid.T have in common.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func mustParse(t fataler, document string) *sandboxv1.SandboxPolicy {
	t.Helper()
	p, _, err := Parse("p.yaml", []byte(document), Network{})
	if err != nil {
		t.Fatalf("Parse: %v\n%s", err, document)
	}
	return p
}

func mustEncode(t fataler, p *sandboxv1.SandboxPolicy) string {
	t.Helper()
	encoded, err := EncodeYAML(p)
	if err != nil {
		t.Fatalf("EncodeYAML: %v", err)
	}
	return string(encoded)
}

func mustEngine(t fataler, p *sandboxv1.SandboxPolicy) *Engine {
	t.Helper()
	engine, err := NewEngine(p, Network{})
	if err != nil {
		t.Fatalf("NewEngine: %v", err)
	}
	return engine
}

// withEndpoint returns a file that lets curl reach one endpoint, which is on line 4.
func withEndpoint(keys string) string {
	return "network_policies:\n  r:\n    endpoints:\n      - {" + keys + "}\n    binaries: [{path: " + curl + "}]\n"
}

func withRules(count int) string {
	var b strings.Builder
	b.WriteString("network_policies:\n")
	for i := range count {
		fmt.Fprintf(&b, "  r%d: {endpoints: [{host: h%d.example.com, port: 443}], binaries: [{path: %s}]}\n", i, i, curl)
	}
	return b.String()
}

func classified(ips ...string) []Address {
	var addresses []Address
	for _, text := range ips {
		ip := netip.MustParseAddr(text)
		addresses = append(addresses, Address{ip, Network{}.Classify(ip)})
	}
	return addresses
}
