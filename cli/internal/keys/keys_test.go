package keys

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const token = "ghp_madeUp0123456789abcdefghijklmnopqrst"

func TestEachVariableIsBoundWithheldOrPassed(t *testing.T) {
	env := map[string]string{
		"GH_TOKEN": token, "HEADER": "token " + token, "HF_TOKEN": "hf_passed", "SHOP_TOKEN": "shop-SECRET", "NPM_TOKEN": "npm-SECRET", "EDITOR": "vi",
		"OTHER_SECRET": "a-long-SECRET-value", "COPY": "a-long-SECRET-value!", "OPENAI_API_KEY": "SECRET", "OPENAI_BASE_URL": "http://llm.example.com",
		"GOPROXY": "https://me:SECRET1@a.example.com,https://me:SECRET2@b.example.com,direct", "REDIS_URL": "redis://:SECRET@db",
	}
	shop, err := ParseSecret("SHOP_TOKEN@shop.example.com:8443,*.shop.example.com")
	if err != nil {
		t.Fatal(err)
	}
	plan := NewPlan(Choices{
		Env: maps.Clone(env), Passed: []string{"HF_TOKEN"}, Providers: []Provider{shop},
		Npmrc: func() string { return "//npm.example.com/:_authToken=${NPM_TOKEN}" },
	})
	var bound []string
	for _, b := range plan.Bindings() {
		bound = append(bound, fmt.Sprint(b.GetName(), "@", b.GetHosts()[0].GetName()))
	}
	const want = "[SHOP_TOKEN@shop.example.com GH_TOKEN@api.github.com GOPROXY@a.example.com GOPROXY (2)@b.example.com NPM_TOKEN@npm.example.com] " +
		"[COPY OPENAI_API_KEY OTHER_SECRET REDIS_URL]"
	if got := fmt.Sprint(bound, " ", plan.Withheld); got != want {
		t.Errorf("got %s", got)
	}
	args, err := plan.Apply(context.Background(), env, []string{"curl", "-u", "me:" + token}, nil)
	if all := fmt.Sprint(env, args); err != nil || strings.Contains(all, "SECRET") || strings.Contains(all, token) {
		t.Errorf("the command gets %s, %v", all, err)
	}
	if env["HF_TOKEN"] != "hf_passed" || env["EDITOR"] != "vi" || !strings.HasSuffix(env["GOPROXY"], "@b.example.com,direct") {
		t.Errorf("the command gets %s", env)
	}
}

func TestASourceThatARunCanChangeIsNotUsed(t *testing.T) {
	home, _ := filepath.EvalSymlinks(t.TempDir())
	project := filepath.Join(home, "my project")
	for path, content := range map[string]string{project + "/tool": "echo planted", home + "/own": "echo ' value '", home + "/lines": "a\nb"} {
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil || os.WriteFile(path, []byte(content), 0o700) != nil {
			t.Fatal(path)
		}
	}
	if os.Symlink(project+"/tool", home+"/link") != nil || os.Symlink(home+"/own", project+"/link") != nil {
		t.Fatal("no links")
	}
	caller, changeable := Caller{Home: home, Env: []string{"PATH=.:" + project + ":/usr/bin:/bin"}}, writable{project}
	for command, want := range map[string]string{
		"sh own | head -1": "value", "pwd": home, "echo $PATH": "/usr/bin:/bin", "true": "gives nothing", "cat lines": "more than one line", "exit 3": "status 3",
		"tool": "can change", "~/link": "can change", "sh 'my project/tool'": "can change", `true; "$HOME/my project/link"`: "can change",
	} {
		got, err := caller.runCommand(context.Background(), command, changeable)
		if got != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %q, %v", command, got, err)
		}
	}
	if got, err := readFile(project+"/link", changeable); err == nil {
		t.Errorf("a link in the project gave %q", got)
	}
}

func TestAFileOfProvidersIsChecked(t *testing.T) {
	path := filepath.Join(t.TempDir(), ProvidersFile)
	for content, want := range map[string]string{
		"": "", "\uFEFFproviders:\r\n- {name: a, credentials: [A], hosts: [a.test]}\r\n": "", "version: 2": "newer",
		"providers: [{name: a, credentials: [A=SECRET], hosts: [a.test]}]":              "only the name",
		"providers: [{name: a, credentials: [A]}]":                                      "needs a host",
		"providers: [{name: a, credentials: [A], type: github, headers: [User-Agent]}]": "not a header",
		"providers: [{name: a, value: x}]":                                              "value",
	} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(path); (err == nil) != (want == "") || (err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET"))) {
			t.Errorf("%q: got %v", content, err)
		}
	}
}
