package bpf

import (
	"crypto/rand"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/kerneltest"
)

func TestMain(m *testing.M) {
	kerneltest.Isolate()
	m.Run()
}

const (
	python    = "/usr/bin/python3"
	proxyPort = 3128
)

// A rig is the hooks on a cgroup of the test's own.
type rig struct {
	testing.TB
	*Hooks
	top  cgroup.Group
	pins string

	heard   sync.Mutex
	denials []Denial
	files   []FileRefusal
	// held has the connects that the hooks have held. The rig refuses none, and completes none.
	held []Attempt
}

func must[T comparable](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newPausedRig returns a rig that reads no events before Start.
func newPausedRig(t testing.TB) *rig {
	kerneltest.Require(t)
	r := &rig{TB: t, top: must(cgroup.Root()).Child("hooks-test-" + rand.Text()), pins: filepath.Join(t.TempDir(), "pins")}
	check(t, r.top.Create())
	t.Cleanup(func() {
		check(t, r.top.Destroy())
		if r.Hooks != nil {
			check(t, r.Close())
		}
		check(t, Unpin(r.pins))
	})
	r.attach()
	return r
}

func newRig(t *testing.T) *rig {
	r := newPausedRig(t)
	r.Start(r)
	return r
}

func (r *rig) attach() {
	hooks, err := Open(string(r.top), r.pins)
	if err != nil {
		r.Fatalf("%+v", err)
	}
	r.Hooks = hooks
	check(r.TB, r.Activate())
}

func (r *rig) Denied(d Denial) {
	r.heard.Lock()
	defer r.heard.Unlock()
	r.denials = append(r.denials, d)
}

func (r *rig) Connecting(_ Flow, _ []byte, by Attempt) {
	r.heard.Lock()
	defer r.heard.Unlock()
	r.held = append(r.held, by)
}

func (*rig) Abandoned(Flow)                 {}
func (*rig) Failed(PermitID, syscall.Errno) {}
func (*rig) Referred(DroppedPacket)         {}
func (*rig) Asked(Query)                    {}
func (*rig) Acknowledged(Flow)              {}

// takeHeld returns the connects that were held since the last call.
func (r *rig) takeHeld() []Attempt {
	check(r.TB, r.FlushSocketEvents())
	r.heard.Lock()
	defer r.heard.Unlock()
	held := r.held
	r.held = nil
	return held
}

// swept returns the denials since the last call.
func (r *rig) swept() []Denial {
	check(r.TB, r.Sweep())
	r.heard.Lock()
	defer r.heard.Unlock()
	denials := r.denials
	r.denials = nil
	return denials
}

func (r *rig) onlyDenial() Denial {
	r.Helper()
	denials := r.swept()
	if len(denials) != 1 {
		r.Fatalf("want one denial, got %+v", denials)
	}
	return denials[0]
}

func total(denials []Denial) (count uint64) {
	for _, d := range denials {
		count += d.Count
	}
	return count
}

type testRun struct {
	testing.TB
	id    RunID
	group *os.File
}

func (r *rig) newRun(sandbox SandboxID) testRun {
	return r.newRunAs(Run{Sandbox: sandbox, ProxyPort: proxyPort})
}

func (r *rig) newRunAs(how Run) testRun {
	group := r.top.Child(rand.Text())
	check(r.TB, group.Create())
	run := testRun{r.TB, RunID(must(group.ID())), must(group.Open())}
	r.Cleanup(func() { run.group.Close() })
	check(r.TB, r.AddRun(run.id, how))
	return run
}

func (r testRun) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(r.group.Fd())}
	return cmd
}

func (r testRun) output(name string, args ...string) string {
	out, _ := r.command(name, args...).CombinedOutput()
	return strings.TrimSpace(string(out))
}

// try runs Python statements, each with fresh errors, and returns "ok" or the errno's name for each.
func (r testRun) try(statements ...string) []string {
	const driver = `
import errno, sys
from socket import *
setdefaulttimeout(60)
for statement in sys.argv[1:]:
    try:
        exec(statement)
        print("ok")
    except OSError as e:
        print(errno.errorcode.get(e.errno, repr(e)))
`
	return strings.Split(r.output(python, append([]string{"-c", driver}, statements...)...), "\n")
}

// expect takes pairs of a statement and what try should say of it.
func (r testRun) expect(pairs ...string) {
	r.Helper()
	var statements, want []string
	for pair := range slices.Chunk(pairs, 2) {
		statements, want = append(statements, pair[0]), append(want, pair[1])
	}
	if got := r.try(statements...); !slices.Equal(got, want) {
		r.Errorf("%s\n got %q\nwant %q", strings.Join(statements, "\n"), got, want)
	}
}

func listen(t testing.TB, address string) *net.TCPListener {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	listener := must(config.Listen(t.Context(), "tcp", address)).(*net.TCPListener)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func addressOf(addr net.Addr) netip.AddrPort { return netip.MustParseAddrPort(addr.String()) }

func (r *rig) serve(service Service, address string) *net.TCPListener {
	listener := listen(r.TB, address)
	registerErr := r.Register(service, listener, addressOf(listener.Addr()))
	check(r.TB, registerErr)
	return listener
}

func (r *rig) accept(listener net.Listener) (Attempt, bool) {
	conn := must(listener.Accept())
	defer conn.Close()
	return r.TakeFlow(addressOf(conn.RemoteAddr()), addressOf(conn.LocalAddr()))
}
