package confine

import (
	"net"
	"os"
	"slices"
	"testing"
)

func TestSocketNamesKeepTheirSpaces(t *testing.T) {
	const table = `Num       RefCount Protocol Flags    Type St Inode Path
0000000000000000: 00000002 00000000 00010000 0001 01   812 /srv/my  app/socket
0000000000000000: 00000003 00000000 00000000 0001 03 91234
0000000000000000: 00000002 00000000 00010000 0001 01 91235 @abstract
0000000000000000: 00000002 00000000 00010000 0001 01 91236 relative
`
	if got, want := socketNames(table), []string{"/srv/my  app/socket", "relative"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestASocketIsFoundAfterItWasRenamed(t *testing.T) {
	t.Chdir(t.TempDir())
	listener, err := net.Listen("unix", "first")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if err := os.Rename("first", "second"); err != nil {
		t.Fatal(err)
	}
	if got := socketsAt([]string{"first"}); !slices.Equal(got, []string{"second"}) {
		t.Errorf("got %q", got)
	}
}
