package store

import (
	"errors"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/openshell/openshell/internal/pgtest"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func TestSQLite(t *testing.T)   { testStore(t, filepath.Join(t.TempDir(), "gateway.db")) }
func TestPostgres(t *testing.T) { testStore(t, pgtest.Start(t)) }

func testStore(t *testing.T, database string) {
	s, err := Open(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	update := func(t *testing.T, want error, write func(Tx) error) {
		t.Helper()
		if err := s.Update(t.Context(), write); !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
	}
	update(t, nil, func(tx Tx) error { return tx.InsertSandbox(Sandbox{ID: "box", Name: "box"}) })

	t.Run("a conflict is tried five times and leaves nothing", func(t *testing.T) {
		attempts := 0
		update(t, ErrConflict, func(tx Tx) error {
			attempts++
			if err := tx.InsertRevision("box", Revision{Version: 1}); err != nil {
				t.Errorf("attempt %d: %v", attempts, err)
			}
			return tx.InsertRevision("box", Revision{Version: 1})
		})
		if attempts != 5 {
			t.Errorf("%d attempts", attempts)
		}
	})

	t.Run("indexes keep one chunk and one pending follow-up for an access", func(t *testing.T) {
		for i, c := range []struct {
			origin Origin
			parent string
			want   error
		}{
			{FromDenial, "", nil},
			{FromDenial, "", ErrConflict},
			{Offered, "", nil},
			{Offered, "", nil},
			{FromDenial, "0", nil},
			{FromDenial, "0", ErrConflict},
		} {
			update(t, c.want, func(tx Tx) error {
				return tx.InsertProposal(&Proposal{
					ID: fmt.Sprint(i), SandboxID: "box", Status: Pending, Origin: c.origin, ParentID: c.parent,
					Key: Key{Kind: Network, Host: "example.com", Port: 443, Binary: "/usr/bin/curl"}, Rule: &sandboxv1.NetworkPolicyRule{},
				})
			})
		}
	})

	t.Run("agents that are long gone are forgotten", func(t *testing.T) {
		update(t, nil, func(tx Tx) error {
			err := errors.Join(tx.AddWatcher(Watcher{SandboxID: "box", AgentID: "quiet", GatewayID: "g"}), tx.AddWatcher(Watcher{SandboxID: "box", AgentID: "old"}), tx.RenewGateway("g", 9))
			for agent, heardMs := range map[string]int64{"old": 1, "quiet": 1, "recent": 9} {
				err = errors.Join(err, tx.SaveAcknowledgement("box", Acknowledgement{AgentID: agent, Version: 1}, heardMs))
			}
			if err = errors.Join(err, tx.ForgetWatchers(5), tx.ForgetAgents(5)); err != nil {
				return err
			}
			acks, err := tx.Acknowledgements("box", 1)
			if len(acks) != 2 || acks[0].AgentID != "quiet" || acks[1].AgentID != "recent" {
				t.Errorf("remembered: %v", acks)
			}
			return err
		})
	})

	t.Run("a sandbox takes its records with it", func(t *testing.T) {
		update(t, nil, func(tx Tx) error { return tx.DeleteSandbox("box") })
		update(t, ErrNotFound, func(tx Tx) error {
			_, err := one(tx, onlyColumn[string], `SELECT sandbox_id FROM draft_policy_chunks UNION SELECT sandbox_id FROM acknowledgements`)
			return err
		})
	})
}
