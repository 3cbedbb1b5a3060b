package e2e

import (
	"archive/zip"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
)

func servePackageIndex() {
	const wheel = "demo-1.0-py3-none-any.whl"
	outside.point("files.pythonhosted.org", secondIP)
	outside.route("/simple/demo/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<!DOCTYPE html><a href="https://files.pythonhosted.org/packages/%s">%[1]s</a>`, wheel)
	})
	outside.route("/packages/"+wheel, func(w http.ResponseWriter, _ *http.Request) {
		archive := zip.NewWriter(w)
		for name, content := range map[string]string{
			"demo.py": "", "demo-1.0.dist-info/RECORD": "", "demo-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
			"demo-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		} {
			must(io.WriteString(must(archive.Create(name)), content))
		}
		check(archive.Close())
	})
}

func TestOneFailedPipInstallAndOneApprovalMakeItSucceed(t *testing.T) {
	l := newLab(t).with("PIP_CONFIG_FILE=" + os.DevNull)
	servePackageIndex()
	install := []string{"/usr/bin/pip3", "install", "--retries", "0", "--disable-pip-version-check", "--no-cache-dir", "--target", "lib", "demo"}
	l.run(install...).fails().says("2 proposals")
	l.unreached("pypi")
	l.unreached("pythonhosted")
	index, files := l.proposal("pypi.org:443"), l.proposal("files.pythonhosted.org:443", " x0 ")
	l.expect(holdsAll(index.Rationale, []string{"pip", "files.pythonhosted.org next"}) && files.Origin == "suggested" && files.Group == index.Group, "got %+v", l.proposals())
	l.expect(strings.Contains(index.Validation, "allowed with it"), "the replay says %q", index.Validation)
	listed := l.call("rule", "get", l.name).prints("group " + index.Group[:8] + ": pip")
	l.exec(bash, "-c", regexp.MustCompile(`openshell rule approve .*`).FindString(listed.stderr)).succeeds().prints("pypi.org", "files.pythonhosted.org")
	l.run(install...).succeeds().omits("denied")
	must(os.Stat(l.directory + "/lib/demo.py"))

	l.reject(files)
	l.run(install...).fails()
	l.proposal("approved pypi.org")
	l.call("rule", "reject", l.name, "--group", index.Group).succeeds().prints("revoked pypi.org")
}

func TestSiblingsOverSeveralRunsBringOneOffer(t *testing.T) {
	l := newLab(t)
	l.curl("http://h[1-4].cdn.example.com/")
	l.expect(len(l.offers()) == 0, "four hosts gave %q", l.offers())
	l.curl("http://h[5-7].cdn.example.com/")
	l.call("rule", "approve-all", l.name).succeeds()
	offers := l.offers()
	l.expect(len(offers) == 1 && offers[0].Host == "*.cdn.example.com" && offers[0].Status == "pending" && strings.Contains(offers[0].Notes, "wildcard"), "got %+v", offers)
	l.curl("-f", "http://h8.cdn.example.com/").fails()
	l.approve(offers[0])
	l.curl("http://h9.cdn.example.com/").gives("ok")
}

func TestAUsersPatterns(t *testing.T) {
	l := newBareLab(t)
	l.file("jobs.yaml", "- {job: our fetcher, program: [curl]}")
	l.call("up", "--detach", "--patterns", "jobs.yaml").exits(1).says("OPENSHELL_PATTERNS", "line 1", "program").omits("doctor")
	l.file("jobs.yaml", "- {job: our fetcher, programs: [curl], hosts: ['a.example.com:80'], next: [b.example.com]}")
	l.up("--patterns", "jobs.yaml", "--policy-local=false").curl("http://a.example.com/").prints("policy_denied").omits("policy.local")
	l.expect(strings.Contains(l.proposal("b.example.com:443").Rationale, "our fetcher"), "got %+v", l.proposals())
	l.curl("http://policy.local/v1/policy/current").prints("feature_disabled")
}
