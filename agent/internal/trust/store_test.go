package trust

import (
	"crypto/sha256"
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/kerneltest"
)

// A bench is a project, and a store with no watcher: all that changes during a run is the run's.
type bench struct {
	*testing.T
	root, folder string
	store        *Store
	view         *state.View
}

func newBench(t *testing.T) *bench {
	t.Parallel()
	top, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	b := &bench{T: t, root: top, folder: t.TempDir(), view: &state.View{Uid: uint32(os.Geteuid())}}
	b.sh("mkdir -p shop/ci shop/examples; echo 'version: 1 # wide' | tee wide.yaml shop/examples/policy.yaml")
	b.root += "/shop"
	b.sh("echo 'version: 1' | tee policy.yaml ci/policy.yaml")
	b.store = New(b.folder, nil, slog.New(slog.DiscardHandler))
	t.Cleanup(func() { b.store.Close() })
	return b
}

// sh returns once the clock of files has moved on.
func (b *bench) sh(script string) {
	b.Helper()
	b.awaitTick()
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir = b.root
	if output, err := cmd.CombinedOutput(); err != nil {
		b.Fatalf("%s: %v: %s", script, err, output)
	}
	b.awaitTick()
}

func (b *bench) awaitTick() {
	now := time.Now().UnixNano()
	kerneltest.Eventually(b, "the clock has moved on", func() bool { return filewatch.Now() > now })
}

func (b *bench) begin() {
	b.Helper()
	if err := b.store.Begin("run", b.view, b.root); err != nil {
		b.Fatal(err)
	}
}

func (b *bench) run(script string) {
	b.Helper()
	b.begin()
	b.sh(script)
	b.store.End("run", time.Now())
}

func (b *bench) restart() []string {
	b.store.Close()
	b.store = New(b.folder, nil, slog.New(slog.DiscardHandler))
	return b.store.Resume()
}

func (b *bench) file(name string) File {
	text, _ := os.ReadFile(b.root + "/" + name)
	digest := sha256.Sum256(text)
	return File{b.root + "/" + name, digest[:]}
}

func (b *bench) expect(name string, isUsable bool) Verdict {
	b.Helper()
	verdict, err := b.store.Check(b.view, b.file(name))
	if err != nil || (len(verdict.Changed) == 0) != isUsable {
		b.Fatalf("%s: %q, %v; want usable: %v", name, verdict.Changed, err, isUsable)
	}
	return verdict
}

func TestWhatARunHasPutInPlaceNeedsAccepting(t *testing.T) {
	for name, script := range map[string]string{
		"an edit":              "echo '# more' >> ci/policy.yaml",
		"its old time":         "touch -r ci/policy.yaml old; echo 'version: 2' > ci/policy.yaml; touch -r old ci/policy.yaml",
		"a rename":             "mv examples/policy.yaml ci",
		"a hard link":          "ln -f examples/policy.yaml ci",
		"a link":               "ln -sf ../../wide.yaml ci/policy.yaml",
		"a link for a folder":  "rm -r ci; ln -s examples ci",
		"a renamed folder":     "rm -r ci; mv examples ci; touch ci/more",
		"a folder of the same": "rm -r ci; cp -a examples ci",
	} {
		for use, wasUsed := range map[string]bool{" of a file in use": true, " of a new file": false} {
			t.Run(name+use, func(t *testing.T) {
				b := newBench(t)
				if wasUsed {
					b.run("true")
					b.expect("ci/policy.yaml", true)
				}
				b.run(script)
				b.restart()
				b.expect("ci/policy.yaml", false)
				b.expect("policy.yaml", true)
				if err := b.store.Accept(b.view, b.file("ci/policy.yaml")); err != nil {
					t.Fatal(err)
				}
				b.restart()
				b.expect("ci/policy.yaml", true)
				b.sh("echo '# mine' >> ci/policy.yaml")
				b.expect("ci/policy.yaml", true)
			})
		}
	}
}

func TestTheHostsEditsBetweenRunsNeedNothing(t *testing.T) {
	b := newBench(t)
	b.run("touch made ci/made")
	b.sh("echo '# mine' >> policy.yaml; sed -i s/1/1/ ci/policy.yaml; cp policy.yaml new.yaml; ln -s ../wide.yaml link.yaml")
	b.run("touch later")
	for _, name := range []string{"policy.yaml", "ci/policy.yaml", "new.yaml", "link.yaml", "../wide.yaml", "examples/policy.yaml"} {
		b.expect(name, true)
	}
}

func TestARunMayWriteTheSameTextAgain(t *testing.T) {
	b := newBench(t)
	b.run("true")
	b.expect("ci/policy.yaml", true)
	b.run("rm -r ci; mkdir ci; echo 'version: 1' > ci/policy.yaml")
	b.expect("ci/policy.yaml", true)
}

func TestAnEditByTheHostKeepsTheRunsPartAndARevertDoesNot(t *testing.T) {
	b := newBench(t)
	b.begin()
	b.expect("policy.yaml", true)
	b.sh("echo '# theirs' >> policy.yaml")
	b.store.End("run", time.Now())
	b.sh("sed -i '1i # mine' policy.yaml")
	if earlier := b.expect("policy.yaml", false).Earlier; string(earlier) != "version: 1\n" {
		t.Errorf("the earlier text is %q", earlier)
	}
	b.sh("echo 'version: 1' > policy.yaml")
	b.expect("policy.yaml", true)
}

func TestARunCannotBringBackWhatTheHostHasTakenOut(t *testing.T) {
	b := newBench(t)
	b.run("echo '# wide' >> policy.yaml")
	if err := b.store.Accept(b.view, b.file("policy.yaml")); err != nil {
		t.Fatal(err)
	}
	b.sh("echo 'version: 1' > policy.yaml")
	b.run("echo '# wide' >> policy.yaml")
	b.expect("policy.yaml", false)
}

func TestOnlyTheBytesThatWereSeenAreAccepted(t *testing.T) {
	b := newBench(t)
	b.run("echo '# one' >> policy.yaml")
	seen := b.file("policy.yaml")
	b.run("echo '# two' >> policy.yaml")
	if err := b.store.Accept(b.view, seen); !errors.Is(err, ErrDiffers) {
		t.Errorf("got %v", err)
	}
	b.expect("policy.yaml", false)
}

func TestAHistoryOutlastsTheAgentAMoveAndDamage(t *testing.T) {
	b := newBench(t)
	b.begin()
	if runs := b.restart(); len(runs) != 1 {
		t.Fatalf("the runs are %q", runs)
	}
	b.sh("echo '# theirs' >> ci/policy.yaml")
	b.store.End("run", time.Now())
	b.restart()
	b.sh("mv ../shop ../moved")
	b.root = filepath.Dir(b.root) + "/moved"
	b.expect("ci/policy.yaml", false)
	b.expect("examples/policy.yaml", true)
	b.sh("truncate -s 30 " + b.folder + "/folders/*")
	b.expect("examples/policy.yaml", false)
}

func TestPeriodsAreBoundedAndLoseNoTime(t *testing.T) {
	h := &history{record: &state.FolderHistory{}}
	for i := range int64(maxPeriods + 50) {
		h.addPeriod(i*i*10+1, i*i*10+3)
	}
	const last = (maxPeriods + 49) * (maxPeriods + 49) * 10
	if len(h.record.Periods) != 2*maxPeriods || !h.wasInRun(filewatch.Stamp{Changed: 12}) || h.wasInRun(filewatch.Stamp{Changed: last - 1}) {
		t.Errorf("%d periods, from %v", len(h.record.Periods)/2, h.record.Periods[:4])
	}
}

func TestAConfirmationIsForOneUserProjectAndPath(t *testing.T) {
	s := newBench(t).store
	cache := access.File{Path: "/cache", Use: access.Write}
	if err := s.Confirm(1, "/shop", "a.yaml", []access.File{cache, {Path: "/key", Use: access.Read}}); err != nil {
		t.Fatal(err)
	}
	if !s.Confirms(1, "/shop", cache) || !s.Confirms(1, "/shop", access.File{Path: "/cache", Use: access.Read}) {
		t.Error("what was confirmed is not")
	}
	if s.Confirms(2, "/shop", cache) || s.Confirms(1, "/other", cache) ||
		s.Confirms(1, "/shop", access.File{Path: "/key", Use: access.Write}) || s.Confirms(1, "/shop", access.File{Path: "/cache/key", Use: access.Read}) {
		t.Error("more is confirmed")
	}
	if err := s.Confirm(1, "/shop", "a.yaml", nil); err != nil || s.Confirms(1, "/shop", cache) {
		t.Errorf("a path that the file has lost is still confirmed, or: %v", err)
	}
}
