package e2e

import (
	"flag"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Two programs of one run connect at random while the policy changes. What gets an echo, new or old, is what OPA allows.
func TestTheKernelNeverAllowsWhatOPAWouldDeny(t *testing.T) {
	check(flag.Set("rapid.seed", "1"))
	check(flag.Set("rapid.checks", "30"))
	l := newLab(t)
	outside.answerFor(300)
	outside.point("b.example.com", secondIP)
	addresses := map[string]string{"a.example.com": publicIP, "b.example.com": secondIP}
	programs := []string{l.copyOf(python, "one"), l.copyOf(python, "two")}
	p, gateway := l.probe(), must(client.NewGateway(l.home+"/run/gateway.sock"))
	defer gateway.Close()
	p.gets(fmt.Sprintf("children = {path: subprocess.Popen([path, %q], stdin=-1, stdout=-1, text=True, bufsize=1) for path in [%q, %q]}", l.file("probe.py", probeSource), programs[0], programs[1]), "ok")
	p.gets("def tell(path, line): print(line, file=children[path].stdin); return children[path].stdout.readline().strip()", "ok")

	var engine *policy.Engine
	allows := func(c policy.Connection) bool { return must(engine.Decide(t.Context(), c)).Allows() }
	open := map[string]policy.Connection{} // by the name that its program knows it by
	setPolicy := func(t *rapid.T) {
		rule := rapid.Custom(func(t *rapid.T) string {
			return allow(rapid.SampledFrom([]string{"host: a.example.com", "host: b.example.com", "host: '*.example.com'", "host: '*.example.com', allowed_ips: [" + publicIP + "]"}).Draw(t, "host")+
				rapid.SampledFrom([]string{", port: 7777", ", port: 5432", ", ports: [7777, 5432]"}).Draw(t, "ports"), rapid.SampledFrom(append(programs, python)).Draw(t, "program"))
		})
		next, _, err := policy.Parse("p.yaml", []byte(policyText(rapid.SliceOfN(rule, 0, 3).Draw(t, "rules")...)), policy.Network{})
		check(err)
		must(gateway.UpdateConfig(t.Context(), &openshellv1.UpdateConfigRequest{Name: l.name, Policy: next}))
		engine = must(policy.NewEngine(next, policy.Network{}))
		for name, c := range open {
			if echoed := p.try("tell(%q, 'ping(%s)')", c.Program, name) == "x"; echoed != allows(c) {
				t.Fatalf("an open connection, %+v: echoed=%t", c, echoed)
			} else if !echoed {
				delete(open, name)
			}
		}
	}
	connect := func(t *rapid.T) {
		c := policy.Connection{
			Host: rapid.SampledFrom([]string{"a.example.com", "b.example.com"}).Draw(t, "host"), Port: rapid.SampledFrom([]uint16{7777, 5432}).Draw(t, "port"),
			Program: rapid.SampledFrom(programs).Draw(t, "program"), Ancestors: []string{python},
		}
		c.Addresses = []policy.Address{{IP: netip.MustParseAddr(addresses[c.Host]), Class: policy.Public}}
		name := fmt.Sprintf("%c%d%s", c.Host[0], c.Port, c.Program[strings.LastIndex(c.Program, "/")+1:])
		for range 3 {
			line := fmt.Sprintf(`(%s := tcp(%q, %d), %[1]s.send(b"\xff"), %[1]s.recv(1).hex())[2]`, name, c.Host, c.Port)
			if echoed := p.try("tell(%q, r'%s')", c.Program, line) == "ff"; echoed != allows(c) {
				t.Fatalf("%+v: echoed=%t", c, echoed)
			} else if echoed {
				open[name] = c
			}
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		for range 4 {
			setPolicy(t)
			for range 4 {
				connect(t)
			}
		}
	})
	direct := l.metric("openshell_direct_connections_total")
	l.expect(direct > 50, "only %d connections were direct", direct)
}
