package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/pgtest"
	"github.com/openshell/openshell/internal/supervisor"
)

type finding struct {
	Name, Detail, Remedy string
	OK                   bool
}

type doctorsReport struct {
	OK                  bool
	Checks, Protections []finding
}

func (l *lab) missingProtections() []finding {
	l.Helper()
	report := decoded[doctorsReport](l.call("doctor", "-o", "json").succeeds())
	return slices.DeleteFunc(report.Protections, func(f finding) bool { return f.OK })
}

func TestDoctorWorksWithAndWithoutADaemon(t *testing.T) {
	l := newBareLab(t)
	alone := l.with("TMPDIR="+l.directory).call("doctor").succeeds().prints("Linux", "abstract Unix sockets").stdout
	// Its folder holds the pins, which are unmounted after its cgroup has gone.
	l.expect(len(must(os.ReadDir(l.directory))) == 0, "doctor left its folder behind")
	l.as(bob).call("doctor").exits(1).prints("FAILED", "fix: sudo openshell doctor")
	_, protections, _ := strings.Cut(alone, "PROTECTION")
	l.up().as(bob).call("doctor").succeeds().prints(protections)
	for _, missing := range l.missingProtections() {
		l.expect(mayLack(missing.Name) && missing.Remedy != "", "this kernel lacks %+v", missing)
	}
}

const pathSockets, abstractSockets = "Unix sockets with a path", "abstract Unix sockets"

// mayLack reports whether this kernel has no way to a protection. Every kernel that the tests run on has a way to most.
func mayLack(protection string) bool {
	parameters := string(must(os.ReadFile("/proc/cmdline")))
	hasNoBPFModule := regexp.MustCompile(`\blsm=`).MatchString(parameters) && !regexp.MustCompile(`\blsm=\S*bpf`).MatchString(parameters)
	switch landlock := supervisor.LandlockVersion(); protection {
	case "truncation":
		return landlock < supervisor.LandlockTruncate
	case pathSockets:
		return hasNoBPFModule && landlock < supervisor.LandlockSockets
	case abstractSockets:
		const landlockOfLinux67 = 4
		return hasNoBPFModule && landlock < landlockOfLinux67
	}
	return false
}

// socketRefusals are the errors that a run may get from a socket of the host.
func socketRefusals() []string {
	if mayLack(pathSockets) { // a mount covers it
		return []string{"EACCES", "EPERM", "ECONNREFUSED"}
	}
	return []string{"EACCES", "EPERM"}
}

const systemFolders = "/usr, /etc, /proc, /dev/urandom"

func TestFilesystemPolicyIsEnforced(t *testing.T) {
	l := newLab(t)
	secret, manual, note := l.file("private/key", "secret"), l.file("docs/manual", "manual"), l.file("work/note", "note")
	l.setPolicy(fmt.Sprintf("filesystem_policy: {include_workdir: true, read_only: [%s, %s/docs, /missing], read_write: [/dev/null]}\n", systemFolders, l.directory))
	p := l.in("work").probe()
	p.awaitNotice("/missing in filesystem_policy")
	p.gets(fmt.Sprintf("open(%q).read() + open(%q).read()", manual, note), "manualnote")
	p.gets("os.mkdir('sub'); os.rename('note', 'sub/note'); open('/dev/null', 'w')", "ok")
	p.gets(fmt.Sprintf("os.symlink(%q, 'link')", secret), "ok")
	for _, attempt := range []string{"open('link')", "open('../private/key')", "os.listdir('..')", "open('../docs/manual', 'w')", "os.remove('../docs/manual')", "open('../new', 'w')"} {
		p.gets(attempt, "EACCES")
	}
	p.gets("os.link('../private/key', 'stolen')", "EXDEV", "EACCES")
	if supervisor.LandlockVersion() >= supervisor.LandlockTruncate {
		p.gets("os.truncate('../docs/manual', 0)", "EACCES")
	} else {
		p.awaitNotice("on this kernel", "truncated")
	}
	l.in("work").run(l.copyOf(bash, "private/shell")).exits(126).says("filesystem_policy")
}

// confinedTo gives Bob a folder "work" with some files, and a policy. Paths in the lists are relative to that folder.
func (l *lab) confinedTo(readOnly, readWrite []string, files ...string) *lab {
	l.Helper()
	work := l.in("work").as(bob)
	for _, name := range files {
		work.file(name, "original")
	}
	setUp("chown", "-R", fmt.Sprint(bob), work.directory)
	whole := func(names []string) (list string) {
		for _, name := range names {
			list += ", " + filepath.Join(work.directory, name)
		}
		return list
	}
	l.setPolicy(fmt.Sprintf("filesystem_policy: {include_workdir: true, read_only: [%s%s], read_write: [/dev/null%s]}\n",
		systemFolders, whole(readOnly), whole(readWrite)))
	return work
}

func TestAListedPathIsNotFollowedThroughALinkThatARunHasMade(t *testing.T) {
	l := newLab(t)
	secret := l.file("private/sub/key", "secret")
	work := l.confinedTo([]string{"docs"}, []string{"cache", "out/sub"}, "cache/a", "out/sub/a")
	work.shell("rm -r cache out; for name in cache out docs; do ln -s ../private $name; done").succeeds()
	work.run("cat", secret).fails().gives("").says("work/cache\" is a symbolic link", "work/out\" is", "work/docs\" is")
}

func TestReadOnlyHoldsInsideAWritableFolder(t *testing.T) {
	work := newLab(t).confinedTo([]string{"README", "a/b/vendor"}, []string{"a/b/vendor/cache"}, "README", "a/b/vendor/lib", "a/b/vendor/cache/x")
	p := work.probe()
	p.gets("[open(name, 'w').close() for name in ('new', 'a/new', 'a/b/new', 'a/b/vendor/cache/new')]; os.rename('new', 'moved')", "ok")
	for _, attempt := range []string{
		"open('README', 'w')", "os.remove('README')", "os.rename('moved', 'README')", "os.link('README', 'alias')", "os.chmod('README', 0)",
		"open('a/b/vendor/lib', 'a')", "open('a/b/vendor/new', 'w')", "os.rename('a/b/vendor', 'a/b/old')", "os.rename('a', 'old')",
	} {
		p.gets(attempt, "EROFS", "EBUSY", "EXDEV")
	}
	p.gets("open('README').read() + open('a/b/vendor/lib').read()", "originaloriginal")
	p.end().omits("in filesystem_policy")
	work.exec("/usr/bin/touch", "README").succeeds()
}

func TestAWritableFolderThatIsMissingIsMade(t *testing.T) {
	l := newLab(t)
	work := l.confinedTo(nil, []string{"../.cache/tool", "../../../../sandbox"})
	work.shell("echo kept > ../.cache/tool/entry; stat -c %u ../.cache; touch ../.cache/other").fails().gives(fmt.Sprintln(bob)).
		says("/sandbox in filesystem_policy: no such file")
	work.as(0).run("cat", "../.cache/tool/entry").gives("kept\n").says("/sandbox in filesystem_policy: no such file")
}

func TestAHardRequirementRefusesToStart(t *testing.T) {
	l := newLab(t)
	const strict = "landlock: {compatibility: hard_requirement}\nfilesystem_policy: {read_only: [%s]}\n"
	l.setPolicy(fmt.Sprintf(strict, systemFolders+", /missing"))
	l.run("echo", "ran").exits(125).gives("").says("hard_requirement")
	l.setPolicy(fmt.Sprintf(strict, systemFolders))
	if supervisor.LandlockVersion() < supervisor.LandlockTruncate {
		l.run("echo", "ran").exits(125).gives("").says("hard_requirement", "truncated")
	} else {
		l.run("echo", "ran").gives("ran\n")
	}
}

// upWithout starts a daemon to which the kernel seems to lack some system calls.
func (l *lab) upWithout(filters ...[]string) outcome {
	l.Helper()
	line := append(slices.Concat(filters...), daemonProgram, "up", "--detach")
	return l.exec(line[0], line[1:]...)
}

// Such a kernel does not know the question about errata.
func withoutLandlockErrata() []string {
	return refusing(fmt.Sprint(unix.SYS_LANDLOCK_CREATE_RULESET, ":", unix.LANDLOCK_CREATE_RULESET_ERRATA), unix.EINVAL)
}

func TestRunsWorkWhereLandlockLacksItsErrata(t *testing.T) {
	l := newBareLab(t)
	l.upWithout(withoutLandlockErrata()).succeeds()
	l.hostProbe().gets("server = create_server(os.path.abspath('socket'), family=AF_UNIX)", "ok")
	l.probe().gets("unix('socket')", "EACCES", "EPERM", "ECONNREFUSED")
	l.probe("--allow-socket", "socket").gets("unix('socket')", "ok")
	// With no BPF security module, the guard on sockets now has gaps. hard_requirement is not about those.
	secret := l.file("secret", "secret")
	policy := fmt.Sprintf("filesystem_policy: {read_only: [%s]}\n", systemFolders)
	if supervisor.LandlockVersion() >= supervisor.LandlockTruncate {
		policy += "landlock: {compatibility: hard_requirement}\n"
	}
	l.setPolicy(policy)
	l.run("cat", secret).fails().says("Permission denied")
}

func TestDoctorAndUpGoByFeatures(t *testing.T) {
	l := newBareLab(t)
	l.exec("/usr/bin/setarch", "--uname-2.6", program, "doctor").succeeds().prints("Linux 2.6")
	lacking := refusing(fmt.Sprint(unix.SYS_MOUNT_SETATTR), unix.ENOSYS)
	l.exec(lacking[0], append(lacking[1:], program, "doctor")...).exits(1).prints("FAILED", "mount_setattr")
	l.upWithout(lacking).fails().says("mount_setattr")
}

func TestTheHostsUnixSocketsAreOutOfReach(t *testing.T) {
	l := newLab(t)
	host := l.hostProbe()
	host.gets("def serve(path, kind=SOCK_STREAM): s = socket(AF_UNIX, kind); s.bind(path); outcome(s.listen); return s", "ok")
	host.gets(`early = [serve('stream'), serve('other'), serve('\0abstract'), serve('letters', SOCK_DGRAM), serve('\0letters', SOCK_DGRAM)]`, "ok")
	p := l.probe()
	p.awaitNotice("Unix sockets are hidden", "--allow-socket")
	host.gets("late = serve('late')", "ok")
	attempts := []string{"unix('stream')", "unix('letters', SOCK_DGRAM)", "socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', 'letters') and None"}
	if !mayLack(pathSockets) {
		attempts = append(attempts, "unix('late')")
	}
	if !mayLack(abstractSockets) {
		attempts = append(attempts, `unix('\0abstract')`, `socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', '\0letters') and None`)
	}
	refused := socketRefusals()
	for _, attempt := range attempts {
		host.gets("_ = "+attempt, "ok")
		p.gets(attempt, refused...)
	}
	p.gets(`own = [create_server(path, family=AF_UNIX) for path in ('own', '\0own')]; unix('own'); unix('\0own')`, "ok")

	l.run("--allow-socket", "stream", "--", "true").succeeds()
	p = l.probe()
	p.awaitNotice("may reach " + l.directory + "/stream")
	p.gets("unix('stream')", "ok")
	p.gets("unix('other')", refused...)
	host.gets("os.rename('stream', 'kept'); os.symlink('other', 'stream')", "ok")
	p = l.probe()
	p.awaitNotice("stays hidden", "symbolic link")
	p.gets("unix('stream')", refused...)
	check(os.Rename(l.directory+"/kept", l.directory+"/stream"))
	l.probe("--forget-sockets").gets("unix('stream')", refused...)
	l.run("--allow-socket", "/etc/passwd", "--", "true").exits(125).says("not a socket")
}

func TestPsqlWorksOverASocketThatIsLetThrough(t *testing.T) {
	l := newLab(t)
	url := pgtest.Start(t)
	folder := strings.ReplaceAll(strings.Split(strings.Split(url, "host=")[1], "&")[0], "%2F", "/")
	query := []string{"--", "psql", "-Atc", "select 6 * 7", url}
	l.run(append([]string{"--user", "nobody"}, query...)...).fails().says("Unix sockets are hidden")
	l.run(append([]string{"--user", "nobody", "--allow-socket", folder + "/.s.PGSQL.5432"}, query...)...).gives("42\n")
}

func TestGitOverSSHWorksWithTheAgent(t *testing.T) {
	l := newLab(t)
	l = l.with("SSH_AUTH_SOCK="+l.directory+"/agent", "GIT_SSH_COMMAND=ssh -F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null")
	l.exec(bash, "-ec", "mkdir -p /run/sshd; for k in host user; do ssh-keygen -qN '' -t ed25519 -f $k; done; git init -q repo; git -C repo -c user.name=A -c user.email=a@example.com commit -qm first --allow-empty").succeeds()
	l.background(l.command(l.Context(), "/usr/bin/ssh-agent", "-D", "-a", l.directory+"/agent"))
	outside.inside(func() {
		l.background(l.command(l.Context(), "/usr/sbin/sshd", "-D", "-f", "none", "-h", l.directory+"/host", "-o", "StrictModes=no", "-o", "PidFile=none",
			"-o", "AuthorizedKeysFile="+l.directory+"/user.pub"))
	})
	remote := "root@git.example.com:" + l.directory + "/repo"
	l.eventually("the agent and the server", func() bool { return l.exec(bash, "-c", "ssh-add user && git ls-remote "+remote).code == 0 })

	l.run("git", "ls-remote", remote).says("denied git.example.com:22 for /usr/bin/ssh")
	l.approve(l.proposal("git.example.com:22"))
	l.run("--", bash, "-c", "git ls-remote "+remote+" || exit 1").fails().says("publickey", "the ssh agent (--ssh-agent)")
	l.run("--ssh-agent", "--", "git", "clone", remote, "copy").succeeds()
	l.run("git", "ls-remote", remote).prints("HEAD")
}
