package e2e

import "testing"

func TestASecondRunSaysWhatItsPolicyChangesForTheFirst(t *testing.T) {
	l := newLab(t)
	a := l.file("a.yaml", policyText(allow("host: a.example.com, port: 7000", python)))
	b := l.file("b.yaml", policyText(allow("host: b.example.com, port: 443", curl)))
	quietly := func(policy string) outcome { return l.run("--quiet", "--policy", policy, "--", "true").succeeds() }
	quietly(a).omits("openshell:")
	quietly(b).omits("openshell:")

	l.probe("--locked", "--policy", b)
	quietly(a).omits("openshell:")

	l.probe("--policy", a)
	quietly(a).omits("openshell:")
	l.run("--quiet", "--locked", "--policy", b, "--", "true").succeeds().omits("openshell:")
	quietly(b).says("warning: --policy has changed", "running in it: python3", "(pid ",
		"lost: a.example.com:7000 for "+python, "gained: b.example.com:443 for "+curl).omits("agent")
}

func TestASecondRunNamesTheOtherHosts(t *testing.T) {
	f := newFleet(t)
	token := f.token("host", "--role", "agent", "--sandbox", f.name)
	f.host("host", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(0), "OPENSHELL_GATEWAY_TOKEN="+token).probe()
	admin := f.machine("admin").with("OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(1), "OPENSHELL_TLS_CA=ca/ca.crt",
		"OPENSHELL_GATEWAY_TOKEN="+f.token("boss", "--role", "admin"))
	policy := f.file("p.yaml", policyText(allow("host: b.example.com, port: 443", curl)))
	admin.call("sandbox", "create", "--name", f.name, "--policy", policy).succeeds().
		says("the commands of agent ", "gained: b.example.com:443")
}
