package store

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/migrations"
)

const (
	// For each host of the URL.
	connectTimeout = 4 * time.Second
	// How long a connection's packets may go unacknowledged.
	tcpTimeout = 8 * time.Second
	// How long TryUpdate waits for a lock.
	shortLockTimeout = 500 * time.Millisecond

	// Sequential scans are off, because a plan that was made for a small table is kept when that grows.
	// The timeout frees the locks of a gateway that vanishes in mid-transaction.
	everySession = `SET enable_seqscan = off; SET jit = off; SET idle_in_transaction_session_timeout = '60s';`
	genericPlans = `SET plan_cache_mode = force_generic_plan;`
)

func openPostgres(ctx context.Context, address string) (*Store, error) {
	config, err := parsePostgresURL(address)
	if err != nil {
		return nil, err
	}
	m := &monitor{hosts: splitHosts(config)}
	conn, err := m.connect(ctx)
	if err != nil {
		return nil, fmt.Errorf("open the Postgres database: %w", err)
	}
	s := &Store{
		readers:      newPool(m.openDB(waitForLocks(lockTimeout)), poolSize),
		writers:      newPool(m.openDB(waitForLocks(lockTimeout)), poolSize),
		groupCommits: newPool(m.openDB(waitForLocks(shortLockTimeout)+genericPlans), 1),
		checks:       newPool(m.openDB(waitForLocks(checkLockTimeout)), 1),
		postgres:     m,
	}
	monitoring, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { m.run(monitoring, conn, s.closeIdle) })
	s.stopMonitor = func() {
		cancel()
		running.Wait()
	}
	if err := s.migratePostgres(ctx); err != nil {
		s.Close()
		return nil, fmt.Errorf("open the Postgres database: %w", err)
	}
	return s, nil
}

// migratePostgres waits for locks without a limit, since other gateways may be at work.
func (s *Store) migratePostgres(ctx context.Context) error {
	db := s.postgres.openDB("")
	defer db.Close()
	ctx, release := s.bind(ctx)
	defer release()
	return explain(ctx, migrations.Postgres(ctx, db))
}

func parsePostgresURL(address string) (*pgx.ConnConfig, error) {
	config, err := pgx.ParseConfig(address)
	if missing, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("read a file that the database URL names: %w", missing)
	}
	// A parser's message quotes the URL, and a password with a bare / or @ spills into other parts.
	if err != nil || strings.Contains(config.Database, "@") ||
		(strings.Contains(config.Host, "@") && !filepath.IsAbs(config.Host)) {
		return nil, errors.New("the database URL is not valid; " +
			"want postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded")
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connectTimeout)
	// A standby is of no use even for reading: it may still have what the primary has revoked.
	config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	// The monitor does not see the loss of a single connection, as when a firewall forgets it.
	dialer := net.Dialer{
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: tcpTimeout / 2, Interval: time.Second},
		Control:         setTCPTimeout,
	}
	config.DialFunc = dialer.DialContext
	return config, nil
}

func setTCPTimeout(network, _ string, conn syscall.RawConn) error {
	if network == "unix" {
		return nil
	}
	var optionErr error
	err := conn.Control(func(fd uintptr) {
		optionErr = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(tcpTimeout.Milliseconds()))
	})
	if err != nil {
		return err
	}
	return optionErr
}

func waitForLocks(limit time.Duration) string {
	return fmt.Sprintf(`SET lock_timeout = %d;`, limit.Milliseconds())
}

// openDB returns connections to whichever server is the primary when each is made.
func (m *monitor) openDB(settings string) *sql.DB {
	choosePrimary := func(_ context.Context, config *pgx.ConnConfig) error {
		*config = *m.current.Load().config
		return nil
	}
	applySettings := func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, everySession+settings)
		return err
	}
	return stdlib.OpenDB(*m.hosts[0], stdlib.OptionBeforeConnect(choosePrimary), stdlib.OptionAfterConnect(applySettings))
}
