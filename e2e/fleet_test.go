package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/pgtest"
)

// A fleet is two gateways on one Postgres. As a lab it is an admin on the first one's machine.
type fleet struct {
	*lab
	postgres pgtest.Server
	gateways [2]*exec.Cmd
}

func gatewayURL(i int) string { return fmt.Sprint("https://", hostIP, ":", 17670+i) }

var bothGateways = gatewayURL(0) + "," + gatewayURL(1)

func newFleet(t testing.TB) *fleet {
	f := &fleet{lab: newBareLab(t), postgres: pgtest.StartOnLoopback(t)}
	f.call("gateway", "cert", "server", hostIP, "--authority", "ca", "--out", "server").succeeds().says("made a new authority")
	f.startGateway(0)
	f.startGateway(1)
	return f
}

// machine returns another instance, with a config folder of its own.
func (f *fleet) machine(name string) *lab {
	other := f.with("XDG_CONFIG_HOME=" + f.directory + "/" + name)
	if other.home != "" && name != "gateway0" {
		other.home += "-" + name
	}
	return other
}

func (f *fleet) startGateway(i int) {
	f.gateways[i] = f.machine(fmt.Sprint("gateway", i)).with("OPENSHELL_DATABASE="+f.postgres.URL).serve("gateway",
		"--listen", strings.TrimPrefix(gatewayURL(i), "https://"), "--listen-cert", "server/tls.crt", "--listen-key", "server/tls.key", "--client-ca", "server/ca.crt")
}

func (f *fleet) token(args ...string) string {
	return strings.TrimSpace(f.call(append([]string{"gateway", "token", "create"}, args...)...).succeeds().stdout)
}

func (f *fleet) host(name string, env ...string) *lab {
	l := f.machine(name)
	f.Cleanup(func() { l.call("down") })
	l.with(append(env, "OPENSHELL_TLS_CA=ca/ca.crt")...).serve("agent")
	return l
}

func TestOneReviewServesTwoHosts(t *testing.T) {
	f := newFleet(t)
	f.call("gateway", "cert", "client", "one", "--role", "agent", "--sandbox", "lab*", "--authority", "ca", "--out", "one").succeeds()
	f.call("gateway", "cert", "client", "alice", "--role", "reviewer", "--authority", "ca", "--out", "alice-certs").succeeds()
	one := f.host("host1", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(0), "OPENSHELL_TLS_CERT=one/tls.crt", "OPENSHELL_TLS_KEY=one/tls.key")
	two := f.host("host2", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(1), "OPENSHELL_GATEWAY_TOKEN_FILE="+f.file("token", "\ufeff"+f.token("two", "--role", "agent", "--sandbox", f.name)+"\r\n"))
	alice := f.machine("alice")
	alice.call("gateway", "add", "team", gatewayURL(0), "--certs", "alice-certs").succeeds()
	alice.call("status").succeeds().prints("cert:alice, with the role reviewer")

	near, far := one.probe(), two.probe()
	near.gets("tcp('a.example.com')", "EPERM")
	far.gets("tcp('a.example.com')", "EPERM")
	proposed := alice.proposal("a.example.com", " x2 ")
	two.call("rule", "approve", f.name, "--chunk-id", proposed.ID).exits(1).says("token:two has the role agent")
	two.beside().run("true").exits(125).says("may use only the sandboxes named " + f.name)
	two.run("--policy", f.file("p.yaml", policyText()), "--", "true").exits(125).says("only an admin", "--locked")
	alice.approve(proposed).says("loaded on 2 hosts")
	far.gets("ping(tcp('a.example.com'))", "x")
	alice.call("rule", "history", f.name).prints("cert:alice")
	far.gets("tcp('"+hostIP+"', 17671)", "EPERM")
	far.awaitNotice(hostIP + ":17671")

	check(f.gateways[1].Process.Signal(os.Interrupt))
	check(f.gateways[1].Wait())
	far.gets("tcp('b.example.com')", "EPERM")
	alice.call("rule", "reject", f.name, "--chunk-id", proposed.ID).succeeds().says("loaded on 1 host", "not loaded on 1 host")
	far.gets("ping(tcp('a.example.com'))", "x")
	two.call("status").succeeds().prints("cut off")
	f.startGateway(1)
	far.eventually("the revoke", func() bool { return far.try("tcp('a.example.com')") == "EPERM" })
	alice.proposal("b.example.com", " x1 ")
	alice.hasProposals(2)

	f.call("gateway", "token", "revoke", "two").succeeds()
	two.eventually("the link to end", func() bool { return strings.Contains(two.call("status").stdout, "cut off") }) // until then it may fail
	f.call("gateway", "token", "list").prints("two", "revoked")
}

func TestChoosingAGateway(t *testing.T) {
	f := newFleet(t)
	bob := f.machine("bob")
	secret := f.token("bob", "--role", "viewer")
	bob.call("gateway", "add", "team", gatewayURL(1), "--ca", "ca/ca.crt", "--token-file", f.file("token", secret)).succeeds()
	bob.call("gateway", "add", "gone", "https://127.0.0.1:9").succeeds()
	bob.call("sandbox", "list").exits(1).says("the gateway gone is out of reach")
	bob.with("OPENSHELL_GATEWAY=team").call("status").prints("token:bob")
	bob.with("OPENSHELL_GATEWAY=gone").call("status", "-g", "team").prints("token:bob")
	direct := bob.with("OPENSHELL_GATEWAY=team", "OPENSHELL_GATEWAY_ENDPOINT=https://127.0.0.1:9,"+gatewayURL(0), "OPENSHELL_TLS_CA=ca/ca.crt")
	direct.call("sandbox", "list").exits(1).says("needs a token or a client certificate")
	direct.with("OPENSHELL_GATEWAY_TOKEN="+secret).call("sandbox", "list").succeeds()
	direct.with("OPENSHELL_GATEWAY_TOKEN="+secret, "OPENSHELL_TLS_CA=", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(0)).call("sandbox", "list").exits(1).says("unknown authority")
	f.call("gateway", "cert", "server", "x", "--authority", "other", "--out", "x").succeeds()
	f.call("gateway", "cert", "client", "eve", "--role", "admin", "--authority", "other", "--out", "eve").succeeds()
	direct.with("OPENSHELL_TLS_CERT=eve/tls.crt", "OPENSHELL_TLS_KEY=eve/tls.key").call("sandbox", "list").exits(1)
	bob.call("gateway", "serve", "--listen", hostIP+":17680").exits(1).says("needs TLS")

	bob.call("gateway", "select", "team").succeeds()
	bob.call("run", "-g", "team", "true").exits(125).says("no agent on this machine uses the gateway team")
	t.Cleanup(func() { bob.call("down") })
	bob.curl("http://a.example.com/").says("--gateway local")
	bob.with("OPENSHELL_GATEWAY_TOKEN=" + secret).shell("env; cat bob/openshell/gateways/team/token").fails().omits(secret)
	bob.call("gateway", "remove", "team").succeeds()
	bob.call("gateway", "list").prints("gone").omits("team")
	bob.proposal("a.example.com")
}

func TestAgentsFollowADatabaseThatWasRestored(t *testing.T) {
	f := newFleet(t)
	p := f.host("host", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(1), "OPENSHELL_GATEWAY_TOKEN="+f.token("host", "--role", "agent", "--sandbox", "*")).probe()
	reaches := func(host string) bool { return p.try("ping(tcp('%s'))", host) == "x" }
	f.expect(!reaches("a.example.com") && !reaches("b.example.com"), "a host is open at the start")
	a, b := f.proposal("a.example.com"), f.proposal("b.example.com")
	f.exec(f.postgres.Programs+"/pg_dump", "--format=custom", "--file=backup", f.postgres.URL).succeeds()
	restore := func() {
		kill(f.gateways[0])
		kill(f.gateways[1])
		f.exec(f.postgres.Programs+"/pg_restore", "--clean", "--single-transaction", "--dbname", f.postgres.URL, "backup").succeeds()
		f.startGateway(0)
	}
	f.approve(a)
	f.approve(b)
	restore()
	f.startGateway(1)
	f.eventually("the older policy", func() bool { return !reaches("a.example.com") })
	f.approve(a)
	f.expect(reaches("a.example.com"), "a later approval is not in force")

	// By the time that the agent is back, its version has been given to another policy.
	restore()
	f.approve(b)
	f.startGateway(1)
	f.eventually("the other policy", func() bool { return reaches("b.example.com") && !reaches("a.example.com") })
}

func TestAFleetLosesNothingToFaults(t *testing.T) { surviveFaults(t, 12, 3) }
