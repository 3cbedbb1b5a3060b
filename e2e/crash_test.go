package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/pgtest"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// The gateway is killed while it decides without pause, so each kill is likely to fall inside a transaction.
func TestAKillDuringAnApprovalLeavesTheDatabaseWhole(t *testing.T) {
	for name, database := range map[string]func(testing.TB) string{"sqlite": func(testing.TB) string { return "" }, "postgres": pgtest.Start} {
		t.Run(name, func(t *testing.T) {
			l := newBareLab(t)
			l = l.with("OPENSHELL_DATABASE=" + database(t)).up()
			l.curl("https://host[1-4].example.com")
			l.call("down").succeeds()
			moments := rand.New(rand.NewPCG(1, 2))
			for range 8 {
				gateway := l.serve("gateway")
				proposals := l.checkWhole()
				decided := make(chan struct{}, 1)
				go l.toggle(proposals, decided)
				<-decided
				time.Sleep(time.Duration(moments.IntN(20_000)) * time.Microsecond) // the moment of the kill, not a wait
				kill(gateway)
				for range decided {
				}
			}
			l.serve("gateway")
			l.checkWhole()
		})
	}
}

// toggle flips proposals until the gateway is gone.
func (l *lab) toggle(proposals []proposal, decided chan<- struct{}) {
	defer close(decided)
	gateway := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer gateway.Close()
	for i := range 100_000 {
		var err error
		id := proposals[i%len(proposals)].ID
		if i/len(proposals)%2 == 0 {
			_, err = gateway.ApproveDraftChunk(context.Background(), &openshellv1.ApproveDraftChunkRequest{Name: l.name, ChunkId: id})
		} else {
			_, err = gateway.RejectDraftChunk(context.Background(), &openshellv1.RejectDraftChunkRequest{Name: l.name, ChunkId: id})
		}
		if err != nil {
			return
		}
		select {
		case decided <- struct{}{}:
		default:
		}
	}
}

// checkWhole checks that statuses, history and revisions tell one story.
func (l *lab) checkWhole() []proposal {
	l.Helper()
	type entry struct {
		Type  string `json:"event_type"`
		Chunk string `json:"chunk_id"`
	}
	revisions, last := 1, map[string]string{}
	for _, e := range decoded[struct{ Entries []entry }](l.call("rule", "history", l.name, "-o", "json")).Entries {
		last[e.Chunk] = e.Type
		if e.Type == "approved" || e.Type == "revoked" {
			revisions++
		}
	}
	active := l.call("policy", "get", l.name, "-o", "json").prints(fmt.Sprintf(`"version": %d,`, revisions)).stdout
	proposals := l.proposals()
	for _, c := range proposals {
		approved := c.Status == "approved"
		l.expect(approved == (last[c.ID] == "approved") && approved == strings.Contains(active, c.Host), "%v was last %s, and the policy is %s", c, last[c.ID], active)
	}
	l.expect(len(proposals) == 4, "the chunks are %q", proposals)
	return proposals
}
