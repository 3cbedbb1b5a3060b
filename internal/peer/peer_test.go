package peer

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestThePeerOfASocketWithALongPathIsKnown(t *testing.T) {
	folder := filepath.Join(t.TempDir(), strings.Repeat("deep", 50))
	if err := os.Mkdir(folder, 0o700); err != nil {
		t.Fatal(err)
	}
	listener, err := Listen(folder + "/s.sock")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	conn, err := Dial(t.Context(), folder+"/s.sock")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if p, err := Of(conn); err != nil || p.PID != os.Getpid() || int(p.UID) != os.Geteuid() || !p.OnHost {
		t.Errorf("got %+v, %v", p, err)
	}
}
