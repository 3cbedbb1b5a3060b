package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/openshell/openshell/internal/kerneltest"
)

// A lab is one test's user: a directory, an environment, a sandbox and a daemon.
// Tests take turns, because they share the world.
type lab struct {
	testing.TB
	// directory is the project, home the instance's folder, and userHome the HOME of every user.
	name, directory, home, userHome string
	env                             []string
	user                            *syscall.Credential
}

var (
	labs       atomic.Int32
	sharedHome string
)

// newLab gives a test a new sandbox in the daemon that most tests share.
func newLab(t testing.TB) *lab {
	t.Helper()
	l := newBareLab(t)
	if sharedHome == "" {
		l.home = scratch + "/shared"
		l.up("--metrics", sharedMetrics)
		sharedHome = l.home
	}
	l.home = sharedHome
	return l
}

const sharedMetrics = "127.0.0.1:19464"

func stopSharedDaemon() {
	if sharedHome != "" {
		setUp(program, "down", "--home", sharedHome)
	}
}

// newBareLab gives a test an instance of its own, with no daemon yet.
func newBareLab(t testing.TB) *lab {
	t.Helper()
	kerneltest.Require(t)
	outside.reset()
	name := fmt.Sprint("lab", labs.Add(1))
	l := &lab{TB: t, name: name, directory: scratch + "/" + name, home: scratch + "/" + name + "-home", userHome: scratch + "/" + name + "-user"}
	for _, folder := range []string{l.directory, l.userHome} {
		check(os.Mkdir(folder, 0o755))
		check(os.Chmod(folder, 0o777))
	}
	l.env = []string{
		"PATH=" + searchPath(), "HOME=" + l.userHome, "LANG=C.UTF-8", "TERM=xterm-256color", "OPENSHELL_PUBLIC_CIDRS=" + publicRanges,
		"SSL_CERT_FILE=" + trustFile(), "CURL_CA_BUNDLE=" + trustFile(), "GORACE=atexit_sleep_ms=0 log_path=" + scratch + "/race",
	}
	own := *l
	t.Cleanup(func() {
		if log, err := os.ReadFile(l.home + "/data/openshell.log"); err == nil && t.Failed() {
			t.Logf("the end of the daemon's log:\n%s", log[max(0, len(log)-1000):])
		}
		own.call("down").succeeds()
	})
	return l
}

func (l *lab) up(flags ...string) *lab {
	l.Helper()
	l.exec(daemonProgram, append([]string{"up", "--detach"}, flags...)...).succeeds()
	return l
}

// with returns the same lab with more variables.
func (l *lab) with(env ...string) *lab {
	changed := *l
	changed.env = slices.Concat(l.env, env)
	return &changed
}

func (l *lab) as(uid uint32) *lab {
	changed := *l
	changed.user = (&syscall.Credential{Uid: uid, Gid: uid})
	if uid == bob {
		changed.user.Groups = []uint32{4300}
	}
	return &changed
}

func (l *lab) in(directory string) *lab {
	changed := *l
	changed.directory = filepath.Join(l.directory, directory)
	check(os.MkdirAll(changed.directory, 0o755))
	return &changed
}

// beside returns another sandbox in the same daemon.
func (l *lab) beside() *lab {
	changed := *l
	changed.name += "-other"
	return &changed
}

func (l *lab) file(name, content string) string {
	path := filepath.Join(l.directory, name)
	check(os.MkdirAll(filepath.Dir(path), 0o755))
	check(os.WriteFile(path, []byte(content), 0o755))
	return path
}

func (l *lab) copyOf(source, name string) string {
	path := filepath.Join(l.directory, name)
	setUp("install", "-D", source, path)
	return path
}

func (l *lab) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Env, cmd.WaitDelay = l.directory, append([]string{"OPENSHELL_HOME=" + l.home}, l.env...), kerneltest.Timeout
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: l.user, Setsid: true}
	return cmd
}

type outcome struct {
	testing.TB
	args           []string
	code           int
	stdout, stderr string
}

func (l *lab) exec(name string, args ...string) outcome {
	l.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 3*kerneltest.Timeout)
	defer cancel()
	return l.finish(l.command(ctx, name, args...))
}

func (l *lab) finish(cmd *exec.Cmd) outcome {
	l.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if cmd.ProcessState == nil {
		l.Fatalf("%q: %v", cmd.Args, err)
	}
	return outcome{l.TB, cmd.Args, cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// background starts a process that ends with the test at the latest.
func (l *lab) background(cmd *exec.Cmd) *exec.Cmd {
	check(cmd.Start())
	l.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return cmd
}

func (l *lab) call(args ...string) outcome {
	l.Helper()
	return l.exec(program, args...)
}

func (l *lab) runArgs(args ...string) []string {
	if !slices.Contains(args, "--") {
		args = append([]string{"--"}, args...)
	}
	return append([]string{"run", "--name", l.name}, args...)
}

// run takes a command, or flags, "--" and a command.
func (l *lab) run(args ...string) outcome {
	l.Helper()
	return l.call(l.runArgs(args...)...)
}

func (l *lab) shell(script string) outcome {
	l.Helper()
	return l.run(bash, "-c", script)
}

func (l *lab) curl(args ...string) outcome {
	l.Helper()
	return l.run(append([]string{"--", curl, "-sS"}, args...)...)
}

// capturedCurl knows of no proxy.
func (l *lab) capturedCurl(args ...string) outcome {
	l.Helper()
	return l.run(append([]string{"--transparent", "--", curl, "-sS"}, args...)...)
}

// allow writes one rule. endpoint is YAML's flow form, without the braces.
func allow(endpoint string, programs ...string) string {
	return fmt.Sprintf("endpoints: [{%s}], binaries: [{path: %s}]", endpoint, strings.Join(programs, "}, {path: "))
}

func policyText(rules ...string) string {
	text := "version: 1\nnetwork_policies:\n"
	for i, rule := range rules {
		text += fmt.Sprintf("  rule%d: {%s}\n", i, rule)
	}
	return text
}

func (l *lab) setRules(rules ...string) {
	l.Helper()
	l.setPolicy(policyText(rules...))
}

func (l *lab) setPolicy(yaml string) {
	l.Helper()
	l.call("sandbox", "create", "--name", l.name, "--policy", l.file(l.name+".yaml", yaml)).succeeds()
}

func (l *lab) eventually(what string, holds func() bool) {
	l.Helper()
	kerneltest.Eventually(l, what, holds)
}

func (l *lab) expect(holds bool, format string, args ...any) {
	l.Helper()
	if !holds {
		l.Fatalf(format, args...)
	}
}

// unreached checks that nothing with this text has reached the world.
func (l *lab) unreached(part string) {
	l.Helper()
	l.expect(len(outside.saw(part)) == 0, "the world saw %q", outside.saw(part))
}

func (o outcome) expect(holds bool, want string) outcome {
	o.Helper()
	if !holds {
		o.Fatalf("%q: want %s\nexit status %d\nstdout: %.3000s\nstderr: %.3000s", o.args, want, o.code, o.stdout, o.stderr)
	}
	return o
}

func (o outcome) exits(code int) outcome {
	o.Helper()
	return o.expect(o.code == code, fmt.Sprint("exit status ", code))
}

func (o outcome) succeeds() outcome {
	o.Helper()
	return o.exits(0)
}

// fails means that the command ran, and failed by itself.
func (o outcome) fails() outcome {
	o.Helper()
	return o.expect(o.code > 0 && o.code < 125, "the command to fail")
}

func (o outcome) gives(stdout string) outcome {
	o.Helper()
	return o.expect(o.stdout == stdout, fmt.Sprintf("%q as all of stdout", stdout))
}

func (o outcome) prints(parts ...string) outcome {
	o.Helper()
	return o.expect(holdsAll(o.stdout, parts), fmt.Sprintf("%q on stdout", parts))
}

func (o outcome) says(parts ...string) outcome {
	o.Helper()
	return o.expect(holdsAll(o.stderr, parts), fmt.Sprintf("%q on stderr", parts))
}

func (o outcome) omits(part string) outcome {
	o.Helper()
	return o.expect(!strings.Contains(o.stdout+o.stderr, part), fmt.Sprintf("no %q", part))
}

func holdsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

func decoded[T any](o outcome) (value T) {
	o.Helper()
	o.expect(json.Unmarshal([]byte(o.stdout), &value) == nil, "JSON")
	return value
}
