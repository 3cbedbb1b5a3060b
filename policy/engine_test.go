package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
)

const verdictsFile = `
network_policies:
  a_two_hosts:
    endpoints: [{host: a.example.com, ports: [80, 443]}, {host: b.example.com, port: 443}]
    binaries: &curl [{path: /usr/bin/curl}]
  b_python:
    endpoints: [{host: a.example.com, port: 443}]
    binaries: [{path: /usr/bin/python3}, {path: /usr/bin/curl}]
  wildcards:
    endpoints:
      - {host: "*.one.test", port: 443}
      - {host: "**.many.test", port: 443}
      - {host: "*-api.part.test", port: 443}
      - {host: "s3.*.middle.test", port: 443}
    binaries: *curl
  globs:
    endpoints: [{host: globs.test, port: 443}]
    binaries: [{path: "/opt/*/run"}, {path: "/srv/**"}, {path: "/lit/a[1]?"}]
  nobody:
    endpoints: [{host: nobody.test, port: 443}]
  literals:
    endpoints: [{host: 10.1.1.1, port: 22}, {host: 8.8.8.8, port: 22}, {host: "fd00::7", port: 22}, {host: "::1", port: 8000}]
    binaries: *curl
  pinned:
    endpoints:
      - {host: db.test, port: 5432, allowed_ips: [10.2.0.0/24, "fd00:2::/64", 9.9.9.9]}
      - {host: wide.test, port: 443, allowed_ips: [0.0.0.0/0]}
      - {host: wide6.test, port: 443, allowed_ips: ["::/0"]}
      - {host: loop.test, port: 443, allowed_ips: [127.0.0.1]}
      - {port: 9000, allowed_ips: [10.3.0.0/24, 127.0.0.1]}
    binaries: *curl
  pinned_python:
    endpoints: [{host: db.test, port: 5432, allowed_ips: [10.9.0.1]}]
    binaries: [{path: /usr/bin/python3}]
  filters:
    endpoints:
      - {host: audit.test, port: 443, protocol: rest, enforcement: audit}
      - {host: enforce.test, port: 443, protocol: rest, enforcement: enforce, access: full}
      - {host: socket.test, port: 443, protocol: sql, access: full}
      - {host: mixed.test, port: 443, path: /ws, protocol: sql, access: full}
    binaries: *curl
  plain:
    endpoints:
      - {host: enforce.test, port: 443}
      - {host: socket.test, port: 443}
      - {host: mixed.test, port: 443}
      - {host: "*.filtered.test", port: 443}
    binaries: [{path: /usr/bin/curl}, {path: /usr/bin/python3}]
network_middlewares:
  m: {middleware: x, endpoints: {include: ["*.filtered.test"], exclude: [free.filtered.test]}}
`

func dial(program, host string, port uint16, addresses ...string) Connection {
	return Connection{Host: host, Port: port, Program: program, Addresses: classified(addresses...)}
}

func decide(t *testing.T, engine *Engine, c Connection) Decision {
	t.Helper()
	decision, err := engine.Decide(t.Context(), c)
	if err != nil {
		t.Errorf("Decide(%+v): %v", c, err)
	}
	return decision
}

func TestVerdicts(t *testing.T) {
	cases := map[string]struct {
		connection Connection
		want       Reason
	}{
		"exact host":               {dial(curl, "a.example.com", 80), Allowed},
		"another port":             {dial(curl, "b.example.com", 80), NoRule},
		"port zero":                {dial(curl, "a.example.com", 0), Forbidden},
		"a child of the host":      {dial(curl, "x.a.example.com", 443), NoRule},
		"rules do not mix":         {dial(python, "b.example.com", 443), ProgramNotListed},
		"no binaries means nobody": {dial(curl, "nobody.test", 443), ProgramNotListed},
		"an ancestor":              {Connection{Host: "b.example.com", Port: 443, Program: python, Ancestors: []string{"/bin/sh", curl}}, Allowed},
		"a link":                   {Connection{Host: "b.example.com", Port: 443, Program: "/opt/curl-8", Links: []string{curl}}, Allowed},
		"unknown, with a parent":   {Connection{Host: "b.example.com", Port: 443, Ancestors: []string{curl}}, UnknownProgram},

		"* is one label":          {dial(curl, "x.one.test", 443), Allowed},
		"* is not two":            {dial(curl, "x.y.one.test", 443), NoRule},
		"* is not none":           {dial(curl, "one.test", 443), NoRule},
		"** is several":           {dial(curl, "x.y.many.test", 443), Allowed},
		"** is not none":          {dial(curl, "many.test", 443), NoRule},
		"a look-alike suffix":     {dial(curl, "x.many.test.evil.test", 443), NoRule},
		"part of a label":         {dial(curl, "eu-api.part.test", 443), Allowed},
		"the rest of that label":  {dial(curl, "eu.part.test", 443), NoRule},
		"a middle label":          {dial(curl, "s3.eu.middle.test", 443), Allowed},
		"program *":               {dial("/opt/x/run", "globs.test", 443), Allowed},
		"program * stops at /":    {dial("/opt/x/y/run", "globs.test", 443), ProgramNotListed},
		"program **":              {dial("/srv/x/y", "globs.test", 443), Allowed},
		"no *, so literal":        {dial("/lit/a[1]?", "globs.test", 443), Allowed},
		"no *, so not a pattern":  {dial("/lit/a1x", "globs.test", 443), ProgramNotListed},
		"a program named *":       {dial("/usr/bin/*", "b.example.com", 443), ProgramNotListed},
		"public literal":          {dial(curl, "8.8.8.8", 22), Allowed},
		"private literal":         {dial(curl, "10.1.1.1", 22), Allowed},
		"IPv6 literal":            {dial(curl, "fd00::7", 22), Allowed},
		"loopback, by port":       {dial(curl, Localhost, 8000, "127.0.0.1", "::1"), Allowed},
		"loopback, another port":  {dial(curl, Localhost, 8001), NoRule},
		"public answer":           {dial(curl, "a.example.com", 443, "8.8.8.8", "2606:4700::1"), Allowed},
		"one private answer":      {dial(curl, "a.example.com", 443, "8.8.8.8", "10.0.0.1"), AddressRefused},
		"allowed_ips":             {dial(curl, "db.test", 5432, "10.2.0.9", "fd00:2::9", "9.9.9.9", "::ffff:10.2.0.1"), Allowed},
		"public, not in them":     {dial(curl, "db.test", 5432, "8.8.8.8"), AddressRefused},
		"another program's":       {dial(curl, "db.test", 5432, "10.9.0.1"), AddressRefused},
		"a wide range":            {dial(curl, "wide.test", 443, "10.0.0.1"), Allowed},
		"wide is not loopback":    {dial(curl, "wide.test", 443, "127.0.0.1"), AddressRefused},
		"nor loopback in NAT64":   {dial(curl, "wide6.test", 443, "64:ff9b::7f00:1"), AddressRefused},
		"IPv4 range, IPv6 answer": {dial(curl, "wide.test", 443, "fd00::1"), AddressRefused},
		"IPv6 range, IPv4 answer": {dial(curl, "wide6.test", 443, "10.0.0.1"), AddressRefused},
		"wide is not metadata":    {dial(curl, "wide.test", 443, "169.254.169.254"), Forbidden},
		"loopback, listed":        {dial(curl, "loop.test", 443, "127.0.0.1"), Allowed},
		"no host":                 {dial(curl, "any.test", 9000, "10.3.0.1"), Allowed},
		"no host, outside":        {dial(curl, "10.4.0.1", 9000), AddressRefused},
		"no host is not loopback": {dial(curl, Localhost, 9000), NoRule},
		"a metadata name":         {dial(curl, "metadata.google.internal", 9000), Forbidden},
		"a stand-in":              {dial(curl, "198.18.0.1", 9000), Forbidden},
		"an address of no class":  {Connection{Host: "a.example.com", Port: 443, Program: curl, Addresses: []Address{{IP: netip.MustParseAddr("8.8.8.8")}}}, Forbidden},
		"no address at all":       {Connection{Host: "a.example.com", Port: 443, Program: curl, Addresses: []Address{{Class: Public}}}, Forbidden},

		"a filter beside a plain rule": {dial(curl, "socket.test", 443), Unenforceable},
		"another program's filter":     {dial(python, "socket.test", 443), Allowed},
		"a middleware":                 {dial(curl, "x.filtered.test", 443), Unenforceable},
		"excluded from it":             {dial(curl, "free.filtered.test", 443), Allowed},
	}
	engine := mustEngine(t, mustParse(t, verdictsFile))
	var group sync.WaitGroup // at once, for the race detector
	for name, c := range cases {
		group.Go(func() {
			if got := decide(t, engine, c.connection); got.Reason != c.want || got.Allows() != (c.want == Allowed) {
				t.Errorf("%s: got %q, want %q", name, got.Reason, c.want)
			}
		})
	}
	group.Wait()
}

func TestDecisionDetails(t *testing.T) {
	engine := mustEngine(t, mustParse(t, verdictsFile))
	if d := decide(t, engine, dial(curl, "a.example.com", 443)); d.Rule != "a_two_hosts" || len(d.Granting) != 2 {
		t.Errorf("with two rules: %+v", d)
	}
	if d := decide(t, engine, dial(python, "a.example.com", 443)); d.Rule != "b_python" || len(d.Listed) != 2 || len(d.Granting) != 1 {
		t.Errorf("with one rule of two: %+v", d)
	}
	d := decide(t, engine, dial(curl, "a.example.com", 443, "8.8.8.8", "10.0.0.1"))
	if !slices.Equal(d.Refused, []netip.Addr{netip.MustParseAddr("10.0.0.1")}) {
		t.Errorf("refused %v", d.Refused)
	}
}

func TestTheStrictestInspectionApplies(t *testing.T) {
	engine := mustEngine(t, mustParse(t, verdictsFile))
	for _, c := range []struct {
		program, host string
		want          Inspection
	}{
		{curl, "a.example.com", NotInspected},
		{curl, "audit.test", Audited},
		{curl, "enforce.test", Enforced},
		{python, "enforce.test", NotInspected},
		{curl, "mixed.test", Enforced},
	} {
		if d := decide(t, engine, dial(c.program, c.host, 443)); !d.Allows() || d.Inspection != c.want {
			t.Errorf("%s to %s: got %q with %q, want %q", c.program, c.host, d.Reason, d.Inspection, c.want)
		}
	}
}

func TestNoPolicyDeniesEverything(t *testing.T) {
	if d := decide(t, mustEngine(t, nil), dial(curl, "a.example.com", 443)); d.Reason != NoRule || (Decision{}).Allows() {
		t.Errorf("got %q", d.Reason)
	}
}

func TestAnAllowedIPThatDoesNotParseOpensNothing(t *testing.T) {
	p := mustParse(t, withEndpoint("host: a.example.com, port: 443"))
	p.GetNetworkPolicies()["r"].GetEndpoints()[0].AllowedIps = []string{"junk"}
	if d := decide(t, mustEngine(t, p), dial(curl, "a.example.com", 443, "8.8.8.8")); d.Reason != AddressRefused {
		t.Errorf("got %q", d.Reason)
	}
}

func TestWhatTheEngineKnowsOfAHost(t *testing.T) {
	engine := mustEngine(t, mustParse(t, verdictsFile))
	for host, want := range map[string][]uint16{
		"a.example.com": {80, 443, 9000}, "x.one.test": {443, 9000}, "x.y.one.test": {9000}, Localhost: {8000},
	} {
		if got, err := engine.Ports(t.Context(), host); err != nil || !slices.Equal(got, want) {
			t.Errorf("Ports(%s) = %v, %v; want %v", host, got, err, want)
		}
	}
	if !engine.Names("db.test") || engine.Names("x.one.test") {
		t.Error("Names must hold of exact hosts alone")
	}
	if hosts := engine.Hosts(); !slices.Contains(hosts, Localhost) || slices.ContainsFunc(hosts, isPattern) {
		t.Errorf("Hosts() = %q", hosts)
	}
	if got := engine.Programs("a.example.com", 443); !slices.Equal(got, []string{curl, python}) {
		t.Errorf("Programs() = %q", got)
	}
}

func BenchmarkDecide(b *testing.B) {
	for _, rules := range []int{10, MaxRules} {
		b.Run(fmt.Sprint(rules, "_rules"), func(b *testing.B) {
			engine := mustEngine(b, mustParse(b, withRules(rules)))
			c := dial(curl, "h7.example.com", 443, "8.8.8.8")
			for b.Loop() {
				if d, err := engine.Decide(b.Context(), c); err != nil || !d.Allows() {
					b.Fatal(d.Reason, err)
				}
			}
		})
	}
}
