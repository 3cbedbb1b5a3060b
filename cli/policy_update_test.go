package cli

import (
	"testing"
)

func TestDiffAndRollback(t *testing.T) {
	p := newProject(t)
	p.run("policy diff").exits(0).printsExactly("").says("no difference")
	first, second := p.deny("a.test"), p.deny("b.test")
	p.run("rule approve --chunk-id", first)
	p.run("policy set --policy", p.file("base.yaml", allowing("base.test", curlPath)+"process: {run_as_user: sandbox}"))
	p.run("rule approve --chunk-id", second)
	p.run("rule reject --chunk-id", first)
	p.run("policy diff").exits(0).prints("--- revision 4\n+++ revision 5\n", "-      - host: a.test").omits("b.test")
	p.run("policy diff --rev 2").prints("-      - host: a.test", "+      - host: b.test", "+  run_as_user: sandbox")
	p.run("policy diff --rev 4 --rev 3 -o json").prints(`"key": "allow_b_test_443"`, `"change": "removed"`).omits("a.test")
	p.run("policy diff --policy base.yaml --exit-code").exits(1).prints("+++ base.yaml", "-      - host: b.test")
	p.run("policy diff --exit-code --policy", p.file("export.yaml", p.run("policy export").stdout)).exits(0)
	p.run("policy diff --rev 9").fails(exitCheckError, "policy list app")

	p.run("policy rollback --rev 2").exits(0).prints("approved a.test:443", "revoked b.test:443", "policy version 6")
	p.run("policy diff --rev 2 --exit-code").exits(0)
	p.expectStatus("approved", first)
	p.run("policy rollback --rev 9").fails(exitFailure, "policy list app")
}

func TestUpdate(t *testing.T) {
	p := newProject(t)
	const api = "--add-endpoint API.test:443:read-only:rest:enforce --binary /usr/bin/gh"
	p.run("policy update --dry-run " + api).exits(0).prints("+        access: read-only")
	p.run("policy export").omits("api.test")
	p.run("policy update " + api).exits(0).prints("policy version 2")
	p.run("policy update " + api).exits(0).prints("unchanged")
	p.run("policy update --add-allow api.test:443:post:/issues/* --add-deny api.test:443:GET:/admin/**").exits(0)
	p.run("policy export").prints("method: OPTIONS", "method: POST", "deny_rules").omits("access")
	p.run("policy update --add-endpoint [fd00::1]:5432::::allowed-ip=fd00::/64 --binary /usr/bin/psql --rule-name db").exits(0)
	p.run("policy check --binary /usr/bin/psql [fd00::1]:5432").exits(0)

	before := p.run("policy export").stdout
	for flags, want := range map[string]string{
		"--rule-name db --add-endpoint x.test:1 --binary /usr/bin/curl": "would also apply to /usr/bin/psql",
		"--remove-rule db --remove-endpoint typo.test:443":              "has no endpoint typo.test:443",
		"--add-allow [fd00::1]:5432:GET:/":                              "takes no request rules",
		"--add-endpoint x.test:1::rset --binary /x":                     `did you mean "rest"`,
	} {
		p.run("policy update "+flags).fails(exitFailure, want, "nothing was changed")
	}
	for flags, want := range map[string]string{
		"": "say what to change", "--add-endpoint x.test:1": "--binary", "--add-endpoint x.test:1 --binary curl": "full path",
		"--add-endpoint https://x.test --binary /x": "HOST:PORT", "--add-endpoint x.test:1:readonly --binary /x": "unknown access", "--add-deny x.test:1:GET": "METHOD:GLOB",
	} {
		p.run("policy update "+flags).fails(exitUsage, want)
	}
	p.run("policy export").printsExactly(before)

	p.run("rule approve --chunk-id", p.deny("api.test"))
	p.run("policy update --remove-endpoint api.test:443 --remove-rule db").exits(0).says("is an approval", "rule reject app")
	p.run("policy get --base").prints("network_policies: {}")
}
