package e2e

import (
	"slices"
	"testing"
)

func TestAReadOnlyJobCannotDelete(t *testing.T) {
	l := newLab(t)
	const url = "https://api.example.com/items/1"
	for _, keys := range []string{
		"access: read-only", "access: read-only, protocol: rest", "rules: [{allow: {method: GET, path: /items/*}}]",
		"access: full, deny_rules: [{method: DELETE}]",
	} {
		file := l.file("job.yaml", policyText(allow("host: api.example.com, port: 443, "+keys, curl)))
		job := []string{"--locked", "--policy", file, "--fail-on-denial", "--", curl, "-sS", url}
		l.run(job...).succeeds().gives("ok")
		l.run(append(job, "-X", "DELETE")...).exits(3).prints("policy_denied")
	}
	l.setRules()
	l.call("policy", "update", l.name, "--add-endpoint", "api.example.com:443:read-only", "--binary", curl).succeeds()
	l.capturedCurl(url).gives("ok")
	l.capturedCurl("-X", "DELETE", url).prints("policy_denied")
	l.unreached("DELETE")

	l.setRules(allow("host: api.example.com, port: 7777, access: full", bash))
	l.shell("exec 3<>/dev/tcp/api.example.com/7777; echo not HTTP >&3; read -r line <&3; echo $line").gives("not HTTP\n")
}

func TestANewProgramFollowsTheStrictestRules(t *testing.T) {
	l := newLab(t)
	const url = "https://api.example.com/items"
	setPython := func(keys string) {
		l.setRules(
			allow("host: api.example.com, port: 443, protocol: rest, access: full, credential_binding: {provider: forge}", "/usr/bin/git"),
			allow("host: api.example.com, port: 443, "+keys, python))
	}
	setPython("access: read-write")
	l.curl(url).fails()
	l.call("rule", "get", l.name, "-o", "json").omits("credential")
	l.approve(l.proposal("pending"))
	l.curl("-X", "POST", url).gives("ok")
	l.curl("-X", "DELETE", url).prints("policy_denied")

	setPython("access: none")
	l.curl("-X", "PUT", url).prints("policy_denied")
	l.curl(url).prints("policy_denied")
	l.unreached("PUT")
	l.unreached("DELETE")
	followUp := l.proposal("pending")
	l.expect(followUp.requests() == "DELETE /items; GET /items; PUT /items; ", "the follow-up allows %s", followUp.requests())
	l.approve(followUp)
	l.curl(url).gives("ok")
	l.curl("-X", "POST", url).prints("policy_denied")
}

func TestAScriptApprovesNothingThatLooksHostile(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: github.com, port: 443", curl))
	l.curl("https://api.example.com/", "https://db.internal/", "https://webhook.site/", "https://githud.com/")
	l.run(l.copyOf(curl, "curl"), "-sS", "https://dropped.example.com/").fails()
	l.hasProposals(5)
	l.call("rule", "approve-all", l.name).succeeds().says("left 3 proposals with a warning pending")
	for _, c := range l.proposals() {
		harmless := slices.Contains([]string{"api.example.com", "db.internal"}, c.Host)
		l.expect((c.Status == "approved") == harmless, "%s has the notes %q", c, c.Notes)
	}
}

func TestADeniedNameUnderAnUnknownEndingIsNotLookedUp(t *testing.T) {
	l := newLab(t)
	outside.point("nas.home.arpa", privateIP)
	l.curl("https://marker.evil.bit/", "https://nas.home.arpa/")
	internal := l.proposal("nas.home.arpa").Rule.Endpoints[0]
	l.expect(slices.Equal(internal.AllowedIPs, []string{privateIP}), "the internal name has %q", internal.AllowedIPs)
	unknown := l.proposal("marker.evil.bit")
	l.unreached("marker")
	l.approve(unknown)
	l.curl("https://marker.evil.bit/").gives("ok")
}
