package e2e

import (
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestTheReadmesLoop(t *testing.T) {
	l := newBareLab(t).as(alice).with("OPENSHELL_HOME=")
	t.Cleanup(func() { l.as(0).call("down") })
	block := regexp.MustCompile("(?s)```sh\n(python3 -m http.server 8000.*?)```").FindSubmatch(must(os.ReadFile("../README.md")))
	l.expect(block != nil, "the README has no loop")
	var outcomes []outcome
	for line := range strings.Lines(string(block[1])) {
		if server, _, inBackground := strings.Cut(line, " &"); inBackground {
			l.background(l.command(t.Context(), bash, "-c", "exec "+server))
			l.eventually("the server", func() bool {
				conn, err := net.Dial("tcp", "127.0.0.1:8000")
				return err == nil && conn.Close() == nil
			})
		} else {
			outcomes = append(outcomes, l.exec(bash, "-c", line))
		}
	}
	l.expect(len(outcomes) == 5, "the loop has %d steps", len(outcomes))
	outcomes[0].fails().says("denied localhost:8000 for "+curl, "1 proposal")
	outcomes[1].succeeds().prints("pending", "localhost:8000", "curl")
	outcomes[2].succeeds()
	outcomes[3].succeeds().prints("200 OK")
	outcomes[4].succeeds().prints("stopped")
}

func TestTheDemo(t *testing.T) {
	l := newBareLab(t)
	l.with("TMPDIR="+l.directory).exec(must(filepath.Abs("../scripts/demo.sh")), program).succeeds().prints("Hello from the host.", "host: localhost")
	// Its folder holds the pins, which are unmounted after its cgroup has gone.
	l.expect(len(must(os.ReadDir(l.directory))) == 0, "the demo left its folder behind")
}
