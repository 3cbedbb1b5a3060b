// Package kerneltest runs a package's tests as root, in network and mount
// namespaces of their own, with no route out. It is not part of the module's Go API.
package kerneltest

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const insideVariable = "KERNELTEST_INSIDE"

// Isolate is the first call of TestMain. As root it starts the test binary anew
// in the namespaces, and returns only there.
func Isolate() {
	if os.Geteuid() != 0 {
		return
	}
	if os.Getenv(insideVariable) != "" {
		if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}); err != nil {
			panic(err)
		}
		return
	}
	// A run would pass on what the tests have inherited, as from make or a CI runner.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		panic(err)
	}
	runtime.LockOSThread() // the death signal follows the thread
	again := exec.Command("/proc/self/exe", os.Args[1:]...)
	again.Env = append(os.Environ(), insideVariable+"=1")
	again.Stdin, again.Stdout, again.Stderr = os.Stdin, os.Stdout, os.Stderr
	again.SysProcAttr = &syscall.SysProcAttr{
		Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL,
	}
	err := again.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
		fmt.Fprintln(os.Stderr, "make namespaces for the tests:", err)
	}
	os.Exit(again.ProcessState.ExitCode())
}

// Isolated reports whether Isolate has made the namespaces.
func Isolated() bool { return os.Getenv(insideVariable) != "" }

// Require skips a test that cannot have the kernel to itself. Under CI it fails instead.
func Require(t testing.TB) {
	t.Helper()
	if !Isolated() {
		Skip(t, "this test needs root; run: make test")
	}
}

// Skip skips a test, or fails it under CI.
func Skip(t testing.TB, why string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatal(why)
	}
	t.Skip(why)
}

// Timeout bounds every wait. It is long enough for an emulated machine.
const Timeout = 90 * time.Second

// Eventually waits until a condition holds.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
