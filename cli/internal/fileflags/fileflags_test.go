package fileflags

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestPathsLoseTheLinksThatNoRunCouldHaveMade(t *testing.T) {
	home, _ := filepath.EvalSymlinks(t.TempDir())
	setUp := exec.Command("sh", "-ec", "mkdir shop keys out; ln -s keys .ssh; ln -s ../keys shop/cache; ln -s ../keys out/inner")
	setUp.Dir = home
	if output, err := setUp.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for _, c := range []struct {
		paths Paths
		want  string
	}{
		{Paths{Read: []string{"~/.ssh/"}, Write: []string{"../new"}, Hide: []string{"cache"}}, "[~/new] [~/keys] [~/keys]"},
		{Paths{Write: []string{"cache"}}, "could have made"},
		{Paths{Write: []string{"~/out"}, Read: []string{"~/out/inner"}}, "could have made"},
		{Paths{Read: []string{"missing"}}, `--read "missing": no such file`},
		{Paths{Write: []string{""}}, "empty"},
		{Paths{Write: []string{"/"}}, "--host-files"},
	} {
		rules, err := c.paths.Rules(home+"/shop", home)
		got := strings.ReplaceAll(fmt.Sprint(rules.GetWrite(), rules.GetRead(), rules.GetHide(), err), home, "~")
		if !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s, want %s", c.paths, got, c.want)
		}
	}
}
