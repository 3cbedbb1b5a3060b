package presets

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/secretfiles"
)

func TestFindNamesTheProgramsOfEveryVersion(t *testing.T) {
	const (
		npx     = "put bin/npx; "
		fromNpx = "~/.npm/_npx/*/node_modules/@openai/codex/**"
		local   = "codex local [" + fromNpx + " ./**/node_modules/@openai/codex/**]"
	)
	for _, row := range []struct{ setUp, command, want string }{
		{"put bin/make", "make claude", ""},
		{"", "claude", ""},
		{"put bin/claude-monitor", "claude-monitor", ""},
		{"put bin/opencode", "opencode", "opencode [~/bin/opencode]"},
		{"link claude/versions/2.1.3 bin/ai", "ai", "claude [~/claude/versions/*]"},
		{"link nvm/v22.1.0/node_modules/@google/gemini-cli/x.js bin/gemini", "gemini", "gemini [~/nvm/v*/node_modules/@google/gemini-cli/**]"},
		{"link mise/mise mise/shims/codex", "../mise/shims/codex", "codex [~/mise/**/codex ~/mise/**/node_modules/@openai/codex/**]"},
		{"put project/claude", "./claude", "claude local [HOME/project/claude]"},
		{"link project/evil bin/claude", "claude", "claude local [HOME/project/evil]"},
		{"link bin/sh project/claude", "./claude", "claude local [HOME/project/claude HOME/bin/sh]"},
		{npx, "npx -y @openai/codex@1.2.3 exec", "codex [" + fromNpx + "]"},
		{npx + "echo {} > project/package.json", "npx @openai/codex", "codex [" + fromNpx + "]"},
		{npx + "put project/.npmrc", "npx @openai/codex", local},
		{npx + "put project/node_modules/.bin/codex", "npx codex", local},
		{npx + `echo '{"name": "@openai/codex"}' > project/package.json`, "npx @openai/codex", local},
		{npx, "npx codex", ""},
		{npx, "npx @openai/codex@npm:evil", ""},
		{npx, "npx --registry=elsewhere @openai/codex", ""},
	} {
		home := t.TempDir()
		setUp := exec.Command("sh", "-ec", `put() { install -D /dev/null $1; }; link() { put $1; mkdir -p ${2%/*}; ln -s $PWD/$1 $2; }; mkdir project; `+row.setUp)
		setUp.Dir, setUp.Stderr = home, os.Stderr
		if err := setUp.Run(); err != nil {
			t.Fatal(err)
		}
		install, err := Find(Command{strings.Fields(row.command), home + "/project", home, map[string]string{"PATH": home + "/bin"}})
		got := ""
		if install != nil {
			got = install.Name + map[bool]string{true: " local"}[install.IsLocal] + " " + fmt.Sprint(install.Programs)
		}
		if got = strings.ReplaceAll(got, home, "HOME"); got != row.want || err != nil {
			t.Errorf("%s: got %q (%v), want %q", row.command, got, err, row.want)
		}
	}
}

func TestEveryLoginIsHiddenFromOtherRuns(t *testing.T) {
	all, err := All()
	list, listErr := secretfiles.Load(nil)
	if err != nil || listErr != nil || len(all) == 0 {
		t.Fatal(err, listErr)
	}
	for _, p := range all {
		variable, _, _ := strings.Cut(p.Login[0][1:], "/")
		for _, env := range []map[string]string{{}, {variable: "/moved"}, {variable: "relative"}} {
			login, isHidden := strings.Replace(p.LoginFile(env, "/project"), "~", "/home", 1), false
			for _, secret := range list.Expand([]string{"/home"}, "/project", func(name string) string { return env[name] }) {
				isHidden = isHidden || secret.Path == login
			}
			if !isHidden || !mentionsAny(p.Package) || len(p.LoginKeys) == 0 {
				t.Errorf("%s, with its login in %s, is incomplete", p.Name, login)
			}
		}
	}
}

func TestServersAreThoseOfOtherHosts(t *testing.T) {
	p := Preset{Hosts: []string{"api.example.com"}, BaseURLs: []string{"URL"}}
	for url, want := range map[string]string{
		"": "[]", "nonsense": "[]", "https://api.example.com/v1": "[]", "https://*.example.com": "[]",
		"https://me:key@LLM.example.com/v1": "[{URL llm.example.com 443}]", "http://localhost:4000": "[{URL localhost 4000}]",
	} {
		if got := fmt.Sprint(p.Servers(map[string]string{"URL": url})); got != want {
			t.Errorf("%q gave %s, want %s", url, got, want)
		}
	}
}
