package store

import (
	"context"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/openshell/openshell/internal/pgtest"
)

func openWithBox(t *testing.T, database string) *Store {
	t.Helper()
	s, err := Open(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	if err := s.Update(t.Context(), func(tx Tx) error { return tx.InsertSandbox(Sandbox{ID: "box", Name: "box"}) }); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestLongWorkIsNotCutAndIsNoFault(t *testing.T) {
	t.Parallel()
	for name, database := range map[string]func(testing.TB) string{
		"sqlite":   func(t testing.TB) string { return filepath.Join(t.TempDir(), "gateway.db") },
		"postgres": pgtest.Start,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := openWithBox(t, database(t))
			locked := make(chan struct{})
			var work errgroup.Group
			work.Go(func() error {
				return s.Update(t.Context(), func(tx Tx) error {
					sandbox, err := tx.LockSandbox(ByID("box"))
					close(locked)
					if err != nil {
						return err
					}
					time.Sleep(commitTimeout + time.Second) // the work itself, which outlasts every limit
					return tx.SaveSandbox(sandbox)
				})
			})
			<-locked
			work.Go(func() error { return s.Check(t.Context(), "gateway") })
			for range 2 * poolSize {
				work.Go(func() error {
					return s.Update(t.Context(), func(tx Tx) error {
						_, err := tx.LockSandbox(ByName("box"))
						return err
					})
				})
			}
			if err := work.Wait(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestConnectionsThatPostgresHasJustClosedFailNoCall(t *testing.T) {
	t.Parallel()
	database := pgtest.Start(t)
	s := openWithBox(t, database)
	admin, err := pgx.Connect(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	defer admin.Close(t.Context())
	const closeOthers = `SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE lower(query) = 'commit'`
	// The driver pings a connection only if it was last used over a second ago, or has been used only once.
	for range 3 {
		for range 2 {
			for _, transact := range []func(context.Context, func(Tx) error) error{s.View, s.Update} {
				if err := transact(t.Context(), func(Tx) error { return nil }); err != nil {
					t.Fatal(err)
				}
			}
		}
		if closed, err := admin.Exec(t.Context(), closeOthers); err != nil || closed.RowsAffected() != 2 {
			t.Fatal(closed, err)
		}
	}
}

func TestThoseInAQueueFailWithItsHead(t *testing.T) { synctest.Test(t, failWithTheHead) }

func failWithTheHead(t *testing.T) {
	p := &pool{slots: make(chan struct{}, 1)}
	stuck := &UnavailableError{causeSilent, ErrConflict}
	began := make(chan struct{})
	go p.withSlot(t.Context(), func() error { //nolint:errcheck // it is stuck
		close(began)
		time.Sleep(2 * longQueueWait) // the wait for a lock
		return stuck
	})
	<-began
	succeed := func() error { return nil }
	if err := p.withSlot(t.Context(), succeed); !IsUnavailable(err) {
		t.Errorf("one that had waited got %v", err)
	}
	if err := p.withSlot(t.Context(), succeed); err != nil {
		t.Errorf("one that came later got %v", err)
	}
}
