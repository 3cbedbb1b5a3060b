package cli

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

const wideRule = "endpoints: [{host: '*.example.com', port: 443}]\nbinaries: [{path: /usr/bin/curl}]\n"

func TestEditTakesARuleInEachUsualShape(t *testing.T) {
	p := newProject(t)
	id := p.deny("a.example.com")
	indented := func(text string) string { return "  " + strings.ReplaceAll(text, "\n", "\n  ") }
	for _, text := range []string{
		wideRule, "\ufeff" + strings.ReplaceAll(wideRule, "\n", "\r\n"), "mine:\n" + indented(wideRule), "version: 1\nnetwork_policies:\n" + indented("mine:\n"+indented(wideRule)),
		`{"endpoints": [{"host": "*.example.com", "port": 443}], "binaries": [{"path": "/usr/bin/curl"}]}`,
	} {
		p.run("rule edit --chunk-id", id, "--rule", p.file("narrow.yaml", allowing("a.example.com", curlPath))).exits(0).omits("wildcard")
		p.run("rule edit --chunk-id", id, "--rule", p.file("rule.yaml", text)).exits(0).prints("*.example.com:443 for /usr/bin/curl").says("wildcard")
	}
	p.run("rule get").prints("pending", "edited to *.example.com:443")
	p.run("rule approve --chunk-id", id).prints("approved *.example.com:443")
	p.run("policy check --binary /usr/bin/curl b.example.com:443").exits(0)
	p.run("rule edit --rule rule.yaml --chunk-id", id).fails(exitFailure, "only a pending proposal")
}

func TestABadEditChangesNothing(t *testing.T) {
	p := newProject(t)
	id := p.deny("a.example.com")
	for text, want := range map[string]string{
		"\n":                                     "no rule in it",
		wideRule + "bianries: []":                `rule.yaml:3: unknown key "bianries"`,
		"endpoints: [{host: a.test, port: 1}]":   "at least one endpoint and one binary",
		allowing("169.254.169.254", curlPath):    "can never be allowed",
		allowing("a.test", curlPath) + "  b: {}": "one rule and nothing else",
	} {
		p.run("rule edit --chunk-id", id, "--rule", p.file("rule.yaml", text)).fails(exitFailure, want)
	}
	p.run("rule history").omits("edited")
	p.run("rule edit --chunk-id", id, "--rule", p.file("rule.yaml", allowing("other.test", curlPath))).exits(0).says("does not allow what was denied")
}

func TestEditInAnEditor(t *testing.T) {
	p := newProject(t)
	id := p.deny("a.example.com")
	t.Setenv("TMPDIR", p.directory)
	t.Setenv("VISUAL", "")
	t.Setenv("EDITOR", "")
	p.run("rule edit --chunk-id", id).fails(exitFailure, "--rule FILE")
	t.Setenv("EDITOR", "true")
	p.run("rule edit --chunk-id", id).exits(0).prints("unchanged")

	t.Setenv("EDITOR", "sed -i -e 's/port: 4430000/port: 8443/;t' -e 's/port: 443$/port: 4430000/'")
	refused := p.run("rule edit --chunk-id", id).exits(exitFailure).says("65535", "your text is kept")
	kept, err := os.ReadFile(regexp.MustCompile(`kept in (\S+);`).FindStringSubmatch(refused.stderr)[1])
	if err != nil || !strings.Contains(string(kept), "4430000") {
		t.Errorf("kept %q, %v", kept, err)
	}
	p.answer("y\n", "rule edit --chunk-id", id).exits(0).says("Edit it again?").prints("a.example.com:8443")
}

func TestAnApprovalIsBoundToWhatWasShown(t *testing.T) {
	p := newProject(t)
	id := p.deny("db.internal", "10.0.0.7")
	for i, show := range []string{"rule show --chunk-id " + id, "rule get"} {
		p.run(show).exits(0)
		address := []string{"10.0.0.8", "10.0.0.9"}[i]
		p.deny("db.internal", address)
		p.run("rule approve --chunk-id", id).fails(exitFailure, "has changed", "- "+address, "rule approve app --chunk-id")
		p.expectStatus("pending", id)
	}
	old := p.proposals()[0].ReviewToken
	p.deny("db.internal", "10.0.0.10")
	p.run("rule approve --token", old, "--chunk-id", id).fails(exitFailure, "10.0.0.10")
	p.run("rule approve --chunk-id", id).exits(0).prints("10.0.0.10")
}

func TestApproveFor(t *testing.T) {
	p := newProject(t)
	id := p.deny("example.com")
	for _, bad := range []string{"0", "5", "-1h", "1d-1h", "soon", "400d"} {
		p.run("rule approve --chunk-id", id, "--for", bad).printsExactly("").omits("rpc error")
		p.expectStatus("pending", id)
	}
	p.run("rule approve --for 1d12h --chunk-id", id).exits(0).prints("approved", "until")
	if proposal := p.proposals()[0]; proposal.ExpiresAtMs-proposal.DecidedAtMs != 36*3600*1000 {
		t.Errorf("it lasts %d ms", proposal.ExpiresAtMs-proposal.DecidedAtMs)
	}
	p.run("rule get").prints("until")
	p.run("policy export").omits("example.com").says("left out")
	p.run("rule approve --chunk-id", id).exits(0).omits("already").omits("until")
	p.run("policy export").prints("example.com")
}
