package e2e

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/kerneltest"
)

// newToolLab is Bob's. He has secrets, and a script has written his tools' settings. Every program may reach jobHost.
func newToolLab(t *testing.T, settings string) *lab {
	l := newCopyLab(t, `mkdir -p .ssh .config; echo SECRET > .ssh/id_ed25519; echo 'machine other.example.com password SECRET' > .netrc
		`+settings)
	l.setRules(allow("host: "+jobHost+", port: 443", "/**"))
	return l
}

// runsTwice checks that a job prints "it works" both times with nothing to review or take, and downloads only the first time.
// download is part of what the server notes of a download.
func (l *lab) runsTwice(job, download string) {
	l.Helper()
	home := l.atHome(describeTree).stdout
	for _, wantsDownload := range []bool{true, false} {
		outside.forget()
		l.run(bash, "-ec", job).succeeds().prints("it works").omits("openshell:")
		l.expect(len(outside.saw(download)) > 0 == wantsDownload, "the server saw %q", outside.saw(""))
	}
	type fileProposal struct{ Kind, Path, Access string }
	for _, proposal := range decoded[struct{ Chunks []fileProposal }](l.call("rule", "get", l.name, "-o", "json")).Chunks {
		isSecret := proposal.Path == l.userHome+"/.netrc" || proposal.Path == l.userHome+"/.npmrc"
		l.expect(isSecret && proposal.Access == "read", "the job needs %+v", proposal)
	}
	l.atHome(describeTree).gives(home)
	l.call("sandbox", "delete", l.name).succeeds()
}

func zipOf(files map[string]string) []byte {
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	for name, content := range files {
		must(io.WriteString(must(writer.Create(name)), content))
	}
	check(writer.Close())
	return archive.Bytes()
}

func TestNpmInstallsTwice(t *testing.T) {
	l := newToolLab(t, fmt.Sprintf(`printf '%%s\n' registry=%s/registry/ //other.example.com/:_authToken=SECRET cafile=%s > .npmrc`, jobSite, trustFile()))
	publishPackage("greeting", map[string][]byte{"index.js": []byte(`module.exports = "it works"`)})
	l.file("package.json", `{"dependencies": {"greeting": "1.0.0"}}`)
	l.runsTwice(`rm -rf node_modules; npm install; node -p 'require("greeting")'`, "/tarballs/")
}

func TestPipInstallsTwice(t *testing.T) {
	l := newToolLab(t, fmt.Sprintf(`mkdir .config/pip; printf '[global]\nindex-url = %s/simple\n' > .config/pip/pip.conf`, jobSite))
	const name, about = "greeting-1.0-py3-none-any.whl", "greeting-1.0.dist-info/"
	wheel := zipOf(map[string]string{
		"greeting.py":      `print("it works")`,
		about + "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
		about + "WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		about + "RECORD":   "",
	})
	serveBytes("/simple/greeting", "text/html", fmt.Appendf(nil, `<!DOCTYPE html><a href="/wheels/%s#sha256=%x">%[1]s</a>`, name, sha256.Sum256(wheel)))
	outside.route("/wheels/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "max-age=31536000, immutable")
		http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(wheel))
	})
	l.runsTwice(`rm -rf vendor; pip3 install --target vendor greeting; PYTHONPATH=vendor python3 -m greeting`, "/wheels/")
}

// goFolder returns the folder of a go command that every user can run.
func (l *lab) goFolder() string {
	onPath, _ := exec.LookPath("go")
	for _, path := range []string{"/usr/local/go/bin/go", "/usr/bin/go", onPath} {
		if l.exec("/usr/bin/test", "-x", path).code == 0 {
			return filepath.Dir(path)
		}
	}
	kerneltest.Skip(l, "this test needs a go command outside root's home folder")
	return ""
}

func TestGoBuildsTwice(t *testing.T) {
	l := newToolLab(t, fmt.Sprintf(`mkdir .config/go; printf '%%s\n' GOPROXY=%s/modules GOSUMDB=off > .config/go/env`, jobSite))
	const module, goMod = "example.com/greeting", "module example.com/greeting\n"
	at := "/modules/" + module + "/@v/v1.0.0"
	serveBytes(at+".info", "application/json", []byte(`{"Version": "v1.0.0"}`))
	serveBytes(at+".mod", "text/plain", []byte(goMod))
	serveBytes(at+".zip", "application/zip", zipOf(map[string]string{
		module + "@v1.0.0/go.mod": goMod, module + "@v1.0.0/text.go": "package greeting\nconst Text = \"it works\"\n",
	}))
	check(os.Chown(l.file("go.mod", "module job\ngo 1.19\nrequire "+module+" v1.0.0\n"), bob, bob))
	l.file("main.go", "package main\nimport \""+module+"\"\nfunc main() { println(greeting.Text) }\n")
	// go build -v names each package that it compiles.
	job := `[ -e job ] && again=1; rm -f job; go mod tidy; go build -v 2> compiled; ./job 2>&1; [ -z "$again" ] || ! grep runtime compiled`
	l.with("PATH="+l.goFolder()+":"+searchPath()).runsTwice(job, ".zip")
}

func TestGitClonesTwice(t *testing.T) {
	l := newToolLab(t, fmt.Sprintf(`git config --global user.name Bob; git config --global user.email bob@example.com
		git config --global http.sslCAInfo %s`, trustFile()))
	served := l.as(0).with("HOME=" + t.TempDir())
	served.directory = t.TempDir()
	served.exec(bash, "-ec", `git init -q origin; cd origin; echo it works > README; git add .
		git -c user.name=lab -c user.email=lab@example.com commit -qm start`).succeeds()
	backend := &cgi.Handler{
		Path: "/usr/bin/git", Args: []string{"http-backend"}, Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + served.directory, "GIT_HTTP_EXPORT_ALL=1"},
	}
	outside.route("/git/", func(w http.ResponseWriter, r *http.Request) {
		body := string(must(io.ReadAll(r.Body)))
		if strings.Contains(body, "want ") {
			outside.note("a pack")
		}
		r.Body = io.NopCloser(strings.NewReader(body))
		backend.ServeHTTP(w, r)
	})
	l.exec("/usr/bin/git", "init", "-q").succeeds()
	// As pre-commit and cargo do, it keeps a mirror among the caches.
	l.runsTwice(`mirror=~/.cache/mirrors/origin; url=`+jobSite+`/git/origin
		if [ -d $mirror ]; then git -C $mirror fetch; else git clone --mirror $url $mirror; fi
		rm -rf vendor; git clone $mirror vendor; cp vendor/README .; git add README; git commit --allow-empty -m vendored; git show HEAD:README`, "a pack")
	l.exec("/usr/bin/git", "rev-list", "--count", "HEAD").gives("2\n")
}
