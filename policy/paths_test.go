package policy

import "testing"

const home, project = "/home/u", "/home/u/src/shop"

func TestPortablePathsResolveToWhereTheyCameFrom(t *testing.T) {
	for path, want := range map[string]string{
		home: "~", home + "/.aws": "~/.aws", project: ".", project + "/.env": ".env", project + "/~": "./~", project + "/$a": "./$a",
		project + "2/a": "~/src/shop2/a", home + "2": home + "2", "/etc": "/etc",
	} {
		got := PortablePath(path, home, project)
		if got != want || ResolvePath(got, home, project) != path || CheckFilePath(got) != nil {
			t.Errorf("%s: got %s, which resolves to %s; want %s", path, got, ResolvePath(got, home, project), want)
		}
	}
	if got := PortablePath("/etc", "/", ""); got != "/etc" {
		t.Errorf("with / for a home, got %s", got)
	}
}

func TestAPathWithoutItsFolderResolvesToNothing(t *testing.T) {
	if got := ResolvePath("~/etc", "", project) + ResolvePath("etc", home, "") + ResolvePath("", home, project); got != "" {
		t.Errorf("got %s", got)
	}
}

func TestBinariesMayStartAtHomeOrTheProject(t *testing.T) {
	const tool, node = project + "/bin/tool", home + "/.nvm/v22/node"
	for _, row := range []struct {
		binary, program string
		allows          bool
	}{
		{"./bin//tool", tool, true},
		{"~/src/shop/bin/tool", tool, true},
		{"./**", tool, true},
		{"~/.nvm/*/node", node, true},
		{"./**", node, false},
		{"~/**", home + "2/node", false},
		{"~/bin/tool", tool, false},
		{"bin/tool", tool, false},
		{"*/bin/tool", tool, false},
		{"./../bin/tool", tool, false},
	} {
		p := mustParse(t, "network_policies: {r: {endpoints: [{host: a.test, port: 443}], binaries: [{path: '"+row.binary+"'}]}}")
		c := Connection{Host: "a.test", Port: 443, Program: row.program, Aliases: Aliases([]string{row.program}, home, project)}
		decision, err := mustEngine(t, p).Decide(t.Context(), c)
		if err != nil || decision.Allows() != row.allows {
			t.Errorf("%s for %s: got %s, %v", row.binary, row.program, decision.Reason, err)
		}
	}
}
