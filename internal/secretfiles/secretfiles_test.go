package secretfiles

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestExpandFollowsHomesAndVariables(t *testing.T) {
	list, err := Load([]byte("\ufeff# mine\r\n~/My Keys \r\n${VAULT}/key | redact\r\n$HOME/.x\n"))
	if err != nil {
		t.Fatal(err)
	}
	env := map[string]string{"KUBECONFIG": "/a/one::two", "XDG_CONFIG_HOME": "/xdg", "VAULT": "/vault"}
	var paths []string
	for _, secret := range list.Expand([]string{"/home/u", ""}, "/work", func(name string) string { return env[name] }) {
		paths = append(paths, secret.Path)
	}
	for _, want := range []string{
		"/home/u/.ssh", "/a/one", "/work/two", "/xdg/gh/hosts.yml", "/home/u/.config/gh/hosts.yml", "/home/u/My Keys", "/vault/key", "/home/u/.x",
	} {
		if !slices.Contains(paths, want) {
			t.Errorf("%s is not hidden", want)
		}
	}
	for _, unwanted := range []string{"/work", "/work/.ssh", "/work/config.json"} {
		if slices.Contains(paths, unwanted) {
			t.Errorf("an empty value hides %s", unwanted)
		}
	}
	if !slices.Contains(list.Variables(), "VAULT") {
		t.Error("the user's variable is not asked for")
	}
}

func TestAMistakeInTheListNamesItsLine(t *testing.T) {
	for _, line := range []string{".env", "~other/key", "~/keys/*.pem", "~/key | hide", "~/keys | keep"} {
		if _, err := Load([]byte("\n" + line)); err == nil || !strings.Contains(err.Error(), "line 2") {
			t.Errorf("%q: %v", line, err)
		}
	}
}

func TestRedactKeepsAllButTheSecrets(t *testing.T) {
	for _, c := range []struct{ content, want string }{
		{"registry=https://r.example.com/\r\n//r.example.com/:_authToken=abc\r\n_auth = abc\r\n;//old/:_password=abc", "registry=https://r.example.com/\r\n"},
		{"key=\"-----BEGIN\"\nalways-auth=true\n", "always-auth=true\n"},
		{"npmAuthToken: >\n  abc\nnodeLinker: pnp\n", "nodeLinker: pnp\n"},
		{"\"//r.example.com/:_authToken\" \"abc\"\n", ""},
		{"index-url = https://me:a@b@r.example.com/simple\n", "index-url = https://r.example.com/simple\n"},
		{"[default]\nregion = x\naws_secret_access_key = abc\naws_session_token=abc\n", "[default]\nregion = x\n"},
		{"[http]\n\textraHeader = Authorization: abc\n\tsslVerify = true\n", "[http]\n\tsslVerify = true\n"},
		{"<s><id>a</id><password>\nabc</password><password>${env.P}</password></s>", "<s><id>a</id><password></password><password>${env.P}</password></s>"},
	} {
		if got := Redact(c.content); got != c.want {
			t.Errorf("%q gives %q, want %q", c.content, got, c.want)
		}
	}
	for _, harmless := range []string{
		"//r.example.com/:_authToken=${NPM_TOKEN}\n",
		"[user]\n\temail = a@example.com\n\tsigningkey = ABC\n[core]\n\taskPass = x\n[url \"ssh://git@example.com/\"]\n[credential]\n\thelper = store\n",
	} {
		if got := Redact(harmless); got != harmless {
			t.Errorf("%q became %q", harmless, got)
		}
	}
}

func TestAMatcherGoesByLinksAndContents(t *testing.T) {
	home, _ := filepath.EvalSymlinks(t.TempDir())
	for name, content := range map[string]string{".npmrc": "_auth=abc", ".gitconfig": "[user]", "stored": ""} {
		if err := os.WriteFile(filepath.Join(home, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("stored", filepath.Join(home, ".netrc")); err != nil {
		t.Fatal(err)
	}
	list, err := Load(nil)
	if err != nil {
		t.Fatal(err)
	}
	hides := Matcher(list.Expand([]string{home}, home, func(string) string { return "" }))
	for name, want := range map[string]bool{
		".ssh/id_work": true, ".ssh/known_hosts": false, ".sshx": false, ".npmrc": true, ".gitconfig": false, "stored": true,
	} {
		if hides(filepath.Join(home, name)) != want {
			t.Errorf("%s: want %v", name, want)
		}
	}
}
