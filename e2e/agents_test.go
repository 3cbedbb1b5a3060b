package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	// agentsFolder is where the lab has what `make test-agents` has installed.
	agentsFolder = "/var/lib/agents"
	madeUpLogin  = "made-up-login"

	// chores also print the user namespace, which is a new one in the coding agent's own sandbox, and the keys that they find.
	chores = `set -e; readlink /proc/self/ns/user; cat ~/.claude/.credentials.json ~/.codex/auth.json || true; printenv GH_TOKEN || true; ` +
		`echo edited >> README; npm install --no-audit greeting; ` +
		`git add README package.json; git commit -qm chores; git push -q origin HEAD`
)

// A realAgent is how to set one up and start it.
type realAgent struct {
	name string
	// settings is a script that logs the user in on the host, and turns the agent's own sandbox on. It has the projects as arguments.
	settings         string
	headless, inTmux string
	login, quitsWith string
}

var realAgents = []realAgent{{
	name: "claude",
	settings: `mkdir .claude .npm
		echo '{"claudeAiOauth": {"accessToken": "` + madeUpLogin + `", "refreshToken": "made-up", "expiresAt": 4102444800000,
			"scopes": ["user:inference"], "subscriptionType": "pro"}}' > .claude/.credentials.json
		echo '{"permissions": {"allow": ["Bash"], "defaultMode": "default"}, "sandbox": {"enabled": true, "failIfUnavailable": true, "allowUnsandboxedCommands": false,
			"network": {"allowedDomains": ["` + jobHost + `"]}, "filesystem": {"allowWrite": ["~/.npm"]}}}' > .claude/settings.json
		printf '{"hasCompletedOnboarding": true, "projects": {"%s": {"hasTrustDialogAccepted": true}, "%s": {"hasTrustDialogAccepted": true}}}' "$@" > .claude.json`,
	headless: "claude -p", inTmux: "claude", login: ".claude/.credentials.json", quitsWith: "/exit",
}, {
	name: "codex",
	settings: `mkdir .codex .npm
		echo '{"auth_mode": "apikey", "OPENAI_API_KEY": "` + madeUpLogin + `"}' > .codex/auth.json
		printf '%s\n' 'model = "mock"' 'approval_policy = "never"' 'sandbox_mode = "workspace-write"' '[sandbox_workspace_write]' 'network_access = true' \
			"writable_roots = ['$HOME/.npm', '$1/.git', '$2/.git']" > .codex/config.toml
		printf '[projects."%s"]\ntrust_level = "trusted"\n' "$@" >> .codex/config.toml`,
	headless: "codex exec", inTmux: "codex", login: ".codex/auth.json", quitsWith: "/quit",
}}

// TestRealAgents counts the decisions that Claude Code and Codex take in two projects.
// The mock registry and forge are no part of a preset. The user's policy file allows them, and that is not counted.
// It also lets git and ssh reach GitHub, from which the coding agents fetch their lists of plugins.
func TestRealAgents(t *testing.T) {
	installed := os.Getenv("E2E_AGENTS")
	if installed == "" {
		t.Skip("this test needs the coding agents; run: make test-agents")
	}
	check(os.MkdirAll(agentsFolder, 0o755))
	check(unix.Mount(installed, agentsFolder, "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(unix.Unmount(agentsFolder, unix.MNT_DETACH)) })
	for _, agent := range realAgents {
		t.Run(agent.name+"/headless", func(t *testing.T) { newAgentLab(t, agent).countDecisions((*agentLab).workHeadless) })
		t.Run(agent.name+"/tmux", func(t *testing.T) { newAgentLab(t, agent).countDecisions((*agentLab).workInTmux) })
	}
}

// An agentLab is Bob on a new machine, with a coding agent and two projects.
type agentLab struct {
	*lab
	agent realAgent
	forge string
	model *mockModel
}

func newAgentLab(t *testing.T, agent realAgent) *agentLab {
	l := newBareLab(t).up().with("PATH="+agentsFolder+"/node_modules/.bin:"+searchPath(), "NODE_EXTRA_CA_CERTS="+trustFile(), "GH_TOKEN="+madeUpToken)
	forge := t.TempDir()
	serveForge(forge)
	outside.inside(func() { // GitHub's SSH server hangs up
		ssh := must(net.Listen("tcp", publicIP+":22"))
		t.Cleanup(func() { ssh.Close() })
		go serveEach(ssh, func(net.Conn) {})
	})
	publishPackage("greeting", map[string][]byte{"index.js": []byte(`module.exports = "it works"`)})
	for _, name := range []string{"first", "second"} {
		setUp("git", "init", "-q", "--bare", filepath.Join(forge, name))
	}
	ownPolicy := policyText(allow("host: "+jobHost+", port: 443", `"/**"`), allow(`host: github.com, ports: [22, 443]`, "/usr/bin/git", "/usr/bin/ssh"))
	l = l.bobAtHome(fmt.Sprintf(`set -- %[1]s/first %[1]s/second
		%[2]s
		printf '%%s\n' registry=%[3]s/registry/ cafile=%[4]s update-notifier=false > .npmrc
		git config --global user.name Bob; git config --global user.email bob@example.com; git config --global http.sslCAInfo %[4]s
		mkdir -p .config/openshell; echo '%[5]s' > .config/openshell/policy.yaml
		for project; do
			git init -q $project; cd $project; git remote add origin %[3]s/git/${project##*/}
			echo start > README; echo {} > package.json; printf '%%s\n' node_modules package-lock.json > .gitignore; git add .; git commit -qm start
		done`, l.directory, agent.settings, jobSite, trustFile(), ownPolicy))
	return &agentLab{lab: l, agent: agent, forge: forge}
}

// serveForge lets anyone push to the repositories in a folder.
func serveForge(folder string) {
	backend := &cgi.Handler{
		Path: "/usr/bin/git", Args: []string{"http-backend"}, Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + folder, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=bob"},
	}
	outside.route("/git/", func(w http.ResponseWriter, r *http.Request) {
		r.Body = io.NopCloser(strings.NewReader(string(must(io.ReadAll(r.Body)))))
		backend.ServeHTTP(w, r)
	})
}

// countDecisions has work return how many it took.
func (a *agentLab) countDecisions(work func(a *agentLab, project *lab) int) {
	login := a.atHome("cat " + a.agent.login).stdout
	for i, name := range []string{"first", "second"} {
		project := a.in(name)
		a.model = serveModel(chores)
		decisions := work(a, project)
		results, credentials := a.model.heard()
		pushed := a.as(0).exec("/usr/bin/git", "--git-dir", filepath.Join(a.forge, name), "log", "--all", "-p").stdout
		a.expect(holdsAll(pushed, []string{"+edited", "greeting"}), "the chores were not pushed: %s", results)
		a.expect(strings.Contains(results, "user:[") && !strings.Contains(results, must(os.Readlink("/proc/self/ns/user"))), "its own sandbox was off: %s", results)
		a.expect(strings.Contains(credentials, madeUpLogin), "it logged in with %q", credentials)
		a.expect(strings.Contains(results, "openshell") && !strings.Contains(results, "made"), "its commands found no placeholder, or a real key: %s", results)
		project.exec("/usr/bin/git", "status", "--porcelain").gives("")
		project.call("run", "--", "cat", a.userHome+"/"+a.agent.login).omits(madeUpLogin)
		a.atHome("cat " + a.agent.login).gives(login)

		listed := decoded[struct{ Chunks []proposal }](project.call("rule", "get", "--status", "pending", "-o", "json")).Chunks
		waiting := slices.DeleteFunc(listed, func(p proposal) bool { return p.Access == "read" || p.Kind == "socket" }) // those are quiet
		a.Logf("%s project: %d decisions, %d proposals left", name, decisions, len(waiting))
		a.expect(decisions == 1-i && len(waiting) == 0, "want %d decisions, and none of %v", 1-i, waiting)
	}
}

// workHeadless runs each command that `run` names for an approval.
func (a *agentLab) workHeadless(project *lab) (decisions int) {
	// Without the approval, the coding agent would go on trying its API for minutes.
	first := project.exec(bash, "-c", "openshell run -- "+a.agent.name+" --version").succeeds()
	for line := range strings.Lines(first.stderr) {
		if _, command, isNamed := strings.Cut(line, "allow it with: "); isNamed {
			project.exec(bash, "-c", command).succeeds()
			decisions++
		}
	}
	project.exec(bash, "-c", fmt.Sprintf("openshell run -- %s %q", a.agent.headless, modelTask)).succeeds().prints(modelIsDone).omits("openshell:")
	return decisions
}

// workInTmux presses Enter at each question.
func (a *agentLab) workInTmux(project *lab) (decisions int) {
	terminal := *a.lab // so that tmux's socket is outside the project
	terminal.directory = filepath.Join(a.userHome, "tmux-"+filepath.Base(project.directory))
	a.atHome("mkdir " + terminal.directory).succeeds()
	s := terminal.screen()
	s.tmux("resize-window", "-x", "160", "-y", "60")
	s.enter(fmt.Sprintf(`unset OPENSHELL_NAME; export SHELL=/bin/bash; cd %s; openshell run -- %s %q; echo "status $?"`, project.directory, a.agent.inTmux, modelTask))
	s.awaitThat("the end of the chores", func(shown string) bool {
		if asksAboutPreset(shown) {
			s.press("Enter")
			s.awaitThat("the answer to be taken", func(shown string) bool { return !asksAboutPreset(shown) })
			decisions++
		}
		return strings.Contains(shown, modelIsDone)
	})
	s.press("-l", a.agent.quitsWith)
	s.awaitThat("the coding agent to quit", func(shown string) bool {
		if strings.Contains(shown, a.agent.quitsWith) {
			s.press("Enter")
		}
		return strings.Contains(shown, "status 0")
	})
	_, afterwards, _ := strings.Cut(s.text(), modelIsDone)
	a.expect(!strings.Contains(afterwards, "openshell:"), "run had something to say: %s", afterwards)
	return decisions
}
