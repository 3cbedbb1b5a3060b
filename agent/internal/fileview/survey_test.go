package fileview

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/secretfiles"
)

// surveyHome makes a home folder with a shell script, and surveys the built-in secrets in it.
func surveyHome(t *testing.T, script string) (_ *survey, home string) {
	t.Helper()
	home, _ = filepath.EvalSymlinks(t.TempDir())
	setUp := exec.Command("sh", "-ec", script)
	setUp.Dir = home
	if output, err := setUp.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	list, err := secretfiles.Load(nil)
	if err != nil {
		t.Fatal(err)
	}
	var secrets []secretfiles.Secret
	for _, secret := range list.Expand([]string{home}, home, func(string) string { return "" }) {
		if strings.HasPrefix(secret.Path, home) {
			secrets = append(secrets, secret)
		}
	}
	s := newSurvey(uint32(os.Getuid()), nil)
	s.hideAll(secrets)
	s.tree.dropIdleWhiteouts(func(string) bool { return false })
	for path, e := range s.tree {
		if strings.Contains(e.content, "SECRET") {
			t.Errorf("%s shows a secret", path)
		}
	}
	return s, home
}

func (e entry) String() string {
	switch {
	case e.mode == 0:
		return "host's"
	case e == whiteout:
		return "missing"
	case e.isOpaque:
		return "opaque"
	case e.isFolder():
		return "folder"
	case e.isStub():
		return fmt.Sprintf("stub %q", e.content)
	}
	return fmt.Sprintf("%q", e.content)
}

func expectEntries(t *testing.T, s *survey, home string, wanted map[string]string) {
	t.Helper()
	for name, want := range wanted {
		if got := s.tree[filepath.Join(home, name)].String(); got != want {
			t.Errorf("%s is %s, want %s", name, got, want)
		}
	}
}

func TestSecretsGetStubsAndTheRestStays(t *testing.T) {
	s, home := surveyHome(t, `mkdir -p .ssh/old .docker .config .aws
		echo SECRET | tee .ssh/work .ssh/old/config .docker/config.json
		echo host > .ssh/known_hosts; printf 'registry=r\n_auth=SECRET\n' > .npmrc; echo '[user]' > .gitconfig
		ln -s /dev/null .bash_history; mkfifo .pgpass`)
	expectEntries(t, s, home, map[string]string{
		".ssh": "opaque", ".ssh/work": `stub ""`, ".ssh/old/config": `stub ""`, ".ssh/known_hosts": `"host\n"`,
		".docker": "folder", ".docker/config.json": `stub "{}\n"`, ".npmrc": `stub "registry=r\n"`, ".gitconfig": `"[user]\n"`,
		".kube": "missing", ".cargo": "missing", ".cargo/credentials": "host's", ".config/gh": "missing", ".aws/config": "host's",
		".bash_history": `"/dev/null"`, ".pgpass": "host's",
	})
	if s.tree["/dev/null"].mode != 0 {
		t.Error("/dev/null is hidden")
	}
}

func TestSomeFilesAreSecretOnlyWithAKeyInThem(t *testing.T) {
	s, home := surveyHome(t, `echo '{"theme": "dark"}' > .claude.json`)
	expectEntries(t, s, home, map[string]string{".claude.json": "host's"})
	s, home = surveyHome(t, `echo '{"primaryApiKey": "SECRET"}' > .claude.json`)
	expectEntries(t, s, home, map[string]string{".claude.json": `stub "{}\n"`})
}

func TestSecretsAreHiddenBehindLinks(t *testing.T) {
	s, home := surveyHome(t, `mkdir -p dotfiles/ssh dotfiles/config/gh keys
		echo SECRET | tee dotfiles/ssh/id keys/work dotfiles/config/gh/hosts.yml; echo Host > dotfiles/ssh-config
		ln -s dotfiles/ssh .ssh; ln -s dotfiles/config .config; ln -s ../../keys/work .ssh/work; ln -s ../ssh-config .ssh/config`)
	expectEntries(t, s, home, map[string]string{
		".ssh": `"dotfiles/ssh"`, "dotfiles/ssh/id": `stub ""`, "keys/work": `stub ""`,
		"dotfiles/config/gh/hosts.yml": `stub ""`, "dotfiles/ssh-config": "host's",
	})
}

func TestALinkCannotPassASecretOffAsSettings(t *testing.T) {
	s, home := surveyHome(t, `mkdir .ssh .kube; echo SECRET | tee .ssh/id .kube/config
		ln -s .ssh/id .npmrc; ln -s id .ssh/config; ln -s .kube .aws`)
	expectEntries(t, s, home, map[string]string{".ssh/id": `stub ""`, ".kube/config": `stub ""`})
}

func TestALargeSecretFolderGetsFewStubsAndKeepsItsSettings(t *testing.T) {
	s, home := surveyHome(t, `mkdir .ssh; cd .ssh; seq 1000 | xargs touch; echo host > known_hosts`)
	expectEntries(t, s, home, map[string]string{".ssh/known_hosts": `"host\n"`, ".ssh/999": "host's"})
	if stubs := len(sorted(s.areas).at(home + "/.ssh").stubs); stubs != maxStubs {
		t.Errorf("there are %d stubs", stubs)
	}
}
