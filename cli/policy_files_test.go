package cli

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestLint(t *testing.T) {
	s := newShell(t)
	s.file("good.yaml", allowing("a.test", curlPath))
	s.file("odd.yaml", allowing("a.test", "curl"))
	s.file("typo.yaml", "version: 1\nnetwork_polices: {}\n")
	s.run("policy lint good.yaml").exits(0).printsExactly("").says("0 errors and 0 warnings in 1 file")
	s.run("policy lint good.yaml -o json").exits(0).prints(`"problems": []`)
	s.run("policy lint odd.yaml").exits(0).prints("odd.yaml:4: warning: ")
	s.run("policy lint typo.yaml gone.yaml . /dev/zero good.yaml").exits(1).says("4 errors").prints(
		`typo.yaml:2: unknown key "network_polices"`, "gone.yaml: cannot be read: no such file", ".: cannot be read: is a directory", "limit of 4 MiB")

	report := decoded[lintJSON](s.run("policy lint odd.yaml typo.yaml -o json").exits(1))
	places := listOf(report.Problems, func(p problemJSON) problemJSON { return problemJSON{File: p.File, Line: p.Line, Severity: p.Severity} })
	want := []problemJSON{{File: "odd.yaml", Line: 4, Severity: "warning"}, {File: "typo.yaml", Line: 2, Severity: "error"}}
	if report.Errors != 1 || report.Warnings != 1 || !slices.Equal(places, want) {
		t.Errorf("got %+v", report)
	}
}

func TestCheckAgainstFiles(t *testing.T) {
	s := newShell(t)
	s.file("a.yaml", allowing("a.test", "/opt/none/tool"))
	s.file("b.yaml", allowing("b.test", "/opt/none/other"))
	const check = "policy check --policy a.yaml --binary "
	s.run(check + "/opt/none/tool A.Test.:443").exits(0).printsExactly("allow a.test:443 for /opt/none/tool (rule \"web\" allows it)\n")
	s.run(check + "/opt/none/tool a.test:80").exits(1).printsExactly("deny a.test:80 for /opt/none/tool (no rule)\n")
	s.run(check+"/opt/none/tool a.test:443 -o json").exits(0).prints(`"verdict": "allow"`, `"rule": "web"`, `"port": 443`)
	s.run(check+"/opt/none/x a.test:443 -o json").exits(1).prints(`"verdict": "deny"`, `"rule": ""`, "not this program")
	s.run(check + "/opt/none/x --ancestor /opt/none/y --ancestor /opt/none/tool a.test:443").exits(0)
	s.run(check + "/opt/none/tool 169.254.169.254:443").exits(1).prints("can never be allowed")

	s.run(check + "/opt/none/other --policy b.yaml b.test:443").exits(0)
	s.run(check + "/opt/none/tool --policy b.yaml b.test:443").exits(1)
	t.Setenv("OPENSHELL_SANDBOX_POLICY", "b.yaml")
	s.run("policy check --binary /opt/none/other b.test:443").exits(0)
	s.run(check + "/opt/none/other b.test:443").exits(1)
}

func TestCheckFollowsSymbolicLinks(t *testing.T) {
	s := newShell(t)
	path := func(name string) string { return filepath.Join(s.directory, name) }
	s.file("python3.13", "")
	s.file("ruby", "")
	s.ok(os.Symlink("python3.13", "python3"))
	s.ok(os.Symlink("ruby", "python-imposter"))
	check := func(rule, binary string, more ...string) outcome {
		s.file("p.yaml", allowing("a.test", rule))
		return s.run("policy check --policy p.yaml a.test:443 --binary", append([]string{path(binary)}, more...)...)
	}
	check(path("python3"), "python3.13").exits(0)
	check(path("python3.13"), "python3").exits(0)
	check(path("python3"), "ruby").exits(1)
	check(path("python3"), "ruby", "--ancestor", path("python3.13")).exits(0)
	check(path("python*"), "python-imposter").exits(1)
	check("python3", "python3.13").exits(1).says("p.yaml:4: warning")
}

func TestCheckJudgesRequests(t *testing.T) {
	s := newShell(t)
	const check = "policy check --binary /x a.test:443 --policy "
	for _, mode := range []string{"enforce", "audit"} {
		s.file(mode, strings.Replace(allowing("a.test", "/x"), "443", "443, protocol: rest, access: read-only, enforcement: "+mode, 1))
	}
	s.run(check + "enforce").exits(0).says("--method")
	s.run(check + "enforce --method get --path /a/../b?c").exits(0).prints("allow GET a.test:443/b for /x")
	s.run(check+"enforce --method POST --path /b -o json").exits(1).prints(`"verdict": "deny"`, `"reason_code": "request_not_listed"`)
	s.run(check + "audit --method POST --path /b").exits(0).prints("only audits")
	s.run(check+"enforce --method GET --path b").fails(exitCheckError, "does not start with /")
	s.run(check+"enforce --method GET").fails(exitCheckError, "path")
}

func TestCheckErrorsExitTwo(t *testing.T) {
	s := newShell(t)
	s.file("p.yaml", "process: {run_as_user: 7}")
	s.file("other.yaml", "process: {run_as_user: 8}")
	s.file("typo.yaml", "versions: 1\nprozess: {}")
	for line, want := range map[string]string{
		"--binary /x":                              "want HOST:PORT",
		"a.test:1":                                 `"binary" not set`,
		"--binary /x a.test":                       "want HOST:PORT",
		"--binary /x a.test:0":                     "from 1 to 65535",
		"--binary /x https://a.test":               "is a URL",
		"--binary /x *.a.test:1":                   "wildcard",
		"--binary curl a.test:1":                   "full path",
		"--binary /x name a.test:1":                "not both",
		"--binary /x a.test:1 --nope":              "unknown flag",
		"--binary /x a.test:1 --policy gone.yaml":  "gone.yaml: no such file",
		"--binary /x a.test:1 --policy typo.yaml":  "\nopenshell: typo.yaml:2: ",
		"--binary /x a.test:1 --policy other.yaml": "combine other.yaml",
	} {
		s.run("policy check --policy p.yaml "+line).fails(exitCheckError, want)
	}
}
