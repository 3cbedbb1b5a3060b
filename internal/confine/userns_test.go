package confine

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestEachSettingThatForbidsUserNamespacesIsNamed(t *testing.T) {
	const limit = "user/max_user_namespaces"
	for want, files := range map[string]map[string]string{
		"":                            {limit: "100", "kernel/unprivileged_userns_clone": "1"},
		"CONFIG_USER_NS":              {},
		"max_user_namespaces=":        {limit: "0"},
		"unprivileged_userns_clone=1": {limit: "100", "kernel/unprivileged_userns_clone": "0"},
		"apparmor_restrict_unprivileged_userns=0": {limit: "100", "kernel/apparmor_restrict_unprivileged_userns": "1"},
	} {
		sysctls := t.TempDir()
		for name, value := range files {
			path := filepath.Join(sysctls, name)
			if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(path, []byte(value+"\n"), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		got := HostObstacle(sysctls)
		if (got == nil) != (want == "") || (got != nil && !strings.Contains(got.Remedy, want)) {
			t.Errorf("%v: got %v, want a remedy with %q", files, got, want)
		}
	}
}
