package e2e

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/instance"
)

func (l *lab) cgroup() cgroup.Group {
	return must(cgroup.Root()).Child(must(instance.At(l.home)).Cgroup())
}

// runIDs leaves out the agent's spare, which has no record.
func (l *lab) runIDs() (ids []string) {
	for _, record := range must(filepath.Glob(l.home + "/run/runs/*/record")) {
		ids = append(ids, filepath.Base(filepath.Dir(record)))
	}
	return ids
}

func (l *lab) awaitNoRuns() {
	l.Helper()
	l.eventually("all cgroups to go but the spare's", func() bool {
		ids := slices.Concat(l.cgroup().Child("runs").Children(), l.cgroup().Child("supervisors").Children())
		return len(ids) == 0 || (len(slices.Compact(ids)) == 1 && !slices.Contains(l.runIDs(), ids[0]))
	})
}

func TestRunPassesOnStreamsAndStatus(t *testing.T) {
	l := newLab(t)
	cmd := l.command(l.Context(), program, "run", "--quiet", bash, "-c", `cat; echo "$0" >&2; exit 9`, "--name")
	cmd.Stdin = strings.NewReader("typed\x00\xff")
	done := l.finish(cmd).exits(9).gives("typed\x00\xff")
	l.expect(done.stderr == "--name\n", "stderr is %q", done.stderr)
	l.run("no-such-program").exits(127).says("no-such-program")
	l.run("/etc/passwd").exits(126)
	l.call("run").exits(125).says("a command is required")
	l.run("--name", "a/b", "--", "true").exits(125).says("a/b")
	l.run("--quiet", "--", curl, "-s", "https://a.example.com").fails().omits("openshell:")
	l.proposal("a.example.com")
}

func TestRunKeepsTheCallersSurroundings(t *testing.T) {
	l := newLab(t).with("KEPT=a b", "HTTP_PROXY=http://proxy.example.com", "all_proxy=socks5://proxy.example.com").in("sub dir")
	const show = `echo "$KEPT|$SET|$PWD|$(umask)|$(ulimit -Sn)|$(ulimit -Hc)|$all_proxy|$OPENSHELL_SANDBOX"`
	l.as(bob).exec(bash, "-c", `umask 027; ulimit -Sn 333; ulimit -c 0; openshell run --env SET=c=d -- bash -c "$0"; true`, show).
		gives("a b|c=d|" + l.directory + "|0027|333|0||1\n")
	l.run("env").prints("HTTP_PROXY=http://127.0.0.1:", "https_proxy=http://127.0.0.1:", "NO_PROXY=127.0.0.1,localhost,::1\n").omits("NODE_USE_ENV_PROXY").omits("ALL_PROXY")
	l.run("--transparent", "--", "env").omits("PROXY")
}

func TestRunPassesOnSignals(t *testing.T) {
	// Under nohup, the run would inherit an ignored signal, and rightly leave it so.
	_, restore := signal.NotifyContext(t.Context(), syscall.SIGHUP, syscall.SIGINT)
	p := newLab(t).probe()
	restore()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGUSR1} {
		p.gets(fmt.Sprintf("_ = signal.pthread_sigmask(signal.SIG_BLOCK, [%d])", signal), "ok")
		check(p.cmd.Process.Signal(signal))
		p.gets(fmt.Sprintf("int(signal.sigwait([%d]))", signal), fmt.Sprint(int(signal)))
	}
}

func TestNothingOutlivesARun(t *testing.T) {
	l := newBareLab(t).up()
	l.shell("setsid sleep 1000 & (sleep 1000 &); exit 0").succeeds() // would hang on the pipes if they lived
	l.awaitNoRuns()
	p := l.probe()
	p.gets("child = subprocess.Popen(['setsid', 'sleep', '1000'])", "ok")
	l.expect(len(l.runIDs()) == 1, "the runs are %q", l.runIDs())
	l.expect(len(l.cgroup().Child("runs").Child(l.runIDs()[0]).Processes()) > 1, "the run has no cgroup")
	check(p.cmd.Process.Kill())
	l.awaitNoRuns()

	p = l.probe()
	l.call("sandbox", "delete", l.name).succeeds()
	l.awaitNoRuns()
	p.end().exits(125).says("ended from outside")
	l.run("true").succeeds()
}

func TestTwoRunsStartOneDaemon(t *testing.T) {
	l := newBareLab(t)
	outcomes := make([]outcome, 4)
	var runs sync.WaitGroup
	for i := range outcomes {
		runs.Go(func() { outcomes[i] = l.run("true") })
	}
	runs.Wait()
	started := 0
	for _, o := range outcomes {
		started += strings.Count(o.succeeds().stderr, "started the daemon")
	}
	l.expect(started == 1, "%d runs started a daemon", started)
}

func TestUnderSudoTheCommandIsTheUsers(t *testing.T) {
	l := newBareLab(t).as(alice).with("API_REGION=north")
	l.run("true").exits(125).says("only root can start one", "sudo openshell up --detach")
	replaceFile(filepath.Join(l.in("../alice/.config/openshell").directory, "policy.yaml"), policyText(allow("host: a.example.com, port: 80", curl)))
	defer os.RemoveAll(scratch + "/alice/.config")
	const show = `echo "$(id -un) $HOME $API_REGION"`
	l.exec("/usr/bin/sudo", "openshell", "run", "--home", l.home, "--", "sh", "-c", show).
		gives("alice "+scratch+"/alice \n").says("needs no sudo", "also has the rules of")
	l.call("policy", "export").prints("a.example.com")
	l.call("run", "--", "sh", "-c", show).gives("alice " + l.userHome + " north\n")

	l.as(bob).run("id", "-un").gives("bob\n")
	l.as(eve).run("true").exits(125).says("eve may not use this daemon")
	l.as(eve).call("rule", "get", l.name).exits(1).says("may not use")
	l.as(eve).call("down").exits(1)
}

func TestOnlyRootChoosesTheUser(t *testing.T) {
	l := newLab(t)
	l.setPolicy("process: {run_as_user: '4203', run_as_group: '4202'}\n")
	l.shell("id -u; id -g").gives("4203\n4202\n")
	l.as(bob).run("id", "-u").gives("4202\n").says("counts only for root")
	l.as(bob).run("--user", "root", "--", "true").exits(125).says("only root")
	l.as(bob).with("SUDO_UID=0").run("id", "-u").gives("4202\n")
	l.run("--user", "bob", "--", "id", "-G").gives("4202 4300\n")
	l.run("--user", "4294967295", "--", "true").exits(125)
	l.setPolicy("process: {run_as_user: sandbox}\n")
	l.run("true").exits(125).says(`no user "sandbox"`, "--user")
}

func TestASandboxBelongsToAProject(t *testing.T) {
	l := newBareLab(t).up()
	l.file("code/api/.git/HEAD", "")
	for _, directory := range []string{"code/api", "code/api/src", "Downloads/api"} {
		l.in(directory).call("run", "--", curl, "-s", "https://"+filepath.Base(filepath.Dir(directory))+".example.com")
	}
	sandboxes := decoded[struct{ Sandboxes []struct{ Name string } }](l.call("sandbox", "list", "-o", "json")).Sandboxes
	l.expect(len(sandboxes) == 2 && sandboxes[0].Name == "api" && strings.HasPrefix(sandboxes[1].Name, "api-"), "the sandboxes are %v", sandboxes)
	l.in("code/api/src").call("rule", "get").prints("code.example.com", "api.example.com").omits("downloads")
}

func TestANewBaseKeepsApprovals(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com")
	l.approve(l.proposal())
	b, c := l.file("b.yaml", policyText(allow("host: b.example.com, port: 443", curl))), l.file("c.yaml", policyText(allow("host: c.example.com, port: 443", curl)))
	l.run("--policy", b, "--policy", c, "--", curl, "https://a.example.com", "https://b.example.com", "https://c.example.com").gives("okokok").says("keeps 1 approval")
}
