package e2e

import (
	"os"
	"testing"
)

func TestAnAgentTakesANewTokenWithNoRestart(t *testing.T) {
	f := newFleet(t)
	file := f.file("token", f.token("old", "--role", "agent", "--sandbox", f.name))
	host := f.host("host1", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(0), "OPENSHELL_GATEWAY_TOKEN_FILE="+file)
	host.call("status").prints("token:old")
	f.file("token", "") // as while it is being written
	host.call("status").prints("token:old")

	f.call("gateway", "token", "revoke", "old").succeeds()
	host.eventually("the old token to be refused", func() bool { return !host.status().Agent.GatewayConnected })
	f.file("token", f.token("new", "--role", "agent", "--sandbox", f.name))
	host.eventually("the new token to be taken", func() bool { return host.status().Agent.GatewayConnected })
	host.call("status").prints("token:new")
	host.run("true").succeeds()
}

func TestAFleetMovesToANewAuthorityWithNoRestart(t *testing.T) {
	f := newFleet(t)
	certify := func(name, authority, out string) {
		f.call("gateway", "cert", "client", name, "--role", "agent", "--sandbox", f.name,
			"--authority", authority, "--out", out).succeeds()
	}
	certify("old", "ca", "agent")
	host := f.host("host1", "OPENSHELL_GATEWAY_ENDPOINT="+bothGateways,
		"OPENSHELL_TLS_CERT=agent/tls.crt", "OPENSHELL_TLS_KEY=agent/tls.key")
	host.call("status").prints("cert:old")

	f.call("gateway", "cert", "server", hostIP, "--authority", "ca.new", "--out", "server.new").succeeds()
	certify("new", "ca.new", "agent.new")
	for _, folder := range []string{"/ca", "/server", "/agent"} {
		check(os.Rename(f.directory+folder, f.directory+folder+".old"))
		check(os.Rename(f.directory+folder+".new", f.directory+folder))
	}
	as := func(folder string) *lab {
		return f.machine("visitor").with("OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(1), "OPENSHELL_TLS_CA=ca/ca.crt",
			"OPENSHELL_TLS_CERT="+folder+"/tls.crt", "OPENSHELL_TLS_KEY="+folder+"/tls.key")
	}
	as("agent").call("status").prints("cert:new")
	as("agent.old").call("status").omits("cert:old")

	for i, gateway := range f.gateways { // so that the agent connects anew
		check(gateway.Process.Signal(os.Interrupt))
		check(gateway.Wait())
		f.startGateway(i)
	}
	host.eventually("the agent to connect", func() bool { return host.status().Agent.GatewayConnected })
	host.call("status").prints("cert:new")
}
