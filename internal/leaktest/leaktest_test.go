package leaktest

import (
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

func TestMain(m *testing.M) { Main(m) }

// The test runs itself as a child, which leaves behind what this variable names.
const leakVariable = "LEAKTEST_LEAK"

func TestOnlyALeakFailsThePackage(t *testing.T) {
	if kind := os.Getenv(leakVariable); kind != "" {
		leak(t, kind)
		return
	}
	for kind, want := range map[string]string{
		"nothing":    "",
		"goroutine":  "found unexpected goroutines",
		"descriptor": "descriptors are still open: [socket:",
		"duplicate":  "descriptors are still open: [/dev/null]",
	} {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), leakVariable+"="+kind, "GORACE=atexit_sleep_ms=0")
		output, err := child.CombinedOutput()
		if (err == nil) != (want == "") || !strings.Contains(string(output), want) {
			t.Errorf("%s: got %v and %q, want %q", kind, err, output, want)
		}
	}
}

func leak(t *testing.T, kind string) {
	var err error
	switch kind {
	case "nothing": // this starts the runtime's poller, which is no leak
		var listener net.Listener
		listener, err = net.Listen("tcp", "127.0.0.1:0")
		if err == nil {
			listener.Close()
		}
	case "goroutine":
		go func() { select {} }()
	case "descriptor":
		_, err = syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	case "duplicate":
		_, err = syscall.Dup(syscall.Stdin)
	}
	if err != nil {
		t.Fatal(err)
	}
}
