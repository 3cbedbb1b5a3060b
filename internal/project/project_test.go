package project

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// newHome has ~/src/shop with the submodule lib, its worktree ~/src/second, and ~/src/other. Then it runs a script there.
func newHome(t *testing.T, script string) (home string) {
	t.Helper()
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	home, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("bash", "-ec", `printf '[user]\nname=Dev\nemail=dev@example.com\n[protocol "file"]\nallow=always\n' > .gitconfig
		mkdir -p src/shop/deep src/plain/deep src/other .tool/inner
		for name in other shop; do git -C src/$name init -q; git -C src/$name commit -q --allow-empty -m first; done
		git -C src/shop worktree add -q ../second; git -C src/shop submodule -q add ~/src/other lib; `+script)
	cmd.Dir, cmd.Env = home, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + home}
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return home
}

func short(home string, paths ...string) string {
	return strings.ReplaceAll(strings.Join(paths, " "), home, "~")
}

func TestFind(t *testing.T) {
	const second = "~/src/second ~/src/shop/.git ~/src/shop/.git/worktrees/second"
	for _, c := range []struct{ name, script, directory, want string }{
		{"the git root", "", "src/shop/deep", "~/src/shop"},
		{"through a link", "ln -s src/shop/deep link", "link", "~/src/shop"},
		{"no repository", "", "src/plain/deep", "~/src/plain/deep"},
		{"a worktree", "", "src/second", second},
		{"a submodule", "", "src/shop/lib", "~/src/shop/lib ~/src/shop/.git/modules/lib"},
		{"the home", "", ".", ""},
		{"above the home", "", "..", ""},
		{"a dot-folder", "git -C .tool init -q", ".tool", ""},
		{"below a dot-folder", "git -C .tool init -q", ".tool/inner", "~/.tool/inner"},
		{"the home is a repository", "git init -q", "src/plain", "~/src/plain"},
		{"core.worktree", "git -C src/shop config core.worktree ~/src", "src/shop", "~/src/shop"},
		{"a planted .git file", "echo gitdir: ../other/.git > src/plain/.git", "src/plain", "~/src/plain"},
		{"another worktree's .git file", "cp src/second/.git src/plain", "src/plain", "~/src/plain"},
		{"a planted link", "ln -s ../other/.git src/plain/.git", "src/plain", "~/src/plain"},
		{"a FIFO", "mkfifo src/plain/.git", "src/plain", "~/src/plain"},
		{"a planted commondir", "echo ~/src/other/.git > src/shop/.git/worktrees/second/commondir", "src/second", second},
		{"a spoilt .git file", "echo > src/shop/lib/.git", "src/shop/lib", "~/src/shop/lib"},
		{"a link in the way back", "cp src/second/.git src/plain; rm -r src/second; ln -s plain src/second", "src/plain", "~/src/plain"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			home := newHome(t, c.script)
			p := Find(filepath.Join(home, c.directory), home)
			if got := short(home, append([]string{p.Root}, p.GitDirs...)...); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
	for _, directory := range []string{"/", "/tmp", "/var", "/var/tmp", "/run", "/dev/shm", "/proc/sys", "/missing"} {
		if p := Find(directory); p.Root != "" {
			t.Errorf("%s is a project", p.Root)
		}
	}
}

func TestGuards(t *testing.T) {
	home := newHome(t, "mkdir src/shop/.git/mine; git -C src/shop config core.hooksPath .git/mine; rm -r src/other/.git/hooks; ln -s .. src/other/.git/hooks")
	for directory, want := range map[string]string{
		"shop":  "shop/.git; shop/.git/hooks shop/.git/mine shop/.git/modules/lib/hooks",
		"other": "other/.git; ",
		"plain": "; ",
		"second": "; second/.git shop/.git/worktrees/second/commondir shop/.git/worktrees/second/gitdir " +
			"shop/.git/hooks shop/.git/modules/lib/hooks",
	} {
		guards := Find(home+"/src/"+directory, home).Guards()
		if got := strings.ReplaceAll(short(home, guards.Pinned...)+"; "+short(home, guards.ReadOnly...), "~/src/", ""); got != want {
			t.Errorf("%s: got %q, want %q", directory, got, want)
		}
	}
}

func TestOnlyALiveDatabaseIsFound(t *testing.T) {
	home := newHome(t, fmt.Sprintf(`cd src/shop; mkdir -p var/db/live init dead fifo; mkfifo fifo/postmaster.pid
		echo %d > var/db/live/postmaster.pid; echo 1 > init/postmaster.pid; echo 4194305 > dead/postmaster.pid`, os.Getpid()))
	p := Find(home+"/src/shop", home)
	found := slices.DeleteFunc(p.LiveDatabases(), func(folder string) bool { return !Holds(home, folder) })
	if got := short(home, found...); got != "~/src/shop/var/db/live" {
		t.Errorf("got %q", got)
	}
}
