package privatecopy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
)

func TestMain(m *testing.M) {
	kerneltest.Isolate()
	m.Run()
}

// overlay is a real overlay of one layer, whose host's folder also stands for the home folder.
type overlay struct {
	Layer
	t     *testing.T
	store Store
	owner Owner
	// view is where the overlay is mounted.
	view string
}

// newOverlay fills the host's folder with a shell script, and mounts a layer over it.
func newOverlay(t *testing.T, onHost string) *overlay {
	kerneltest.Require(t)
	top := t.TempDir()
	must(t, unix.Mount("tmpfs", top, "tmpfs", 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount(top, unix.MNT_DETACH)) })
	o := &overlay{t: t, store: Store(filepath.Join(top, "store")), owner: Owner{"id", 1000}, view: filepath.Join(top, "view")}
	var err error
	o.Layer, err = o.store.Layer(o.owner, filepath.Join(top, "home"), "", false)
	must(t, err)
	for _, folder := range []string{o.Path, o.Upper(), o.view} {
		must(t, os.Mkdir(folder, 0o755))
	}
	o.host(onHost)
	o.mount()
	return o
}

func (o *overlay) mount() {
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on,index=off,metacopy=off", o.Path, o.Upper(), o.Work())
	must(o.t, unix.Mount("overlay", o.view, "overlay", 0, options))
}

func (o *overlay) whileUnmounted(change func()) {
	must(o.t, unix.Unmount(o.view, 0))
	change()
	o.mount()
}

func (o *overlay) host(script string) {
	o.t.Helper()
	o.shell(o.Path, script)
}

func (o *overlay) run(script string) string {
	o.t.Helper()
	return o.shell(o.view, script)
}

func (o *overlay) shell(folder, script string) string {
	o.t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = folder
	output, err := cmd.CombinedOutput()
	if err != nil {
		o.t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

func (o *overlay) isWellKnown(path string) bool { return IsWellKnown(path, o.Path) }

// nextStart returns a time that files' times can tell from all that has happened.
func nextStart(t *testing.T) time.Time {
	before := time.Now()
	kerneltest.Eventually(t, "the file clock", func() bool { return byFileClock(time.Now()).After(before) })
	return time.Now()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
