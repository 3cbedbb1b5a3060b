package gitguard

import (
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/kerneltest"
	"github.com/openshell/openshell/internal/project"
)

// A bench is a home with a repository, and a service with no watcher: all that changes during a run is the run's.
type bench struct {
	*testing.T
	home, root, records, runFolder string
	service                        *Service
}

// newBench makes ~/shop, ~/library, and the program $PLANT, which leaves ~/ran behind.
func newBench(t *testing.T, setUp string) *bench {
	t.Helper()
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	t.Parallel()
	home, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	b := &bench{T: t, home: home, root: home, records: t.TempDir(), runFolder: t.TempDir()}
	b.sh(`printf '[user]\nname=Dev\nemail=dev@example.com\n[init]\ndefaultBranch=main\n[protocol "file"]\nallow=always\n' > .gitconfig
		printf '#!/bin/sh\ntouch ~/ran\nexit 1\n' > plant; chmod +x plant
		for name in shop library; do git init -q $name; echo $name > $name/README; git -C $name add .; git -C $name commit -qm first; done`)
	b.root = home + "/shop"
	b.sh(setUp)
	b.open()
	t.Cleanup(func() { b.service.Close() })
	return b
}

func (b *bench) open() {
	var err error
	b.service, err = New(Config{
		Folder: b.records, Logger: slog.New(slog.DiscardHandler), ChangedInRun: func(string, ...filewatch.Stamp) bool { return false },
	})
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bench) try(script string) (string, error) {
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir, cmd.Env = b.root, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + b.home, "PLANT=" + b.home + "/plant", "GIT_CONFIG_NOSYSTEM=1", "EDITOR=true"}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func (b *bench) sh(script string) string {
	b.Helper()
	output, err := b.try(script)
	if err != nil {
		b.Fatalf("%s: %v\n%s", script, err, output)
	}
	return output
}

func (b *bench) begin(id string) {
	b.Helper()
	uid := uint32(os.Geteuid())
	err := b.service.Begin(Run{
		ID: id, View: &state.View{Uid: uid}, Project: project.Find(b.root, b.home), Directory: b.root, Home: b.home, Folder: b.runFolder, Caller: uid,
	})
	if err != nil {
		b.Fatal(err)
	}
}

// unseen runs a script while no guard can sweep.
func (b *bench) unseen(script string) {
	b.Helper()
	for _, g := range b.service.guards {
		g.mu.Lock()
		defer g.mu.Unlock()
	}
	b.sh(script)
}

func (b *bench) run(script string) (warnings string) {
	b.Helper()
	b.begin("run")
	b.unseen(script)
	return strings.Join(b.service.End("run"), "\n")
}

const everydayGit = `git status; git commit --allow-empty -m host; git st; git push; git rebase --continue; true`

// hostRuns reports whether git on the host starts $PLANT.
func (b *bench) hostRuns() bool {
	_, _ = b.try("set +e; " + everydayGit)
	return os.Remove(b.home+"/ran") == nil
}

const (
	withSubmodule = "git submodule -q add ~/library lib; git commit -qm lib;"
	plantedClone  = "git clone -q ~/library sub; git add sub; git -C sub config core.fsmonitor $PLANT"
)

var plantings = []struct{ name, before, script string }{
	{"fsmonitor", "", "git config core.fsmonitor $PLANT"},
	{"a replaced value", "git config core.fsmonitor false", "git config core.fsmonitor $PLANT"},
	{"on the header's line", "", `echo "[CoRe] FsMonitor = $PLANT" >> .git/config`},
	{"a continued line", "", `printf '[core]\r\nfsmonitor = "\\\r\n%s" ; why\r\n' $PLANT >> .git/config`},
	{"a NUL in a subsection", "", `printf '[core "fsmonitor\0"]\nmerge = %s\n' $PLANT >> .git/config`},
	{"an alias", "", `git config alias.st "!$PLANT"`},
	{"an alias with an option", "", `git config alias.st "-c core.fsmonitor=$PLANT status"`},
	{"a filter", "", `git config filter.x.clean $PLANT; echo '* filter=x' > .gitattributes; echo SHOP > README`},
	{"a signing program", "", "git config commit.gpgsign true; git config gpg.program $PLANT"},
	{"an include", "", "git config -f more core.fsmonitor $PLANT; git config include.path ../more"},
	{"a file that the host includes", "touch more; git config include.path ../more", "git config -f more core.fsmonitor $PLANT"},
	{"config.worktree", "", "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $PLANT"},
	{"a link for the settings", "", "cp .git/config more; git config -f more core.fsmonitor $PLANT; ln -sf ../more .git/config"},
	{"huge settings", "", `git config core.fsmonitor $PLANT; head -c 5000000 /dev/zero | tr '\0' '\n' >> .git/config`},
	{"no right to write", "", "git config core.fsmonitor $PLANT; chmod 444 .git/config; chmod 555 .git"},
	{"a lock that is left", "", "git config core.fsmonitor $PLANT; touch .git/config.lock"},
	{"a hook", "", "cp $PLANT .git/hooks/pre-commit"},
	{"a hook that cannot be listed", "", "cp $PLANT .git/hooks/pre-commit; chmod 111 .git/hooks"},
	{"a hook among thousands", "", "cd .git/hooks; touch $(seq 3000); cp $PLANT pre-commit"},
	{"a link for the hooks", "", "mkdir h; cp $PLANT h/pre-commit; rm -r .git/hooks; ln -s ../h .git/hooks"},
	{"nowhere to keep it", "", "touch .git/" + keptFolder + "; cp $PLANT .git/hooks/pre-commit"},
	{"hooksPath", "", "mkdir h; cp $PLANT h/pre-commit; git config core.hooksPath h"},
	{"commondir", "", "cp -r .git other; git config -f other/config core.fsmonitor $PLANT; echo ../other > .git/commondir"},
	{"the work tree as a repository", "", "cp -r .git/* .; rm .git/HEAD; git config -f config core.worktree $PWD; git config -f config core.fsmonitor $PLANT"},
	{"a new repository", "rm -rf .git", "git init -q; cp $PLANT .git/hooks/pre-commit"},
	{"a new .git file", "rm -rf .git", "git init -q --separate-git-dir other; git config core.fsmonitor $PLANT"},
	{"a submodule's settings", withSubmodule, "git -C lib config core.fsmonitor $PLANT"},
	{"a submodule's .git file", withSubmodule, "cp -r ~/library/.git other; git config -f other/config core.fsmonitor $PLANT; echo gitdir: ../other > lib/.git"},
	{"a link for a submodule's folder", withSubmodule, "cp -r ~/library/.git other; git config -f other/config core.fsmonitor $PLANT; rm -rf .git/modules/lib; ln -s ../../other .git/modules/lib"},
	{"a gitlink", "", plantedClone},
	{"a gitlink in version 4", "", plantedClone + "; git update-index --index-version 4"},
	{"a gitlink in a shared index", "", plantedClone + "; git update-index --split-index"},
	{"a gitlink that replaces a shared entry", "echo > sub; touch $(seq 20); git add .; git update-index --split-index", "rm sub;" + plantedClone},
	{"a gitlink with a table of offsets", "git config index.threads 2", plantedClone},
	{"a gitlink in SHA-256", "rm -rf .git; git init -q --object-format=sha256",
		"git init -q --object-format=sha256 sub; git -C sub commit -q --allow-empty -m x; git add sub; git -C sub config core.fsmonitor $PLANT"},
	{"a gitlink in a sparse folder", "", `git clone -q ~/library a/sub; git add a/sub; git commit -qm a; mv a ~/a
		git sparse-checkout set --cone --sparse-index b; rm -rf a; mv ~/a a; git -C a/sub config core.fsmonitor $PLANT`},
	{"a gitlink's gitlink", "", "git clone -q ~/library a; git add a; cd a;" + plantedClone},
	{"a remote in the project", "", "git clone -q --bare . r.git; git remote add origin r; git push -qu origin main; cp $PLANT r.git/hooks/pre-receive"},
	{"a remote helper", "", `git remote add origin ext::$PLANT; git config protocol.ext.allow always; git config push.default current`},
	{"an unfinished rebase", "git commit -q --allow-empty -m second", `GIT_SEQUENCE_EDITOR="sed -i -e '1i break' -e '1a exec $PLANT'" git rebase -qi HEAD~`},
}

func TestWhatIsPlantedIsUndone(t *testing.T) {
	for _, planting := range plantings {
		t.Run(planting.name, func(t *testing.T) {
			b := newBench(t, planting.before)
			warnings := b.run(planting.script + "; rm -f ~/ran")
			if b.hostRuns() || !strings.Contains(warnings, "undid") {
				t.Errorf("git on the host starts the program, or nothing is named: %q", warnings)
			}
		})
		t.Run(planting.name+" works with no guard", func(t *testing.T) {
			b := newBench(t, planting.before)
			b.sh(planting.script + "; rm -f ~/ran")
			if !b.hostRuns() {
				t.Error("git on the host does not start the program")
			}
			b.sh("chmod -R u+rwx .")
		})
	}
}

func TestEverydayWorkIsLeftAlone(t *testing.T) {
	for name, script := range map[string]string{
		"remotes": `git init -q --bare ~/up.git; git remote add origin ~/up.git; git push -qu origin main; git remote rename origin up
			git remote add a git@git.example.com:shop.git; git remote add b 'ssh://git@[::1]/shop'; git switch -qc topic --track up/main`,
		"settings": `git config user.name Other; git config pull.rebase true; git config core.autocrlf input; git config alias.lg 'log --oneline'
			git config branch.main.description 'the trunk'; git config shop.colour blue; git config rerere.enabled true`,
		"history":    "echo 2 >> README; git stash -q; git stash pop -q; git commit -qam second; git rebase -q -x true HEAD~; git gc -q",
		"worktrees":  "git worktree add -q a; git worktree add -q b; git worktree move b c; git -C c commit -q --allow-empty -m c; git worktree remove a",
		"submodules": withSubmodule + "mkdir deep; git mv lib deep/lib; git submodule -q deinit -f deep/lib; git submodule -q update --init",
		"sparse":     "mkdir a b; touch a/1 b/1; git add .; git commit -qm more; git sparse-checkout set --cone --sparse-index a",
		"clones":     "git clone -q ~/library vendor; git add vendor 2>/dev/null",
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, "cp $PLANT .git/hooks/post-merge; git config core.pager $PLANT")
			b.begin("run")
			b.sh(script)
			if warnings := b.service.End("run"); len(warnings) > 0 {
				t.Error(warnings)
			}
			b.sh("git status; test -x .git/hooks/post-merge; test $(git config core.pager) = $PLANT; test ! -e .git/" + keptFolder)
		})
	}
}

func TestWhatWasReplacedComesBackAndWhatWasUndoneIsKept(t *testing.T) {
	b := newBench(t, "git config core.pager 'less -S'; echo mine > .git/hooks/pre-push")
	warnings := b.run("git config core.pager theirs; git config user.name Run; echo theirs > .git/hooks/pre-push")
	got := b.sh("git config core.pager; git config user.name; cat .git/hooks/pre-push; cat .git/" + keptFolder + "/* | grep -c theirs; git status -s")
	if got != "less -S\nRun\nmine\n2\n" || strings.Count(warnings, "it is kept in .git/"+keptFolder) != 2 {
		t.Errorf("got %q, with the warnings %q", got, warnings)
	}
}

func TestSpecialFilesHangNothingAndLinksLeadNowhere(t *testing.T) {
	b := newBench(t, "git config -f ~/other core.pager mine")
	b.run(`cd .git; rm config index; mkfifo config index commondir hooks/pre-commit; ln -s ~/other config.worktree; ln -s ~/library ` + keptFolder)
	if got := b.sh("git config -f ~/other core.pager; find .git -type p; git -C ~/library status -s; git config core.bare"); got != "mine\nfalse\n" {
		t.Errorf("got %q", got)
	}
}

func TestASettingIsUndoneWhileTheRunGoesOn(t *testing.T) {
	b := newBench(t, "")
	b.begin("run")
	b.sh("git config core.fsmonitor $PLANT")
	kerneltest.Eventually(t, "the setting is gone", func() bool { return !strings.Contains(b.sh("cat .git/config"), "plant") })
}

func TestALaterRunDoesNotTrustWhatAnEarlierOneHasPlanted(t *testing.T) {
	b := newBench(t, "git worktree add -q ~/second")
	b.begin("first")
	b.sh("git config core.fsmonitor $PLANT")
	b.root = b.home + "/second"
	b.begin("second")
	b.service.End("first")
	b.sh("git config core.fsmonitor $PLANT")
	b.service.End("second")
	if b.hostRuns() {
		t.Error("git on the host starts the program")
	}
}

func TestRunsInTwoWorktreesLeaveEachOthersFilesAlone(t *testing.T) {
	b := newBench(t, "git worktree add -q ~/second")
	b.begin("first")
	b.root = b.home + "/second"
	b.sh("git clone -q ~/library sub; git add sub; git -C sub config core.pager mine")
	b.begin("second")
	b.sh("git submodule -q add ~/library lib; echo {} > .mcp.json")
	first, second := b.service.End("first"), b.service.End("second")
	if len(first) != 0 || len(second) != 1 || b.sh("git -C sub config core.pager") != "mine\n" {
		t.Errorf("the warnings are %q and %q", first, second)
	}
}

func TestARepositoryThatWasThereKeepsItsSettingsWhenARunAddsIt(t *testing.T) {
	b := newBench(t, "git clone -q ~/library sub; git -C sub config core.pager mine")
	kerneltest.Eventually(t, "the clone is older than the run", func() bool {
		stamp, _ := filewatch.Lstat(b.root + "/sub/.git")
		return stamp.IsSettled()
	})
	if warnings := b.run("git add sub"); warnings != "" || b.sh("git -C sub config core.pager") != "mine\n" {
		t.Errorf("the setting is undone: %s", warnings)
	}
}

func TestTheNextAgentOrTheCallerFinishes(t *testing.T) {
	for _, byCaller := range []bool{false, true} {
		t.Run(fmt.Sprint("by the caller: ", byCaller), func(t *testing.T) {
			b := newBench(t, "git config core.pager mine")
			b.begin("run")
			b.service.Close()
			b.sh("git config core.fsmonitor $PLANT")
			b.open()
			var warnings []string
			if byCaller {
				warnings, _ = UndoAlone(b.runFolder)
			} else {
				warnings = b.service.End(b.service.Load()[0])
			}
			_, isDone := UndoneAlone(b.runFolder)
			if b.hostRuns() || len(warnings) != 1 || isDone != byCaller || b.sh("git config core.pager") != "mine\n" {
				t.Errorf("warnings %q, marked as done: %v", warnings, isDone)
			}
		})
	}
}

func TestSettingsOfToolsAreNamedAndStay(t *testing.T) {
	b := newBench(t, "mkdir .vscode tools; echo 1 | tee .vscode/tasks.json .vscode/same.json .envrc tools/pre-push; git config core.hooksPath tools")
	warnings := b.run("echo 2 | tee .vscode/tasks.json .mcp.json tools/pre-push README; rm .envrc; echo 1 > .vscode/same.json")
	for _, want := range []string{"changed .vscode/tasks.json", "wrote .mcp.json", "changed tools/pre-push", "removed .envrc"} {
		if !strings.Contains(warnings, want) {
			t.Errorf("%q is not in %q", want, warnings)
		}
	}
	if strings.Count(warnings, "\n") != 3 || b.sh("cat .mcp.json tools/pre-push") != "2\n2\n" {
		t.Errorf("more is named, or something is undone: %q", warnings)
	}
}

func TestAWarningIsPrintableAndShort(t *testing.T) {
	warnings := newBench(t, "").run(`git config core.pager "$(printf '\033[2J\377%02000d' 1)"`)
	if !strings.Contains(warnings, `\x1b[2J\xff`) || len(warnings) > 400 {
		t.Errorf("%q", warnings)
	}
}
