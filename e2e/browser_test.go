package e2e

import (
	"fmt"
	"net/http"
	"os"
	"testing"
)

func TestChromiumWorksWithItsOwnSandbox(t *testing.T) {
	const chromium = "/usr/lib/chromium/chromium"
	if _, err := os.Stat(chromium); err != nil {
		t.Skip("Debian's package chromium is not installed")
	}
	l := newLab(t).as(bob)
	outside.route("/page", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<script>document.write(6 * 7)</script>") })
	l.setRules(allow("host: api.example.com, port: 80", chromium))
	const browse = chromium + " --headless --disable-gpu --dump-dom http://api.example.com/page; exit $?"
	l.shell(browse).fails().says("need --nested")
	l.nested(browse).succeeds().prints("42")
}
