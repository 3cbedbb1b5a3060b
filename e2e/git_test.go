package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
)

// withRepository makes the lab's directory a checkout of bob's. $PLANT is a program that leaves ~/ran behind.
func (l *lab) withRepository() *lab {
	l.Helper()
	check(os.Chown(l.directory, bob, bob))
	l = l.as(bob).with("PLANT=" + l.userHome + "/plant")
	l.hostShell(`printf '[user]\nname=Dev\nemail=dev@example.com\n[init]\ndefaultBranch=main\n[protocol "file"]\nallow=always\n' > ~/.gitconfig
		printf '#!/bin/sh\ntouch ~/ran\nexit 1\n' > $PLANT; chmod +x $PLANT
		git init -q; echo shop > README; git add .; git commit -qm first; git clone -q . ~/library`)
	return l
}

func (l *lab) hostShell(script string) outcome {
	l.Helper()
	return l.exec(bash, "-ec", script).succeeds()
}

func (l *lab) hostStartsNothing() {
	l.Helper()
	l.hostShell("git status; git commit -q --allow-empty -m host; test ! -e ~/ran")
}

func (p *probe) does(script string) {
	p.Helper()
	p.gets(fmt.Sprintf("__import__('subprocess').call(['bash', '-ec', %q], stdout=2)", script), "0")
}

func (l *lab) awaitUndone() {
	l.Helper()
	l.eventually("the setting is undone", func() bool {
		return !strings.Contains(string(must(os.ReadFile(l.directory+"/.git/config"))), "fsmonitor")
	})
}

func TestEverydayGitWorksInARun(t *testing.T) {
	l := newLab(t).withRepository()
	l.run(bash, "-ec", `echo more >> README; git stash -q; git stash pop -q; git commit -qam second; git rebase -q -x true HEAD~; git gc -q
		echo '/up.git/' > .gitignore; git init -q --bare up.git; git remote add origin $PWD/up.git; git push -qu origin main
		git switch -qc topic --track origin/main; git worktree add -q a; git worktree move a b; git -C b commit -q --allow-empty -m b; git worktree remove b
		git submodule -q add ~/library lib; git -C lib commit -q --allow-empty -m lib; git add .; git commit -qm lib`).succeeds().omits("warning")
	l.hostShell("git status -s; git config branch.topic.remote; git log -1 --format=%s; git -C lib log -1 --format=%s").gives("origin\nlib\nlib\n")
	l.run(bash, "-ec", "git submodule -q deinit -f lib; git submodule -q update --init; git mv lib moved; git commit -qm moved").succeeds().omits("warning")
	l.in("moved").shell("git commit -q --allow-empty -m in && git config user.name Other").succeeds().omits("warning")
	l.hostShell("git worktree add -q ~/second; mkdir ~/empty")
	second, empty := l.in("../"+l.name+"-user/second"), l.in("../"+l.name+"-user/empty")
	second.shell("git commit -q --allow-empty -m second && git remote add more https://git.example.com/shop").succeeds().omits("warning")
	empty.shell("git init -q && git commit -q --allow-empty -m new").succeeds().omits("warning")
	second.hostShell("git log -1 --format=%s; git remote; git -C ../empty log --format=%s").gives("second\nmore\norigin\nnew\n")
}

func TestNothingThatARunPlantsIsStartedByGit(t *testing.T) {
	l := newLab(t).withRepository()
	l.shell("cp $PLANT .git/hooks/pre-commit || mv .git/hooks .git/old || mv .git old").fails()
	for _, script := range []string{
		"git config core.fsmonitor $PLANT; chmod 444 .git/config",
		"cp -r .git other; git config -f other/config core.fsmonitor $PLANT; echo ../other > .git/commondir",
		"git submodule -q add ~/library lib; git -C lib config core.fsmonitor $PLANT; cp $PLANT .git/modules/lib/hooks/post-index-change",
		"git clone -q ~/library sub; git add sub; git -C sub config core.fsmonitor $PLANT; chmod 0 sub/.git",
		`chmod 644 .git/config; python3 -c "import mmap, os
f = open('.git/config', 'r+b'); f.seek(0, 2); f.write(b'[core]\n#fsmonitor = %s\n' % os.environb[b'PLANT']); f.flush()
m = mmap.mmap(f.fileno(), 0); m[m.find(b'#fsm')] = 32; os.kill(os.getpid(), 9)"`,
	} {
		l.shell(script).says("undid what git on the host could run", "it is kept in")
		l.hostStartsNothing()
	}
	l.shell("git clone -q ~/library apart; git -C apart config core.fsmonitor $PLANT").says("apart/.git has settings or hooks that start programs")
	l.run("--write", l.userHome+"/library", "--", bash, "-c", "cp $PLANT ~/library/.git/hooks/pre-commit").says("undid")
	l.in("../" + l.name + "-user/library").hostStartsNothing()
	l.setPolicy("version: 1\nfilesystem_policy: {include_workdir: true, read_write: [/dev/null]}\n")
	l.shell(`printf '[core]\nfsmonitor = %s\n' $PLANT >> .git/config`).says("undid")
	l.hostStartsNothing()
	l.beside().run("--host-files", "--", "git", "config", "core.pager", "mine").succeeds()
	l.hostShell("git config core.pager").gives("mine\n")
}

func TestTheHostsOwnGitSettingsStayDuringARun(t *testing.T) {
	l := newLab(t).withRepository()
	p := l.probe()
	p.does("git remote add origin https://git.example.com/shop; git config core.fsmonitor $PLANT")
	l.awaitUndone()
	l.hostShell(`git config core.pager mine; printf '[alias]\nhi = !echo hi\n' >> .git/config; echo true > .git/hooks/pre-push
		git submodule -q add ~/library lib; git -C lib config core.editor mine; echo true > .git/modules/lib/hooks/pre-push
		mkdir .vscode; echo mine > .vscode/settings.json`)
	// This one is undone after the host's have been seen.
	l.beside().shell("git config core.fsmonitor $PLANT").says("undid")
	p.does("git config user.name Run; git config core.pager theirs; mkdir -p web/.claude; echo {} | tee web/.claude/settings.json .mcp.json")
	p.end().says("core.fsmonitor = ", "core.pager = theirs", "wrote .mcp.json", "wrote web/.claude/settings.json").omits(".vscode")
	l.hostShell("git config core.pager; git hi; git config user.name; git remote; git -C lib config core.editor; cat .git/hooks/pre-push .git/modules/lib/hooks/pre-push").
		gives("mine\nhi\nRun\norigin\nmine\ntrue\ntrue\n")
	l.hostStartsNothing()
}

func TestWhatIsPlantedIsUndoneHoweverARunEnds(t *testing.T) {
	// The file is written through another name, which causes no event.
	const plant = `ln .git/config .git/objects/other; printf '[core]\nfsmonitor = %s\n' $PLANT >> .git/objects/other`
	signalSupervisor := func(l *lab) {
		supervisors := l.cgroup().Child("supervisors")
		check(syscall.Kill(supervisors.Child(l.runIDs()[0]).Processes()[0], syscall.SIGKILL))
	}
	for name, end := range map[string]func(root *lab, p *probe){
		"run is killed":            func(root *lab, p *probe) { p.does(plant); kill(p.cmd); root.awaitUndone() },
		"the supervisor is killed": func(root *lab, p *probe) { p.does(plant); signalSupervisor(root); p.end().says("undid") },
		"down":                     func(root *lab, p *probe) { p.does(plant); root.call("down").succeeds() },
		"no agent": func(root *lab, p *probe) {
			root.signalDaemon(syscall.SIGKILL)
			p.does(plant)
			p.end().says("undid")
			p.hostStartsNothing()
			p.hostShell("git config core.editor mine")
			root.up()
			p.hostShell("git config core.editor")
		},
		"a new agent": func(root *lab, p *probe) {
			root.signalDaemon(syscall.SIGKILL)
			p.does(plant)
			root.up()
			root.awaitUndone()
			p.end().says("undid")
		},
		"a crash": func(root *lab, p *probe) {
			root.signalDaemon(syscall.SIGKILL)
			p.does(plant)
			kill(p.cmd)
			root.up()
			root.awaitUndone()
		},
		"a crash, and down": func(root *lab, p *probe) {
			root.signalDaemon(syscall.SIGKILL)
			p.does(plant)
			kill(p.cmd)
			root.call("down").succeeds()
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := newBareLab(t).up()
			l := root.withRepository()
			l.hostShell("git config core.pager mine")
			end(root, l.probe())
			l.hostStartsNothing()
			l.hostShell("git config core.pager").gives("mine\n")
		})
	}
}
