package e2e

import (
	"os"
	"strings"
	"testing"
)

// newCopyLab is Bob's, whose home folder a script has filled.
func newCopyLab(t *testing.T, onHost string) *lab { return newLab(t).bobAtHome(onHost) }

func (l *lab) bobAtHome(onHost string) *lab {
	l.Helper()
	check(os.Chown(l.userHome, bob, bob))
	check(os.Chown(l.directory, bob, bob))
	l = l.as(bob)
	l.atHome(onHost).succeeds()
	return l
}

// atHome runs a script on the host, and inCopy in the sandbox. Both start in the home folder.
func (l *lab) atHome(script string) outcome {
	l.Helper()
	return l.exec(bash, "-ec", "cd; "+script)
}

func (l *lab) inCopy(script string) outcome {
	l.Helper()
	return l.run(bash, "-ec", "cd; "+script).succeeds()
}

// files calls a command of that name. An argument that starts with ~ is a --path.
func (l *lab) files(command string, args ...string) outcome {
	l.Helper()
	line := []string{"files", command, l.name}
	for _, arg := range args {
		if arg[0] == '~' {
			line = append(line, "--path")
		}
		line = append(line, arg)
	}
	return l.call(line...)
}

type copiedFile struct {
	Path, Change string
	Size         int64
}

func (l *lab) copiedFiles(args ...string) []copiedFile {
	l.Helper()
	return decoded[struct{ Files []copiedFile }](l.files("list", append(args, "-o", "json")...).succeeds()).Files
}

// hasChanges takes each as its action and its path in the home folder.
func (l *lab) hasChanges(want ...string) {
	l.Helper()
	var got []string
	for _, file := range l.copiedFiles() {
		got = append(got, file.Change+" "+strings.TrimPrefix(file.Path, l.userHome+"/"))
	}
	l.expect(strings.Join(got, ", ") == strings.Join(want, ", "), "the changes are %q; want %q", got, want)
}

// describeTree prints all that take must carry over.
const describeTree = `find . -mindepth 1 -printf '%p %y %m %l\n' | LC_ALL=C sort; find . -type f -print0 | LC_ALL=C sort -z | xargs -0r md5sum`

func TestTakeGivesTheHostWhatARunSees(t *testing.T) {
	l := newCopyLab(t, `mkdir -p docs/old a b tree/sub emptied; for f in .bashrc gone opened tool file docs/old/note a/1 b/2 tree/sub/3 emptied/4
		do echo $f > $f; done; ln -s gone link`)
	l.inCopy(`echo more >> .bashrc; rm gone; : >> opened; chmod +x tool; ln -sfn /etc link; rm file; mkdir file; echo x > file/in
		mv docs papers; echo new > papers/old/new; mv a c; mv b a; mv c b; rm -r tree; echo x > tree; rm -r emptied; mkdir emptied empty
		echo same > hard; ln hard hard2`)
	l.hasChanges("changed .bashrc", "deleted a/1", "added a/2", "added b/1", "deleted b/2", "deleted docs/old/note", "deleted emptied/4",
		"added empty", "deleted file", "added file/in", "deleted gone", "added hard", "added hard2", "changed link", "added papers/old/new",
		"added papers/old/note", "changed tool", "deleted tree/sub/3", "added tree")
	l.files("diff").succeeds().prints("@@ -1,1 +1,2 @@\n .bashrc\n+more\n", "-gone\n", "# permissions 0755, were 0644", "a link to /etc").omits("opened")
	before, seen := l.atHome(describeTree).stdout, l.inCopy(describeTree).stdout

	l.files("take").exits(1).says(l.userHome+"/.bashrc", "nothing was taken", "--yes")
	l.atHome(describeTree).gives(before)
	l.files("take", "--yes").succeeds().prints("took 19 changes")
	l.atHome(describeTree).gives(seen)
	l.inCopy(describeTree).gives(seen)
	l.hasChanges()
	l.atHome("for f in .bashrc opened papers/old/new emptied/5 gone; do echo later > $f; done")
	l.inCopy("cat .bashrc opened papers/old/new emptied/5 gone").gives(strings.Repeat("later\n", 5))
}

func TestTakeKeepsWhatTheHostChanged(t *testing.T) {
	l := newCopyLab(t, "mkdir old docs; for f in edited removed calm old/result docs/a; do echo host > $f; done")
	l.inCopy("echo run >> edited; rm -r removed docs; echo run > both; mkdir out; echo run > out/result")
	l.atHome("echo precious | tee -a edited removed both docs/b; mv old out; touch out/more; echo earlier >> calm")
	l.inCopy("sed -i s/run/again/ edited both out/result; sed -i s/host/run/ calm") // each is now a new file
	before := l.atHome(describeTree).stdout
	for _, path := range []string{"edited", "removed", "both", "out/result", "docs"} {
		l.files("take", "~/calm", "~/"+path).exits(1).says("the host has changed "+l.userHome+"/"+path, "--force")
	}
	l.atHome(describeTree).gives(before)
	l.files("list").prints("edited (changed on the host too)")
	l.files("take", "~/calm", "~/docs/a").succeeds()
	l.files("take", "~/edited", "--force").succeeds()
	l.atHome("cat calm edited; ls docs").gives("run\nearlier\nhost\nagain\nb\n")
	l.files("take", "~/typo").exits(1).says("has nothing at")
}

func TestARenamedFolderIsNeverHalfTaken(t *testing.T) {
	l := newCopyLab(t, "mkdir docs; echo precious > docs/note")
	check(os.Mkdir(l.userHome+"/closed", 0o700))
	l.inCopy("mv docs papers; mkdir papers/__pycache__; touch papers/__pycache__/a; mv closed moved")
	l.files("take", "~/closed").exits(1).says("cannot read")
	l.files("drop", "~/closed", "~/moved").succeeds()
	l.files("take", "~/docs").exits(1).says("take that folder too")
	l.files("take", "--yes").exits(1).says("must be taken whole", "__pycache__")
	l.files("drop", "~/papers/__pycache__").succeeds()
	p := l.probe()
	p.gets("1", "1")
	l.files("take", "--yes").exits(1).says("no command is running")
	p.end()
	l.files("take", "~/papers").succeeds()
	l.files("take", "~/docs").succeeds()
	l.hasChanges()
	l.inCopy("ls; cat papers/note").gives("closed\npapers\nprecious\n")
}

func TestFilesKeepsSecrets(t *testing.T) {
	l := newCopyLab(t, `mkdir -p .aws .config/gh; echo SECRET | tee .aws/credentials .config/gh/hosts.yml .netrc notes
		printf 'color=false\n//registry.example.com/:_authToken=SECRET\n' > .npmrc`)
	l.run("--hide", l.userHome+"/notes", "--", bash, "-ec", "cd; echo planted | tee -a .aws/credentials notes .npmrc; : >> .netrc; mv .config moved").succeeds()
	l.files("diff").succeeds().prints("+planted", "hidden from runs").omits("SECRET").omits(".netrc")
	l.files("diff", "-o", "json").succeeds().omits("SECRET")
	before := l.atHome(describeTree).stdout
	for _, path := range []string{"~/.aws", "~/notes", "~/.npmrc", "~/.config", "~/moved"} {
		l.files("take", path).exits(1).says("runs do not see")
	}
	l.atHome(describeTree).gives(before)
	l.files("take", "~/.aws", "--force").succeeds()
	l.atHome("cat .aws/credentials").gives("planted\n")
}

func TestSharesLeaveNoChange(t *testing.T) {
	l := newCopyLab(t, "mkdir .aws out; echo SECRET | tee .aws/credentials .netrc")
	l.run("--read", l.userHome+"/.netrc", "--write", l.userHome+"/.aws", "--write", l.userHome+"/out", "--", bash, "-ec", "cd; cat .netrc; touch out/a .aws/b").succeeds()
	l.hasChanges()
}

func TestHostileFilesInTheCopy(t *testing.T) {
	l := newCopyLab(t, "mkdir target; echo host > target/file; ln -s target link")
	check(os.WriteFile(l.userHome+"/roots", []byte("SECRET"), 0o600))
	l.inCopy(`printf 'a\033[2Jb\n' > $'bad\xff\e[2J\nname'; mkfifo pipe; echo x > setuid; chmod 6755 setuid
		printf end | dd of=sparse bs=1 seek=1T status=none; rm link; mkdir link; echo planted > link/file; mv roots mine
		python3 -c 'import os
for _ in range(3000): os.mkdir("deep"); os.chdir("deep")'`)
	for _, command := range []string{"list", "diff"} {
		l.files(command).succeeds().prints(`bad\xff\x1b[2J\nname`, "FIFO", "too deep", "1.0 TiB").omits("\x1b").omits("SECRET")
	}
	l.files("take", "~/mine").exits(1).says("another user's")
	l.files("take", "~/link/file").exits(1).says("the host has something else at")
	l.files("drop", "~/mine", "~/roots").succeeds()
	l.files("take", "--yes").succeeds().says("left out", "/pipe").omits("\x1b")
	l.atHome("stat -c '%a %s' setuid; tail -c3 sparse; cat target/file link/file; ls -A | grep -ac 'pipe\\|deep\\|openshell' || true; cat bad*").
		gives("755 2\nendhost\nplanted\n0\na\x1b[2Jb\n")
	l.files("drop", "--yes").succeeds()
	l.hasChanges()
}

func TestListFoldsAndTakeLeavesCaches(t *testing.T) {
	l := newCopyLab(t, "")
	l.inCopy("mkdir -p .cache/tool out go/pkg go/bin; touch .cache/tool/{1..600} out/{1..600} go/pkg/{1..20} go/bin/tool")
	l.expect(len(l.copiedFiles()) == 1221, "JSON has %d files", len(l.copiedFiles()))
	table := l.files("list").prints("/.cache/ (600 files)", "/out/ (600 files)", "/go/pkg/ (20 files)", "/go/bin/tool\n")
	table.expect(strings.Count(table.stdout, "\n") == 5, "four lines and a heading")
	l.files("list", "--all").prints("/out/600\n")
	l.call("__complete", "files", "take", l.name, "--path", "~/g").prints("~/go/\n")
	l.files("take", "--yes").succeeds().prints("took 601 changes").says("caches are left out")
	l.atHome("ls -A . go").gives(".:\ngo\nout\n\ngo:\nbin\n")
	l.files("take", "~/.cache/tool/7").succeeds()
	l.inCopy("ls .cache/tool | wc -l; ls go").gives("600\nbin\npkg\n")
}

func TestDrop(t *testing.T) {
	l := newCopyLab(t, "mkdir docs; echo host | tee .bashrc docs/a docs/b")
	l.inCopy("echo planted >> .bashrc; rm -r docs; touch new")
	l.files("drop", "~/docs/a").exits(1).says("as a whole")
	l.files("drop", "~/docs", "~/.bashrc").succeeds().prints("dropped 3 changes")
	l.inCopy("cat .bashrc docs/a").gives("host\nhost\n")
	l.files("drop").exits(1).says("/new", "--yes")
	l.hasChanges("added new")

	s := l.screen()
	s.enter("openshell files drop " + l.name)
	s.await("/new", "[y/N]")
	s.enter("y")
	s.await("dropped 1 change")
	l.inCopy("ls").gives("docs\n")
}

func TestFilesWhileACommandRuns(t *testing.T) {
	l := newCopyLab(t, "")
	p := l.probe()
	write := func(content string) {
		p.gets("os.makedirs('"+l.userHome+"/out', exist_ok=True)", "ok")
		p.gets("open('"+l.userHome+"/out/report', 'w').write('"+content+"')", "1")
	}
	for _, content := range []string{"a", "b"} {
		write(content)
		l.files("take", "~/out/report").succeeds().says("until it ends")
		l.atHome("cat out/report").gives(content)
	}
	l.files("drop", "--yes").exits(1).says("running command")
	p.end().succeeds()
	l.eventually("the file to leave the copy", func() bool { return l.copySize().Files == 0 })
	l.atHome("printf c > out/report")
	l.inCopy("cat out/report").gives("c")
}

func TestANewFolderDoesNotHideTheHostsLaterOne(t *testing.T) {
	l := newCopyLab(t, "")
	l.inCopy("mkdir -p .local/state; touch .local/state/x")
	l.atHome("mkdir -p .local/bin; echo host > .local/bin/tool")
	l.hasChanges("added .local/state/x")
	l.inCopy("cat .local/bin/tool").gives("host\n")
}

func TestACopyIsItsUsers(t *testing.T) {
	root := newLab(t)
	asBob, asAlice := root.bobAtHome(""), root.as(alice)
	asBob.inCopy("echo bob > bobs")
	root.hasChanges()
	root.expect(len(root.copiedFiles("--user", "bob")) == 1, "root does not see Bob's copy")
	asBob.files("list", "--user", "root").exits(1).says("only root")

	sudo := func(args ...string) outcome {
		return asAlice.exec("/usr/bin/sudo", append([]string{program, "--home", root.home}, args...)...)
	}
	closed, result := scratch+"/alice/"+root.name+"-closed", scratch+"/alice/"+root.name
	asAlice.exec("/bin/mkdir", closed).succeeds()
	sudo(root.runArgs("sh", "-c", "echo alice | tee "+result+" "+closed+"/file")...).succeeds()
	check(os.Chown(closed, 0, 0))
	sudo("files", "take", root.name, "--yes").exits(1).says("permission denied").omits("bobs")
	sudo("files", "take", root.name, "--path", result).succeeds()
	root.exec("/usr/bin/stat", "-c", "%U %G", result).gives("alice alice\n")
	root.call("sandbox", "delete", root.name).exits(1).says("private copy of alice, bob")
}

type copySize struct {
	Bytes, Files       int64
	FilesOutsideCaches int64 `json:"files_outside_caches"`
}

func (l *lab) copySize() *copySize {
	l.Helper()
	return decoded[struct {
		Copy *copySize `json:"private_copy"`
	}](l.call("sandbox", "get", l.name, "-o", "json").succeeds()).Copy
}

func (l *lab) copyCount() int { return len(must(os.ReadDir(l.home + "/data/copies"))) }

func TestDeletingASandboxSaysWhatItDiscards(t *testing.T) {
	l := newBareLab(t).up().bobAtHome("touch opened")
	l.inCopy("mkdir .cache; head -c 1M /dev/zero > .cache/big; echo x > report; : >> opened")
	size := l.copySize()
	l.expect(size.Bytes >= 1<<20 && size.Files == 3 && size.FilesOutsideCaches == 2, "the size is %+v", size)
	l.call("sandbox", "get", l.name).prints("Private copy:", "1.0 MiB in 3 files")
	l.call("sandbox", "delete", l.name).exits(1).says(l.userHome+"/report", "nothing was deleted", "--yes").omits("opened")
	l.files("take", "~/report").succeeds()
	l.call("sandbox", "delete", l.name).succeeds().says("discards its private copy: 1.0 MiB")
	l.expect(l.copyCount() == 0, "the copy is still there")

	p := l.probe()
	p.gets("open('/tmp/left', 'w').close()", "ok")
	l.call("sandbox", "delete", l.name, "--yes").succeeds().says("/tmp/left")
	l.eventually("the copy to go", func() bool { return l.copyCount() == 0 })
}

func TestOnlyADeletionRemovesACopy(t *testing.T) {
	l := newBareLab(t).up()
	kept := l.beside()
	l.inCopy("touch file")
	kept.inCopy("touch file")
	l.call("down").succeeds()

	// This database knows neither sandbox. A delete makes its agent look at every copy.
	l.with("OPENSHELL_DATABASE=" + l.directory + "/other.db").up()
	l.call("sandbox", "create", "--name", "another").succeeds()
	l.call("sandbox", "delete", "another").succeeds()
	l.expect(l.copyCount() == 2, "%d copies are left", l.copyCount())
	l.call("down").succeeds()

	gateway := l.serve("gateway")
	l.eventually("the gateway", func() bool { return l.call("sandbox", "list").code == 0 })
	l.expect(l.copySize() == nil, "a size is shown with no agent")
	l.call("sandbox", "delete", l.name).succeeds()
	check(gateway.Process.Signal(os.Interrupt))
	_ = gateway.Wait()
	l.up()
	l.eventually("the copy to go", func() bool { return l.copyCount() == 1 })
	kept.hasChanges("added file")
}
