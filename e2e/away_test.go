package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestALockedRunNeedsNoGateway(t *testing.T) {
	root := newBareLab(t)
	gateway, agent := root.serve("gateway"), root.serve("agent")
	l := root.as(bob)
	locked := []string{"--locked", "--policy", l.file("ci.yaml", policyText(allow("host: api.example.com, port: 443", curl)))}
	l.runScript("echo cached >~/cache", locked...).succeeds()
	kill(gateway)

	l.run("true").exits(125).says("its gateway is not")
	l.runScript("cat ~/cache; curl -sS https://api.example.com/", locked...).succeeds().prints("cached", "ok").says("the gateway is away").omits("new private copy")

	// This one has no name, was never seen, and outlasts its agent.
	fresh := l.in("fresh")
	p := fresh.startProbe(fresh.command(t.Context(), program, append(append([]string{"run"}, locked...), "--", python, "-c", probeSource)...))
	p.gets(writing("~/made"), "ok")
	kill(agent)
	root.background(root.command(t.Context(), daemonProgram, "agent", "serve", "--metrics", "off"))
	const fetch = "subprocess.getoutput('curl -s https://%s.example.com/ || echo refused')"
	l.eventually("the new agent", func() bool { return p.try(fetch, "api") == "ok" })
	p.gets(fmt.Sprintf(fetch, "third"), "refused")
	l.runScript("curl -sS https://other.example.com/ || true", append(locked, "--fail-on-denial")...).exits(3).says("denied other.example.com:443")
	l.unreached("other.example.com")

	root.serve("gateway")
	l.eventually("the proposals that have waited", func() bool {
		return strings.Contains(l.call("rule", "get", l.name).stdout, "other.example.com") && strings.Contains(fresh.call("rule", "get").stdout, "third.example.com")
	})
	l.expect(l.proposal("other.example.com").Hits == 1, "the denial was not counted once")
	fresh.call("sandbox", "list").prints("fresh").omits("unregistered")
	p.end().says("a new private copy")
	_, err := os.Stat(l.userHome + "/made")
	l.expect(os.IsNotExist(err), "a write has reached the host")
}

func TestALockedRunNeedsNoDatabase(t *testing.T) {
	l := newBareLab(t).up()
	locked := []string{"--locked", "--policy", l.file("ci.yaml", policyText(allow("host: api.example.com, port: 443", curl)))}
	release := l.holdLock("BEGIN IMMEDIATE;", "sqlite3", "-bail", "-cmd", ".timeout 30000", l.home+"/data/openshell.db")
	l.runScript("echo new >~/made; curl -sS https://api.example.com/; ! curl -s https://other.example.com/", locked...).succeeds().prints("ok")
	l.expect(l.copyCount() == 1, "the run had no private copy")
	release()
	l.eventually("the proposal that has waited", func() bool { return strings.Contains(l.call("rule", "get", l.name).stdout, "other.example.com") })
	l.call("sandbox", "delete", l.name, "--yes").succeeds()
	l.eventually("the end of the private copy", func() bool { return l.copyCount() == 0 })
}
