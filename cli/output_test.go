package cli

import (
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func TestProposalTable(t *testing.T) {
	now := time.UnixMilli(1_800_000_000_000)
	before := func(d time.Duration) int64 { return now.Add(-d).UnixMilli() }
	got := proposalTable([]*openshellv1.PolicyChunk{
		{Id: "3f9a1c2e-1", Status: apiconst.Pending, Host: "example.com", Port: 443, Binary: curlPath, HitCount: 1, Confidence: 0.65, LastSeenMs: before(2 * time.Second)},
		{
			Id: "77c0aaaa-2", Status: apiconst.Approved, Host: "fd00::1", Port: 80, Binary: "/tmp/curl", TotalHits: new(int64(5_000_000_000)), Confidence: 0.45,
			LastSeenMs: before(3 * time.Hour), SupersedesChunkId: "3f9a1c2e-1", SecurityNotes: "A private address.",
		},
	}, now).String()
	want := `ID        STATUS    ENDPOINT         PROGRAM    HITS        CONFIDENCE  LAST SEEN
3f9a1c2e  pending   example.com:443  curl       1           65%         2s ago
77c0aaaa  approved  [fd00::1]:80     /tmp/curl  5000000000  45%         3h ago
          follow-up to 3f9a1c2e
          ! A private address.
`
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestListedIDsAreUnique(t *testing.T) {
	proposals := []*openshellv1.PolicyChunk{{Id: "aaaaaaaa-b1x"}, {Id: "cccccccc-000"}, {Id: "aaaaaaaa-b2x"}}
	if got := uniqueIDLength(proposals); got != len("aaaaaaaa-b1") {
		t.Errorf("got %d", got)
	}
}

func TestALongProgramKeepsBothEnds(t *testing.T) {
	got := present.Program("/home/" + strings.Repeat("é", 4000) + "/tool")
	if len([]rune(got)) > 50 || !strings.HasPrefix(got, "/home/") || !strings.HasSuffix(got, "/tool") {
		t.Errorf("got %q", got)
	}
}

func TestDiffLines(t *testing.T) {
	if got := diffLines("a\nb\nc\n", "a\nc\nd\n"); got != " a\n-b\n c\n+d\n" {
		t.Errorf("got %q", got)
	}
}

func TestSuggestedCommandsAreQuoted(t *testing.T) {
	a := &app{home: "/tmp/it's a; b"}
	if got, want := a.commandLine("rule", "get"), `openshell rule get --home '/tmp/it'\''s a; b'`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
