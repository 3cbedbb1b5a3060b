package gitguard

import (
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/gitconfig"
)

func TestOnlyHarmlessSettingsStay(t *testing.T) {
	for want, lines := range map[bool]string{
		true: `[user] email = dev@example.com
			[remote "origin"] url = git@git.example.com:shop.git
			[branch "a.b"] remote = origin
			[submodule "lib"] update = rebase
			[filter "lfs"] process = git-lfs filter-process
			[pager] log = false
			[shop] colour = blue`,
		false: `[core] sshCommand = x
			[core] askPass = x
			[core] gitProxy = x
			[core] alternateRefsCommand = x
			[core] worktree = /
			[core] editor = x
			[core "x"] later = x
			[sequence] editor = x
			[credential] helper = store
			[credential "https://example.com"] helper = store
			[diff] external = x
			[diff "x"] textconv = x
			[merge "x"] driver = x
			[filter "lfs"] smudge = x
			[lfs "customtransfer.x"] args = x
			[gpg "ssh"] defaultKeyCommand = x
			[gc] recentObjectsHook = x
			[hook "x"] event = pre-commit
			[includeIf "onbranch:main"] path = x
			[init] templateDir = x
			[pager] log = x
			[pull] twohead = x
			[branch "main"] mergeOptions = -sx
			[branch "main"] remote = helper::x
			[remote "origin"] uploadpack = x
			[remote "origin"] vcs = x
			[remote "origin"] url = helper://x
			[remote "origin"] url = --upload-pack=x
			[submodule "lib"] update = !x
			[url "x"] insteadOf = https
			[trailer "x"] cmd = x
			[alias] r = rebase -x x
			[alias] l = log --o'u'tput=x
			[shop] build = ./x
			[shop] buildCommand = make`,
	} {
		for line := range strings.Lines(lines) {
			entries, err := gitconfig.Parse([]byte(line))
			if err != nil || len(entries) != 1 || isHarmless(entries[0]) != want {
				t.Errorf("%s: %v, %v; want harmless: %v", strings.TrimSpace(line), entries, err, want)
			}
		}
	}
}
