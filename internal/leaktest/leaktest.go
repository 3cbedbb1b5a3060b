// Package leaktest fails a package's tests if they leave goroutines or descriptors behind.
// It is not part of the module's Go API.
package leaktest

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

// Main runs the tests and exits. It is the last call of TestMain.
func Main(m *testing.M) {
	before := descriptors()
	code := m.Run()
	if code != 0 {
		os.Exit(code)
	}
	debug.SetGCPercent(-1) // a finalizer would close what has leaked
	if err := goleak.Find(); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
	leaked := descriptors()
	for _, target := range before {
		if i := slices.Index(leaked, target); i >= 0 {
			leaked = slices.Delete(leaked, i, i+1)
		}
	}
	if len(leaked) > 0 {
		fmt.Fprintln(os.Stderr, "FAIL: descriptors are still open:", leaked)
		os.Exit(1)
	}
	os.Exit(0)
}

// descriptors returns what this process has open. It leaves out those that the runtime and the test framework keep.
func descriptors() []string {
	paths, _ := filepath.Glob("/proc/self/fd/*") // the pattern is well formed
	var targets []string
	for _, path := range paths {
		target, err := os.Readlink(path)
		isPoller := target == "anon_inode:[eventpoll]" || target == "anon_inode:[eventfd]"
		if err == nil && !isPoller && !strings.HasSuffix(target, "/testlog.txt") {
			targets = append(targets, target)
		}
	}
	return targets
}
