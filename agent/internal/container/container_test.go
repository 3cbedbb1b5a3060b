package container

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/cgroup"
)

var id = strings.Repeat("0123456789abcdef", 4)

func write(t *testing.T, path, content string) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestAContainerWithNoProcessHasItsID(t *testing.T) {
	for group, want := range map[string]string{
		"/gone/docker-" + id + ".scope": id[:12], "/gone/libpod-" + id + "/container": id[:12], "/gone/" + id: id[:12],
		"/gone/shop.service": "", "/gone/" + id + "0": "",
	} {
		if got := Describe(cgroup.Group(group)); got != want {
			t.Errorf("%s: got %q, want %q", group, got, want)
		}
	}
}

func TestDockersRecordIsFoundFromTheBundle(t *testing.T) {
	bundle, folder := filepath.Join(t.TempDir(), id), filepath.Join(t.TempDir(), id)
	write(t, bundle+"/config.json", `{"mounts": [{"source": "proc"}, {"source": "/srv/hosts"}, {"source": "`+folder+`/hosts"}]}`)
	write(t, folder+"/config.v2.json", `{"Name": "/db\u001b[2J", "Config": {"Image": "postgres:17"}}`)
	c := container{id: id}
	c.readDocker(bundle)
	if got := c.String(); !strings.HasPrefix(got, "db") || !strings.HasSuffix(got, " (image postgres:17)") || strings.Contains(got, "\x1b") {
		t.Errorf("got %q", got)
	}
}

func TestPodmansRecordIsFoundFromConmon(t *testing.T) {
	store := t.TempDir()
	write(t, store+"/containers.json", `[{"id": "other", "metadata": "{\"image-name\": \"other\"}"}, {"id": "`+id+`", "metadata": "{\"image-name\": \"shop:1\"}"}]`)
	for of, want := range map[string]string{id: "web (image shop:1)", "another": id[:12]} {
		c := container{id: id}
		c.readPodman([]string{"conmon", "-c", of, "-n", "web", "-b", filepath.Join(store, id, "userdata")})
		if got := c.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
