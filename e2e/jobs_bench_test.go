package e2e

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/cgi"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	jobHost = "jobs.example.com"
	jobSite = "https://" + jobHost
	// jobRounds is odd, so that there is a middle one.
	jobRounds = 7
)

// A job is a command whose wall time is compared with and without a sandbox.
type job struct {
	command []string
	// baseline is what the command runs under in place of openshell. Empty means nothing.
	baseline []string
	// baselineLab is where the baseline runs. Nil means the same lab.
	baselineLab *lab
	rounds      int
	// verify checks that one run did all of its work, and removes what it left. It is not timed.
	verify func(outcome)
}

// newJobLab has a daemon with default settings, and a sandbox in which every program may reach jobHost.
func newJobLab(b *testing.B) *lab {
	l := newBareLab(b).up()
	outside.answerFor(300)
	l.setRules(allow("host: "+jobHost+", port: 443", "/**"))
	b.ReportMetric(0, "ns/op")
	return l
}

// timeJob compares a job's time in a default run with the baseline's.
func (l *lab) timeJob(j job) float64 {
	timed := func(l *lab, wrapper []string) func() time.Duration {
		return func() time.Duration {
			l.awaitSpare() // while it starts up, it would slow the baseline and flatter the ratio
			return l.timeCommand(slices.Concat(wrapper, j.command), j.verify)
		}
	}
	l.expectEnforcement()
	defer l.expectEnforcement()
	return l.compareTimes(j.rounds, timed(cmp.Or(j.baselineLab, l), j.baseline), timed(l, append([]string{program}, l.runArgs()...)))
}

func (l *lab) timeCommand(command []string, verify func(outcome)) time.Duration {
	outside.forget()
	start := time.Now()
	result := l.exec(command[0], command[1:]...)
	elapsed := time.Since(start)
	verify(result.succeeds())
	return elapsed
}

// compareTimes returns the median, over rounds, of the time in a sandbox to the baseline's time in
// the same round. The two take turns at going first, and a first round only warms the caches.
func (l *lab) compareTimes(rounds int, baseline, sandbox func() time.Duration) float64 {
	var baselines, sandboxed, ratios []float64
	for round := range rounds + 1 {
		var theirs, ours float64
		if round%2 == 0 {
			theirs = baseline().Seconds() * 1000
			ours = sandbox().Seconds() * 1000
		} else {
			ours = sandbox().Seconds() * 1000
			theirs = baseline().Seconds() * 1000
		}
		if round > 0 {
			baselines, sandboxed, ratios = append(baselines, theirs), append(sandboxed, ours), append(ratios, ours/theirs)
		}
	}
	l.Logf("baseline: %.1f ms; openshell: %.1f ms; ratios from %.2f to %.2f",
		median(baselines), median(sandboxed), slices.Min(ratios), slices.Max(ratios))
	return median(ratios)
}

// expectEnforcement checks that a host outside the policy answers, but not to a default run.
func (l *lab) expectEnforcement() {
	l.Helper()
	const other = "https://other.example.com/"
	l.exec(curl, "-sS", other).gives("ok")
	outside.forget()
	l.curl(other).fails().says("denied other.example.com:443")
	l.unreached("other.example.com")
}

// sourceText returns some bytes that compress about as well as code does. A seed always gives the same.
func sourceText(seed uint64, size int) []byte {
	random := rand.New(rand.NewPCG(seed, 0))
	var text []byte
	for len(text) < size {
		text = fmt.Appendf(text, "exports.value%x = compute(%d);\n", random.Uint32(), random.IntN(1000))
	}
	return text
}

// publishPackage serves a package's metadata and its tarball, as an npm registry does.
func publishPackage(name string, files map[string][]byte) {
	var tarball bytes.Buffer
	compressed := gzip.NewWriter(&tarball)
	archive := tar.NewWriter(compressed)
	files["package.json"] = fmt.Appendf(nil, `{"name": %q, "version": "1.0.0"}`, name)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		check(archive.WriteHeader(&tar.Header{Name: "package/" + path, Mode: 0o644, Size: int64(len(files[path]))}))
		must(archive.Write(files[path]))
	}
	check(archive.Close())
	check(compressed.Close())

	sum := sha512.Sum512(tarball.Bytes())
	metadata := fmt.Sprintf(`{"name": %[1]q, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": %[1]q,
		"version": "1.0.0", "dist": {"tarball": "%[2]s/tarballs/%[1]s.tgz", "integrity": "sha512-%[3]s"}}}}`,
		name, jobSite, base64.StdEncoding.EncodeToString(sum[:]))
	serveBytes("/registry/"+name, "application/json", []byte(metadata))
	serveBytes("/tarballs/"+name+".tgz", "application/octet-stream", tarball.Bytes())
}

func serveBytes(path, contentType string, body []byte) {
	outside.route(path, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		_, _ = w.Write(body) // the client checks what arrived
	})
}

func BenchmarkJobNpmInstall(b *testing.B) {
	const packages, filesEach, fileBytes = 100, 20, 4 << 10
	l := newJobLab(b)
	l = l.with("npm_config_registry="+jobSite+"/registry/", "npm_config_cafile="+trustFile(), "npm_config_cache="+l.directory+"/cache",
		"npm_config_audit=false", "npm_config_fund=false", "npm_config_update_notifier=false")
	dependencies := map[string]string{}
	for i := range packages {
		name, files := fmt.Sprintf("package-%03d", i), map[string][]byte{}
		for n := range filesEach {
			files[fmt.Sprintf("lib/%d.js", n)] = sourceText(uint64(i*filesEach+n), fileBytes)
		}
		publishPackage(name, files)
		dependencies[name] = "^1.0.0"
	}
	l.file("package.json", string(must(json.Marshal(map[string]map[string]string{"dependencies": dependencies}))))

	ratio := l.timeJob(job{command: []string{"/usr/bin/env", "npm", "install"}, rounds: jobRounds, verify: func(outcome) {
		downloaded := len(outside.saw("/tarballs/"))
		installed := len(must(filepath.Glob(l.directory + "/node_modules/*/lib/*.js")))
		l.expect(downloaded == packages && installed == packages*filesEach, "%d tarballs gave %d files", downloaded, installed)
		for _, made := range []string{"node_modules", "package-lock.json", "cache"} {
			check(os.RemoveAll(filepath.Join(l.directory, made)))
		}
	}})
	b.ReportMetric(ratio, "time/bare")
}

func BenchmarkJobGitClone(b *testing.B) {
	const git, files, fileBytes = "/usr/bin/git", 2000, 24 << 10
	l := newJobLab(b).with("GIT_SSL_CAINFO=" + trustFile())
	origin := l.in("origin")
	for n := range files {
		origin.file(fmt.Sprintf("src/%d.js", n), string(sourceText(uint64(n), fileBytes)))
	}
	origin.exec(bash, "-ec", `git init -q; git add .; git -c user.name=lab -c user.email=lab@example.com commit -qm start
		git repack -qad`).succeeds()
	head := origin.exec(git, "rev-parse", "HEAD").succeeds().stdout
	backend := &cgi.Handler{
		Path: git, Args: []string{"http-backend"}, Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + l.directory, "GIT_HTTP_EXPORT_ALL=1"},
	}
	outside.route("/git/", backend.ServeHTTP)

	ratio := l.timeJob(job{command: []string{git, "clone", "-q", jobSite + "/git/origin", "copy"}, rounds: jobRounds, verify: func(outcome) {
		l.exec(git, "-C", "copy", "rev-parse", "HEAD").gives(head)
		checkedOut := len(must(os.ReadDir(l.directory + "/copy/src")))
		l.expect(checkedOut == files, "%d files were checked out", checkedOut)
		check(os.RemoveAll(l.directory + "/copy"))
	}})
	b.ReportMetric(ratio, "time/bare")
}

func BenchmarkJobShortPrograms(b *testing.B) {
	const programs = 100
	l := newJobLab(b)
	page := sourceText(0, 64<<10)
	serveBytes("/page", "text/plain", page)
	script := fmt.Sprintf(`for _ in {1..%d}; do %s -sSf -o /dev/null -w '%%{size_download}\n' %s/page || exit; done`, programs, curl, jobSite)

	ratio := l.timeJob(job{command: []string{bash, "-c", script}, rounds: jobRounds, verify: func(result outcome) {
		result.gives(strings.Repeat(fmt.Sprintln(len(page)), programs))
	}})
	b.ReportMetric(ratio, "time/bare")
}

func BenchmarkJobStart(b *testing.B) {
	l := newJobLab(b)
	ownProcesses := must(os.Readlink("/proc/self/ns/pid"))
	ratio := l.timeJob(job{
		command:  []string{"/usr/bin/readlink", "/proc/self/ns/pid"},
		baseline: []string{"/usr/bin/bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"},
		rounds:   interleavedRounds,
		verify:   func(result outcome) { result.prints("pid:[").omits(ownProcesses) },
	})
	b.ReportMetric(ratio, "time/bubblewrap")
}

// The time is that of `podman run --rm`, for a container that looks a name up and fetches a page.
func BenchmarkJobContainer(b *testing.B) {
	const rounds = 31
	l := newBareLab(b).up()
	outside.answerFor(300)
	l.setRules(allow("host: "+jobHost+", port: 80", busybox))
	confined := l.podman()
	fetch := func(p *podman) func() time.Duration {
		line := p.runLine(image, "/bin/wget", "-qO-", "http://"+jobHost+"/")
		return func() time.Duration { return l.timeCommand(line, func(result outcome) { result.gives("ok") }) }
	}
	confined.run(image, "/bin/wget", "-qO-", "http://other.example.com/").fails()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(l.compareTimes(rounds, fetch(confined.beside()), fetch(confined)), "time/unconfined")
}

// manyFiles is the size of a large repository, and of a large private copy.
const manyFiles = 100_000

// makeManyFiles is a shell script that makes them in the working directory, 100 to a folder.
var makeManyFiles = fmt.Sprintf(`for n in $(seq %d); do mkdir $n; (cd $n; for file in {1..100}; do echo $file >$file; done); done`, manyFiles/100)

// timeStartBeside returns the time of a start in the lab, as a ratio to that of an unused sandbox in an empty repository.
func (l *lab) timeStartBeside(plain *lab) float64 {
	plain.exec("/usr/bin/git", "init", "-q").succeeds()
	return l.timeJob(job{
		command:  []string{"/usr/bin/echo", "ran"},
		baseline: append([]string{program}, plain.runArgs()...), baselineLab: plain,
		rounds: interleavedRounds,
		verify: func(result outcome) { result.gives("ran\n") },
	})
}

func BenchmarkJobStartInALargeRepository(b *testing.B) {
	l := newJobLab(b)
	large := l.in("large")
	large.exec(bash, "-ec", makeManyFiles+`
		git init -q; git add .; git -c user.name=lab -c user.email=lab@example.com commit -qm start
		git ls-files | wc -l`).gives(fmt.Sprintln(manyFiles))
	b.ReportMetric(large.timeStartBeside(l.in("plain").beside()), "time/plain")
}

func BenchmarkJobStartWithALargePrivateCopy(b *testing.B) {
	l := newJobLab(b)
	large := l.in("large")
	large.exec("/usr/bin/git", "init", "-q").succeeds()
	large.run(bash, "-ec", "mkdir ~/data; cd ~/data; "+makeManyFiles).succeeds()
	large.run(bash, "-c", "find ~/data -type f | wc -l").gives(fmt.Sprintln(manyFiles))
	l.exec(bash, "-c", "test -e ~/data").fails()
	b.ReportMetric(large.timeStartBeside(l.in("plain").beside()), "time/plain")
}
