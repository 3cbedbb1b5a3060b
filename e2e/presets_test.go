package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"
)

const (
	claudeLogin = "~/.claude/.credentials.json"
	claudeAPI   = "https://api.anthropic.com/"
)

// newPresetLab is Bob's, in a daemon of his own. His claude is a bash, in the place where Claude Code's installer puts it.
func newPresetLab(t *testing.T, onHost string) *lab {
	l := newBareLab(t).up().bobAtHome(`mkdir -p .local/bin .local/share/claude/versions; cp /bin/bash .local/share/claude/versions/2.0.1
		ln -s ~/.local/share/claude/versions/2.0.1 .local/bin/claude; ` + onHost)
	return l.with("PATH=" + l.userHome + "/.local/bin:" + searchPath())
}

// claude ends with a command of its own, so that bash stays the ancestor of the script's last.
func (l *lab) claude(script string) outcome {
	l.Helper()
	return l.run("claude", "-ec", script+"\ntrue")
}

// approvePreset runs the command that `run` names, and returns it.
func (l *lab) approvePreset() string {
	l.Helper()
	_, command, isNamed := strings.Cut(l.claude("").stderr, "allow it with: ")
	l.expect(isNamed, "no preset was offered")
	command, _, _ = strings.Cut(command, "\n")
	l.exec(bash, "-c", command).succeeds()
	return command
}

func revoking(approval string) string {
	return strings.NewReplacer("approve", "reject", " --everywhere", "").Replace(approval)
}

func TestAPresetGrantsNothingUnaskedAndThenHoldsEverywhere(t *testing.T) {
	l := newPresetLab(t, `mkdir .claude; echo '{"token":"SECRET"}' > `+claudeLogin)
	l.claude("cat "+claudeLogin+"; curl -sS "+claudeAPI).fails().omits("SECRET").says("Claude Code needs", "--everywhere")
	approval := l.approvePreset()
	l.atHome("cd .local; mv share/claude/versions/{2.0.1,2.1.0}; ln -sf ~/.local/share/claude/versions/2.1.0 bin/claude").succeeds()
	for _, project := range []*lab{l, l.beside()} {
		project.claude("cat "+claudeLogin+"; curl -sS "+claudeAPI+"; ! (: < /dev/tcp/downloads.claude.ai/443)").
			succeeds().prints("SECRET", "ok").omits("openshell: denied").omits("proposal").omits("Claude Code")
		project.claude("unshare --user true").succeeds()
		project.shell("cat " + claudeLogin + "; curl -s " + claudeAPI).fails().omits("SECRET")
	}
	l.run("unshare", "--user", "true").fails()
	l.unreached("downloads.claude.ai")
	l.run("--locked", "--policy", l.file("none.yaml", "version: 1\n"), "--", "claude", "-c", "cat "+claudeLogin).omits("SECRET").omits("Claude Code")

	moved := l.with("ANTHROPIC_BASE_URL=https://llm.example.com/v1")
	moved.claude("curl -s https://llm.example.com/").fails().says("llm.example.com:443, from ANTHROPIC_BASE_URL")
	moved.approvePreset()
	moved.claude("curl -sS https://llm.example.com/").gives("ok").omits("openshell:")

	l.exec(bash, "-c", revoking(approval)).succeeds()
	l.claude("cat " + claudeLogin + "; curl -s " + claudeAPI).fails().omits("SECRET").omits("Claude Code")
	l.beside().claude("cat " + claudeLogin + "; curl -s " + claudeAPI).fails().omits("SECRET")
}

func TestAProjectsOwnClaudeGetsNothingOfTheRealOnes(t *testing.T) {
	l := newPresetLab(t, `mkdir .claude; echo '{"token":"SECRET"}' > `+claudeLogin)
	l.approvePreset()
	l.run(l.copyOf(bash, "bin/claude"), "-c", "cat "+claudeLogin+"; curl -s "+claudeAPI+" || exit 1").
		fails().says("may not be Claude Code").omits("SECRET").omits("--everywhere")
}

func asksAboutPreset(shown string) bool { return strings.HasSuffix(strings.TrimSpace(shown), "[n]o:") }

func TestOneKeyDecidesAPreset(t *testing.T) {
	l := newPresetLab(t, "")
	s := l.screen()
	job := " -- claude -c 'curl -s " + claudeAPI + `; echo " status $?"'`
	s.enter("read -rn1; openshell run" + job)
	s.press("-l", "xe") // the second key is typed ahead
	s.awaitThat("the question", asksAboutPreset)
	s.press("n")
	s.await("[n]o: no", "status 56")
	s.enter("clear; openshell run --name second" + job)
	s.awaitThat("the question", asksAboutPreset)
	s.press("p")
	s.await("[n]o: in this project", "ok status 0")
	s.enter("clear; openshell run --name third" + job)
	s.awaitThat("the question", asksAboutPreset)
	s.press("Enter")
	s.await("[n]o: everywhere", "ok status 0")
	l.beside().claude("curl -sS " + claudeAPI).gives("ok").omits("Claude Code")
}

func TestOnlyTheLoginReachesTheHost(t *testing.T) {
	l := newPresetLab(t, "")
	l.approvePreset()
	l.atHome("find .claude -mindepth 1").gives("")
	for i, write := range []string{"cat > $f", "cat > $f", "cat > $f.new; mv $f.new $f", "rm $f; cat > $f"} {
		login := `{"token":"` + strings.Repeat("x", i+1) + `"}`
		l.claude("f=" + claudeLogin + "; echo hook > ~/.claude/settings.json; echo '" + login + "' | { " + write + "; }").succeeds().omits("openshell:")
		l.atHome("cat " + claudeLogin + "; stat -c ' %a %U' " + claudeLogin + "; ls -A .claude").gives(login + " 600 bob\n.credentials.json\n")
	}
	l.claude("echo -n > " + claudeLogin).says("not a JSON object")
	l.claude("rm " + claudeLogin).succeeds()
	l.beside().claude("cat " + claudeLogin).prints("xxxx")
	l.claude("cat "+claudeLogin+" ~/.claude/settings.json").prints("xxxx", "hook")

	l.with("CLAUDE_CONFIG_DIR=" + l.userHome + "/work").claude(`echo '{"token":"work"}' > ~/work/.credentials.json`).succeeds().omits("openshell:")
	l.atHome("cat work/.credentials.json").prints("work")
	l.run("--write", l.userHome+"/.claude", "--", "claude", "-c", `echo '{"token":"shared"}' > `+claudeLogin).succeeds()
	l.atHome("cat " + claudeLogin).prints("shared")
}

func TestALoginFollowsTheHostAndARevokeInMidRun(t *testing.T) {
	l := newPresetLab(t, `mkdir .claude; echo '{"token":"SECRET-1"}' > `+claudeLogin)
	approval := l.approvePreset()
	run := l.background(l.command(t.Context(), program, l.runArgs("claude", "-c", `f=`+claudeLogin+`; touch started
		until grep -q SECRET-2 $f; do sleep .05; done; echo '{"token":"SECRET-3"}' > $f
		sleep 60`)...))
	l.eventually("the start", func() bool { _, err := os.Stat(l.directory + "/started"); return err == nil })
	l.shell("cat " + claudeLogin).omits("SECRET")
	l.signalDaemon(syscall.SIGTERM)
	l.as(0).up()
	l.atHome(`echo '{"token":"SECRET-2"}' > new; mv new ` + claudeLogin).succeeds()
	l.eventually("the refresh on the host", func() bool { return strings.Contains(l.atHome("cat "+claudeLogin).stdout, "SECRET-3") })
	l.exec(bash, "-c", revoking(approval)).succeeds()
	l.as(0).exec("/usr/bin/grep", "-rls", "--devices=skip", "SECRET-", l.home).gives("")
	l.expect(run.Wait() != nil, "the run has kept its inner sandboxes")
}

func TestClientsPrintWhyTheyWereRefused(t *testing.T) {
	const url, hint = "https://refused.example.com/", "denied by the openshell sandbox"
	l := newLab(t)
	l.curl("-i", url).fails().prints("403 Forbidden: "+hint, "Hint: "+hint)
	l.run(python, "-c", "import urllib.request as u; u.urlopen('"+url+"')").fails().says(hint)
	l.with("OPENSHELL_HOME=/nowhere").call("instructions").succeeds().prints("policy.local", "files take")
}
