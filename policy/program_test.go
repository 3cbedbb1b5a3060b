package policy

import "testing"

func TestBracketsAndBracesInAProgramsGlobAreLiteral(t *testing.T) {
	for _, c := range []struct {
		pattern, program string
		matches          bool
	}{
		{"/opt/[ab]/*", "/opt/[ab]/x", true}, {"/opt/[ab]/*", "/opt/a/x", false},
		{"/opt/{a,b}/*", "/opt/{a,b}/x", true}, {"/opt/{a,b}/*", "/opt/a/x", false},
		{"/opt/[/*", "/opt/[/x", true}, {`/opt/\[a\]/*`, "/opt/[a]/x", true},
	} {
		engine := mustEngine(t, mustParse(t, "network_policies: {r: {endpoints: [{host: a.test, port: 1}], binaries: [{path: '"+c.pattern+"'}]}}"))
		allowed := decide(t, engine, Connection{Host: "a.test", Port: 1, Program: c.program}).Allows()
		if listed := engine.RuleLists("r", c.program, nil, nil); allowed != c.matches || listed != c.matches {
			t.Errorf("%s and %s: allowed is %t, and listed %t", c.pattern, c.program, allowed, listed)
		}
	}
}
