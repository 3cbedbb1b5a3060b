package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// withSecrets returns Bob's lab in the project ~/src/shop. His home folder has made-up secrets.
func (l *lab) withSecrets() *lab {
	l.Helper()
	check(os.Chown(l.userHome, bob, bob))
	check(os.Chmod(l.userHome, 0o750))
	person := l.as(bob)
	person.onHost(`cd; mkdir -p src/shop .ssh .aws .config/gh; echo shop > src/shop/README; echo mine > .bashrc
		echo SECRET | tee .ssh/id_ed25519 .aws/credentials .config/gh/hosts.yml; echo known > .ssh/known_hosts; echo theme > .config/gh/config.yml
		printf 'registry=https://npm.example.com/\n//npm.example.com/:_authToken=SECRET\n' > .npmrc`)
	person.directory = l.userHome + "/src/shop"
	return person
}

func (l *lab) onHost(script string) outcome {
	l.Helper()
	return l.exec(bash, "-ec", script).succeeds()
}

// outsideFolder makes a folder that is no project, and is in no home folder and no temporary one.
func (l *lab) outsideFolder() string {
	folder := "/var/lib/" + l.name
	check(os.Mkdir(folder, 0o755))
	check(os.Chown(folder, bob, bob))
	return folder
}

// reading is a probe's line that gives a file's text. The path may start with ~.
func reading(path string) string {
	return fmt.Sprintf("open(os.path.expanduser(%q)).read().strip()", path)
}

func writing(path string) string {
	return fmt.Sprintf("open(os.path.expanduser(%q), 'w').close()", path)
}

func TestSecretsAreHiddenAndWhatIsBesideThemStays(t *testing.T) {
	l := newLab(t).withSecrets()
	elsewhere := l.outsideFolder()
	l.onHost(fmt.Sprintf(`echo SECRET | tee %[1]s/kube %[1]s/netrc ~/notes .env; ln -s %[1]s/netrc ~/.netrc
		mkdir ~/.config/openshell; echo '~/notes' > ~/.config/openshell/secrets.txt`, elsewhere))
	l = l.with("KUBECONFIG=" + elsewhere + "/kube")
	l.run("--hide", ".env", "--", bash, "-c", "cat ~/.ssh/* ~/.aws/* ~/.config/gh/* ~/.netrc ~/notes .env $KUBECONFIG; ls ~/.config/openshell").
		succeeds().gives("known\ntheme\n").omits("denied")
	l.shell("cat ~/.npmrc").prints("registry=https://npm.example.com/\n//npm.example.com/:_authToken=openshell").omits("SECRET")
	l.shell("cat .env; cat ~/.aws/credentials; exit 1").exits(1).gives("").says("denied reading "+l.userHome+"/.aws/credentials for /usr/bin/cat", "rule approve")
	l.run("--fail-on-denial", "--", "cat", l.userHome+"/.npmrc").succeeds()
	l.run("--host-files", "--", "cat", l.userHome+"/.aws/credentials").gives("SECRET\n").says("the host's files as they are")
}

func TestSecretsThatTheHostMakesInMidRunAreHidden(t *testing.T) {
	l := newLab(t).withSecrets()
	p := l.probe()
	l.onHost(`cd; mkdir .kube .docker; echo SECRET | tee .kube/config .docker/config.json .ssh/new .pgpass new; mv new .config/gh/hosts.yml; echo plain > plain`)
	for _, name := range []string{".kube/config", ".docker/config.json", ".ssh/new", ".pgpass"} {
		p.gets(reading("~/"+name), "ENOENT")
	}
	p.gets(reading("~/.config/gh/hosts.yml"), "")
	p.gets(reading("~/plain"), "plain")

	// A second run shares the first one's overlay, whose mask did not have this path.
	p.gets(reading("~/.config/gh/config.yml"), "theme")
	p.gets("held = os.open(os.path.expanduser('~/.config/gh/config.yml'), os.O_RDONLY)", "ok")
	l.run("--hide", "~/.config/gh/config.yml", "--", bash, "-c", "cat ~/.config/gh/* ~/.kube/config ~/.ssh/new; ls ~/.kube").gives("config\n")
	p.gets(reading("~/.kube/config"), "")
}

func TestSecretsAreHiddenUnderEveryPathThatAMountGivesThem(t *testing.T) {
	l := newLab(t).withSecrets()
	again := *l
	again.directory = l.outsideFolder()
	home, keys := again.mount(l.userHome, "home", "", unix.MS_BIND), l.mount(l.userHome+"/.ssh", "../../keys", "", unix.MS_BIND)
	data := l.mount(l.home, "../../../"+l.name+"-instance", "", unix.MS_BIND)
	l.shell(fmt.Sprintf("cat %s/{.bashrc,.aws/credentials} %s/*", home, keys)).gives("mine\nknown\n")
	l.as(0).run("ls", data+"/data").succeeds().gives("")
}

func TestARenamedFolderShowsNoSecretToTheNextRun(t *testing.T) {
	l := newLab(t).withSecrets()
	l.onHost("mkdir deploy; echo SECRET > deploy/.env")
	l.run("--hide", "deploy/.env", "--", bash, "-c", "mv deploy moved").fails()
	l.shell("mv ~/.config ~/config && mv ~/.aws ~/aws && mv ~/src ~/source").succeeds()
	l.shell("grep -r SECRET ~; cat ~/config/gh/config.yml README").gives("theme\nshop\n")
	l.shell("mv ~/src ~/old; ln -s /etc ~/src").succeeds()
	l.run("true").exits(125).says("an earlier run has replaced " + l.directory)
}

func TestOnlyTheProjectIsTheHosts(t *testing.T) {
	l := newLab(t).withSecrets()
	elsewhere := l.outsideFolder()
	l.shell(`echo new > made; echo planted >> ~/.bashrc; mkdir -p ~/.cache/tool; echo kept > ~/.cache/tool/entry
		echo own | tee /dev/shm/own /run/user/$UID/own /var/tmp/$$; ! touch `+elsewhere+"/new").succeeds().
		says("private copy", l.userHome+"/.bashrc", "files take", "denied writing "+elsewhere+" for /usr/bin/touch").omits(".cache")
	l.onHost("cat made ~/.bashrc; ! ls ~/.cache /dev/shm/own " + elsewhere + "/new").gives("new\nmine\n")
	l.shell("cat ~/.cache/tool/entry ~/.bashrc; ls /dev/shm /run/user/$UID | grep own").gives("kept\nmine\nplanted\n").omits("private copy")
	l.beside().shell("cat ~/.bashrc").gives("mine\n")
	l.with("TMPDIR=" + elsewhere).shell("mktemp").succeeds().prints(elsewhere)
	l.onHost("ls -A " + elsewhere).gives("")
	l.shell("echo 500 > /proc/self/oom_score_adj && echo renamed > /proc/$$/comm").succeeds().omits("denied")
	// The system would have refused this anyway.
	l.shell("touch /usr/new").fails().omits("denied")

	l.onHost("echo later > ~/.profile.new; mv ~/.profile.new ~/.profile")
	l.shell("cat ~/.profile").gives("later\n")
	home := *l
	home.directory = l.userHome
	home.shell("echo new > in-home").succeeds().says("cannot be a project", l.userHome+"/in-home")
}

func TestRunsAtOnceShareThePrivateCopy(t *testing.T) {
	l := newBareLab(t).up().withSecrets()
	first, second := l.probe(), l.probe()
	second.gets(reading("~/note"), "ENOENT")
	first.gets("print('one', file=open(os.path.expanduser('~/note'), 'w'), flush=True)", "ok")
	second.gets(reading("~/note"), "one")

	l.as(0).signalDaemon(syscall.SIGKILL)
	first.gets(reading("~/.aws/credentials"), "")
	l.as(0).up()
	l.shell("echo two > ~/note").succeeds()
	first.gets(reading("~/note"), "two")
	first.gets(reading("~/.ssh/id_ed25519"), "")
	l.approve(l.proposal("file read " + l.userHome + "/.ssh/id_ed25519"))
	first.gets(reading("~/.ssh/id_ed25519"), "SECRET")
}

func TestAGrantForAFileIsLiveAndSoIsItsRevoke(t *testing.T) {
	l := newLab(t).withSecrets()
	elsewhere := l.outsideFolder()
	p := l.probe()
	p.gets(reading("~/.aws/credentials"), "")
	p.gets(writing(elsewhere+"/new"), "EROFS")
	secret, folder := l.proposal("file read "+l.userHome+"/.aws/credentials "+python), l.proposal("file write "+elsewhere+" "+python)
	l.call("rule", "approve-all", l.name, "--include-security-flagged")
	p.gets(reading("~/.aws/credentials"), "")

	l.approve(secret)
	l.approve(folder)
	p.gets(reading("~/.aws/credentials"), "SECRET")
	p.gets(writing("~/.aws/credentials"), "EROFS")
	p.gets(writing(elsewhere+"/new"), "ok")
	l.onHost("ls " + elsewhere + "/new; echo RENEWED > ~/.aws/new; mv ~/.aws/new ~/.aws/credentials")
	l.eventually("the renewed file", func() bool { return p.try("%s", reading("~/.aws/credentials")) == "RENEWED" })
	l.shell("cat ~/.aws/credentials").gives("RENEWED\n")

	p.gets(fmt.Sprintf("os.chdir(%q)", elsewhere), "ok")
	l.reject(secret)
	l.reject(folder)
	p.gets(reading("~/.aws/credentials"), "")
	p.gets(writing(elsewhere+"/other"), "EROFS")
	p.gets(writing("other"), "EROFS")

	began := time.Now()
	l.approve(secret, "--for", "2s")
	shown := p.try("%s", reading("~/.aws/credentials"))
	l.expect(shown == "RENEWED" || time.Since(began) > 2*time.Second, "the file has %q", shown) // an emulated machine may be that slow
	l.eventually("the grant's end", func() bool { return p.try("%s", reading("~/.aws/credentials")) == "" })
}

func TestLearningOpensNoFile(t *testing.T) {
	l := newLab(t).withSecrets()
	elsewhere := l.outsideFolder()
	l.run("--learn", "--", bash, "-c", "cat ~/.aws/credentials; touch "+elsewhere+"/new").fails().gives("")
	l.proposal("pending file read")
	l.proposal("pending file write")
}

func TestFlagsShareAPathAndTheSandboxRemembersIt(t *testing.T) {
	l := newLab(t).withSecrets()
	l.run("--write", "~/.config", "--write", "~/out/new", "--read", "~/.ssh", "--", "true").succeeds().says("made as a folder").omits("private copy")
	l.shell("echo real | tee ~/.config/file ~/out/new/file > /dev/null; cat ~/.ssh/id_ed25519 ~/.config/gh/hosts.yml; ! mv ~/.config/gh ~/.config/moved").
		succeeds().gives("SECRET\n")
	l.onHost("cat ~/.config/file ~/out/new/file").gives("real\nreal\n")
	l.call("policy", "export", l.name).prints("~/.config", "~/.ssh")

	policy := l.file("openshell.yaml", "version: 1\n")
	l.run("--locked", "--policy", policy, "--", "cat", l.userHome+"/.ssh/id_ed25519").gives("")
	l.run("--locked", "--policy", policy, "--read", "~/.aws", "--", "cat", l.userHome+"/.aws/credentials").gives("SECRET\n")
	l.shell("cat ~/.aws/credentials; ln -s ~/.aws cache").gives("")
	l.run("--write", "cache", "--", "true").exits(125).says("symbolic link")
	l.run("--read", "/missing", "--", "true").exits(125).says("--read", "no such file")
	l.run("--write", l.home, "--", "ls", l.home+"/data").gives("")
}

func TestAPolicyFileOpensNothingUntilItIsConfirmed(t *testing.T) {
	l := newLab(t).withSecrets()
	l.onHost("echo SECRET > .env; mkdir ~/out")
	policy := l.file("openshell.yaml", "version: 1\nfiles: {read: [~/.aws/credentials], write: [~/out], hide: [.env]}\n")
	const attempt = "cat ~/.aws/credentials .env; touch ~/out/file"
	for _, flags := range [][]string{{"--policy", policy}, {"--locked", "--policy", policy}} {
		l.run(append(flags, "--", bash, "-c", attempt)...).gives("").says("the policy opens "+l.userHome+"/out", "policy trust")
	}
	l.onHost("! ls ~/out/file")
	l.call("policy", "trust", "--yes", policy).succeeds()
	l.run("--locked", "--policy", policy, "--", bash, "-c", attempt).gives("SECRET\n").omits("the policy opens")
	l.onHost("ls ~/out/file")
}

func TestSecretsAreHiddenUnderAFilesystemPolicy(t *testing.T) {
	l := newLab(t).withSecrets()
	elsewhere := l.outsideFolder()
	l.onHost("git init -q; mkdir sub; echo text > " + elsewhere + "/text")
	l.setPolicy("filesystem_policy: {include_workdir: true, read_only: [~/.aws], read_write: ['~', /dev/null]}\n")
	p := l.in("sub").probe()
	p.awaitNotice("the policy opens " + l.userHome + "/.aws")
	p.gets(reading("~/.aws/credentials")+" + "+reading("~/.ssh/id_ed25519")+" + "+reading("~/.ssh/known_hosts"), "known")
	p.gets(writing("../made"), "ok")
	p.gets(writing("../.git/hooks/pre-commit"), "EROFS")
	p.gets("os.rename(os.path.expanduser('~/.config'), os.path.expanduser('~/moved'))", "EBUSY")
	p.gets(reading(elsewhere+"/text"), "EACCES")

	l.approve(l.proposal("file read " + elsewhere + "/text"))
	l.approve(l.proposal("file read " + l.userHome + "/.ssh/id_ed25519"))
	p.gets(reading("~/.ssh/id_ed25519"), "")
	l.shell("cat ~/.ssh/id_ed25519 " + elsewhere + "/text").gives("SECRET\ntext\n")

	l.setPolicy("filesystem_policy: {include_workdir: true}\n")
	l.directory = l.userHome
	l.run("cat", ".bashrc").fails().says("include_workdir is left out")
}

func TestMountsBelowTheHomeFolderStayVisible(t *testing.T) {
	l := newLab(t).withSecrets()
	home := *l
	home.directory = l.userHome
	disk, frozen := home.mount("disk", "data/disk", "tmpfs", 0), home.mount("frozen", "frozen", "tmpfs", 0)
	l.onHost("echo host | tee ~/data/disk/file ~/frozen/file")
	check(unix.Mount("", frozen, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	p := l.probe()
	p.gets(reading(disk+"/file")+" + "+reading(frozen+"/file"), "hosthost")
	p.gets(writing(disk+"/file"), "ok")
	p.gets(writing(frozen+"/file"), "EROFS")
	l.onHost("cat ~/data/disk/file").gives("host\n")

	later := home.mount("later", "later", "tmpfs", 0)
	l.onHost("echo host > ~/later/file")
	l.eventually("the later mount", func() bool { return p.try("%s", reading(later+"/file")) == "host" })
	p.gets(writing(later+"/file"), "EROFS")
}

func TestAHomeThatOverlayfsRefusesIsLeftOut(t *testing.T) {
	l := newLab(t).withSecrets()
	// The kernel stacks file systems only two deep.
	for _, layer := range []string{"one", "two"} {
		folder := l.outsideFolderFor(layer)
		options := fmt.Sprintf("lowerdir=%s,upperdir=%[2]s/upper,workdir=%[2]s/work", l.userHome, folder)
		check(unix.Mount("stack", l.userHome, "overlay", 0, options))
		l.Cleanup(func() { check(unix.Unmount(l.userHome, unix.MNT_DETACH)) })
	}
	l.shell("cat README ~/.bashrc ~/.aws/credentials; echo kept > ~/note; ls -A ~ | grep -c kube").gives("shop\n0\n").says("overlayfs cannot use", "--read")
	l.run("--read", "~/.bashrc", "--", bash, "-c", "cat ~/.bashrc ~/note").gives("mine\nkept\n")
	missing := fmt.Sprint(l.missingProtections())
	l.expect(strings.Contains(missing, "overlayfs cannot use"), "doctor misses only %s", missing)
}

func TestADataFolderInAnOverlayKeepsTheCopyInMemory(t *testing.T) {
	l := newBareLab(t).withSecrets()
	folder := l.outsideFolderFor("layers")
	check(os.Mkdir(l.home, 0o755))
	check(unix.Mount("container", l.home, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%[2]s/upper,workdir=%[2]s/work", l.home, folder)))
	l.Cleanup(func() {
		l.as(0).call("down").succeeds()
		check(unix.Unmount(l.home, unix.MNT_DETACH))
	})
	l.as(0).up()
	l.shell("echo kept > ~/note").succeeds().says("in memory until", l.userHome+"/note")
	l.as(0).call("down").succeeds()
	l.as(0).up()
	l.shell("cat ~/note").gives("kept\n")
	l.call("files", "take", l.name, "--path", l.userHome+"/note").succeeds()
	l.onHost("cat ~/note").gives("kept\n")
}

// outsideFolderFor returns one with an upper and a work folder for an overlay of Bob's.
func (l *lab) outsideFolderFor(name string) string {
	named := *l
	named.name += name
	folder := named.outsideFolder()
	l.onHost("mkdir " + folder + "/{upper,work}")
	return folder
}

func TestAFileThatIsGivenAsInputCannotBeChanged(t *testing.T) {
	l := newLab(t).withSecrets()
	l.onHost(`printf 'one\ntwo\nthree\n' > ~/input
		{ read -r; openshell run -q --name ` + l.name + ` -- bash -c 'read -r line; echo $line; ! echo planted > /proc/self/fd/0'; cat; } < ~/input
		cat ~/input`).gives("two\nthree\none\ntwo\nthree\n")
}

func TestAHostsPostgresFolderIsReadOnly(t *testing.T) {
	l := newLab(t).withSecrets()
	server := l.background(l.command(l.Context(), "/usr/bin/sleep", "600"))
	l.onHost(fmt.Sprintf("mkdir live dead; echo %d > live/postmaster.pid; echo 4194303 > dead/postmaster.pid", server.Process.Pid))
	l.shell("rm dead/postmaster.pid && ! rm live/postmaster.pid && ! mv live moved").succeeds().says("Postgres")
}

func TestGpgInARunLeavesTheHostsAgentAlone(t *testing.T) {
	l := newLab(t).withSecrets()
	const makeKey = "gpg -q --batch --passphrase '' --quick-generate-key %s@example.com ed25519 2>/dev/null; "
	const agentPID = "gpg-connect-agent --no-autostart 'getinfo pid' /bye"
	l.Cleanup(func() { l.exec("/usr/bin/gpgconf", "--kill", "gpg-agent") })
	before := l.onHost(fmt.Sprintf(makeKey, "host") + agentPID).prints("OK").stdout
	l.shell(fmt.Sprintf(makeKey, "inside") + "gpg -u inside@ --sign README && ! gpg -u host@ -o host.gpg --sign README; done=$?; gpgconf --kill gpg-agent; exit $done").succeeds()
	l.onHost("gpg -u host@ --yes -o host.gpg --sign README; " + agentPID).gives(before)
}

func TestAHiddenSystemFileDoesNotShowThroughTheRunsOwnCopyOfIt(t *testing.T) {
	l := newBareLab(t).up()
	l.changeSystemFile("/etc/nsswitch.conf", "passwd: files\n# made-up-secret\n")
	const show = "cat /etc/nsswitch.conf /run/openshell/nsswitch.conf"
	l.shell(show).prints("made-up-secret")
	l.run("--hide", "/etc/nsswitch.conf", "--", bash, "-c", show).prints("hosts: files dns").omits("made-up-secret")
}
