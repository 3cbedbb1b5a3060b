package store

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const (
	pingPause      = time.Second
	pingTimeout    = 5 * time.Second
	reconnectPause = 100 * time.Millisecond
)

// A primary is the Postgres server that takes writes.
type primary struct {
	config *pgx.ConnConfig
	// alive ends when the server is lost. Its cause is an UnavailableError.
	alive context.Context
	lose  context.CancelCauseFunc
}

func newPrimary(config *pgx.ConnConfig) *primary {
	alive, lose := context.WithCancelCause(context.Background())
	return &primary{config, alive, lose}
}

// bind returns a context that also ends when the server is lost, and then has that as its cause.
func (p *primary) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	follow := func() { cancel(context.Cause(p.alive)) }
	if p.alive.Err() != nil {
		follow() // AfterFunc would do so only a moment later
	}
	stop := context.AfterFunc(p.alive, follow)
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// A monitor finds the primary among a URL's hosts, and pings it on a connection of its own.
// So a transaction needs no time limit: it may take as long as it likes while the server answers.
type monitor struct {
	hosts []*pgx.ConnConfig
	// current is the last primary, which may have been lost. It is nil until connect has succeeded.
	current atomic.Pointer[primary]
}

// splitHosts returns one config for each host. pgx keeps a host's tries with and without TLS side by side.
func splitHosts(config *pgx.ConnConfig) (hosts []*pgx.ConnConfig) {
	first := &pgconn.FallbackConfig{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}
	var host *pgx.ConnConfig
	for _, try := range slices.Insert(slices.Clone(config.Fallbacks), 0, first) {
		if host != nil && host.Host == try.Host && host.Port == try.Port {
			host.Fallbacks = append(host.Fallbacks, try)
			continue
		}
		host = config.Copy()
		host.Host, host.Port, host.TLSConfig, host.Fallbacks = try.Host, try.Port, try.TLSConfig, nil
		hosts = append(hosts, host)
	}
	return hosts
}

// connect makes the first host that takes writes the current primary.
func (m *monitor) connect(ctx context.Context) (*pgx.Conn, error) {
	var failures []error
	for _, host := range m.hosts {
		conn, err := pgx.ConnectConfig(ctx, host)
		if err != nil {
			failures = append(failures, err)
			continue
		}
		last := m.current.Load()
		if last == nil || last.config != host || last.alive.Err() != nil {
			m.replace(newPrimary(host), &UnavailableError{causeUnreachable, errors.New("its primary has changed")})
		}
		return conn, nil
	}
	return nil, unavailable(errors.Join(failures...))
}

// replace ends the work that is under way on the last primary, with a cause.
func (m *monitor) replace(next *primary, cause error) {
	last := m.current.Swap(next)
	if last != nil {
		last.lose(cause)
	}
}

// fail makes all work fail with a cause, until connect succeeds.
func (m *monitor) fail(cause error) {
	lost := newPrimary(m.current.Load().config)
	lost.lose(cause)
	m.replace(lost, cause)
}

// run watches conn, and then its successors, until ctx ends. It calls lost after the end of each.
func (m *monitor) run(ctx context.Context, conn *pgx.Conn, lost func()) {
	for conn != nil {
		err := pingUntilFailure(ctx, conn)
		_ = conn.Close(ctx)
		// A connection that was only closed, as by a pooler, says nothing about the others.
		if causeOf(err) != causeUnreachable {
			m.fail(unavailable(err))
		}
		lost()
		conn = m.reconnect(ctx)
	}
}

// reconnect returns nil if ctx ends first.
func (m *monitor) reconnect(ctx context.Context) *pgx.Conn {
	for pause := reconnectPause; ctx.Err() == nil; pause = min(2*pause, pingPause) {
		conn, err := m.connect(ctx)
		if err == nil {
			return conn
		}
		m.fail(err)
		sleep(ctx, pause)
	}
	return nil
}

func pingUntilFailure(ctx context.Context, conn *pgx.Conn) error {
	for {
		sleep(ctx, pingPause)
		pinging, cancel := context.WithTimeout(ctx, pingTimeout)
		err := pgconn.ValidateConnectTargetSessionAttrsReadWrite(pinging, conn.PgConn())
		cancel()
		if err != nil {
			return err
		}
	}
}

// unavailable is like classify for an error that can only be the database's.
func unavailable(err error) error {
	err = classify(err)
	if IsUnavailable(err) {
		return err
	}
	return &UnavailableError{causeUnreachable, err}
}

func sleep(ctx context.Context, length time.Duration) {
	select {
	case <-time.After(length):
	case <-ctx.Done():
	}
}
