package gateway

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/kerneltest"
	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// reports returns what each report of health says, as in "green green green green".
func (b *bench) reports() (colours, cause string) {
	b.t.Helper()
	cause = must(b.GetGatewayStatus(b.ctx, &controlv1.GetGatewayStatusRequest{}))(b.t).GetDatabaseError()
	own := must(b.Health(b.ctx, &openshellv1.HealthRequest{}))(b.t).GetStatus()
	standard := must(grpc_health_v1.NewHealthClient(b).Check(b.ctx, &grpc_health_v1.HealthCheckRequest{}))(b.t).GetStatus()
	up := -1.0
	for _, family := range must(b.registry.Gather())(b.t) {
		if family.GetName() == "openshell_gateway_database_up" {
			up = family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	colour := map[bool]string{true: "green", false: "red"}
	return fmt.Sprintf("%s %s %s %s", colour[cause == ""], colour[own == openshellv1.ServiceStatus_SERVICE_STATUS_HEALTHY],
		colour[standard == grpc_health_v1.HealthCheckResponse_SERVING], colour[up != 0]), cause
}

func (b *bench) turnsRed(cause string) {
	b.t.Helper()
	kerneltest.Eventually(b.t, "every report to show: "+cause, func() bool {
		colours, got := b.reports()
		return colours == "red red red red" && strings.HasPrefix(got, cause)
	})
}

func (b *bench) turnsGreen() {
	b.t.Helper()
	kerneltest.Eventually(b.t, "every report to be green", func() bool {
		colours, _ := b.reports()
		return colours == "green green green green"
	})
}

// changesFail makes more changes at once than there are connections. They must not wait in turn,
// which would take minutes.
func (b *bench) changesFail(cause string) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, 30*time.Second)
	defer cancel()
	expect := func(err error) {
		fails(b.t, err, codes.Unavailable, cause)
		equal(b.t, "the status has the detail", client.IsDatabaseUnavailable(err), true)
	}
	var calls sync.WaitGroup
	for range 60 {
		calls.Go(func() { expect(errorOf(b.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Name: b.name}))) })
		calls.Go(func() {
			batch := &submitted{Name: b.name, ProposedChunks: []*chunk{denial("lost.example", curl)}}
			expect(errorOf(b.SubmitPolicyAnalysis(ctx, batch)))
		})
	}
	calls.Wait()
}

// hold runs a statement in a transaction of another session, which lasts until release is called.
func hold(t *testing.T, driver, database, statement string) (release func()) {
	db := must(sql.Open(driver, database))(t)
	t.Cleanup(func() { db.Close() })
	tx := must(db.BeginTx(t.Context(), nil))(t)
	must(tx.ExecContext(t.Context(), statement))(t)
	return func() { equal(t, "the rollback", tx.Rollback(), nil) }
}

func TestALockedDatabaseFailsChangesButNotReads(t *testing.T) {
	t.Parallel()
	for driver, c := range map[string]struct {
		database  func(testing.TB) string
		statement string
	}{
		"sqlite": {sqliteFile, `UPDATE sandboxes SET name = name`},
		"pgx":    {pgtest.Start, `LOCK TABLE sandboxes IN EXCLUSIVE MODE`},
	} {
		t.Run(driver, func(t *testing.T) {
			t.Parallel()
			config := Config{Database: c.database(t)}
			b := start(t, config)
			id := b.propose(denial("example.com", curl))
			before := b.state()
			health := must(grpc_health_v1.NewHealthClient(b).Watch(b.ctx, &grpc_health_v1.HealthCheckRequest{}))(t)
			equal(t, "at first", must(health.Recv())(t).GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)

			release := hold(t, driver, config.Database, c.statement)
			equal(t, "what can be read", b.state(), before)
			equal(t, "starting another gateway", must(Open(b.ctx, config))(t).Close(), nil)
			b.changesFail("the database is locked by another")
			b.turnsRed("the database is locked by another")
			equal(t, "meanwhile", must(health.Recv())(t).GetStatus(), grpc_health_v1.HealthCheckResponse_NOT_SERVING)

			release()
			b.turnsGreen()
			equal(t, "afterwards", must(health.Recv())(t).GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
			equal(t, "what the failed calls have left", b.state(), before)
			b.approve(id)
		})
	}
}

func TestPostgresGoesAwayAndComesBack(t *testing.T) {
	t.Parallel()
	server := pgtest.StartServer(t)
	b := start(t, Config{Database: server.URL})
	stranger := b.holding("osh_unknown")
	server.Stop()
	b.changesFail("the database cannot be reached")
	b.turnsRed("the database cannot be reached")
	fails(t, errorOf(b.GetSandbox(b.ctx, &openshellv1.GetSandboxRequest{Name: b.name})), codes.Unavailable, "cannot be reached")
	equal(t, "what a stranger is told", fmt.Sprint(errorOf(stranger.Health(b.ctx, &openshellv1.HealthRequest{}))),
		"rpc error: code = Unavailable desc = the database cannot be reached, so no token can be checked")
	server.Start()
	b.turnsGreen()
	b.grant(denial("example.com", curl))
}

func TestAReadOnlyPostgresIsUnavailable(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	b := start(t, Config{Database: server})
	execute(t, server, `ALTER SYSTEM SET default_transaction_read_only = on`)
	execute(t, server, `SELECT pg_reload_conf()`)
	b.turnsRed("the database is a standby, or read-only")
	b.changesFail("the database is a standby, or read-only")
	execute(t, server, `ALTER SYSTEM RESET default_transaction_read_only`)
	execute(t, server, `SELECT pg_reload_conf()`)
	b.turnsGreen()
	b.grant(denial("example.com", curl))
}

func TestACommitThatIsNeverConfirmedFails(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	b := start(t, Config{Database: server})
	execute(t, server, `ALTER SYSTEM SET synchronous_standby_names = 'missing'`)
	execute(t, server, `SELECT pg_reload_conf()`)
	b.turnsRed("the database does not answer")
	fails(t, errorOf(b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: b.name})), codes.Unavailable, "may or may not be stored")
}

func TestARoleWithoutTemporaryTablesIsHealthy(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	execute(t, server, `CREATE ROLE plain LOGIN; GRANT ALL ON SCHEMA public TO plain; REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC`)
	colours, cause := start(t, Config{Database: server + "&user=plain"}).reports()
	equal(t, "the reports, with the cause "+cause, colours, "green green green green")
}

func TestGatewaysFollowAFailover(t *testing.T) {
	t.Parallel()
	first := pgtest.StartServer(t)
	start(t, Config{Database: first.URL}).stop() // so that the standby begins with the schema and the sandbox
	second := first.StartStandby()
	contains(t, "a standby alone", fmt.Sprint(errorOf(Open(t.Context(), Config{Database: second.URL}))), "is a standby")

	// Neither gateway polls, so only a notice can tell one of the other's change.
	here := start(t, Config{Database: pgtest.URLOf(second, first)}, patient)
	there := start(t, Config{Database: pgtest.URLOf(first, second)}, patient)
	first.Stop()
	here.turnsRed("the database is a standby")
	second.Promote()
	here.turnsGreen()
	there.turnsGreen()
	db := must(sql.Open("pgx", second.URL))(t)
	defer db.Close()
	kerneltest.Eventually(t, "both gateways to listen on the new primary", func() bool {
		var listeners int
		err := db.QueryRowContext(t.Context(), `SELECT COUNT(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'`).Scan(&listeners)
		return err == nil && listeners == 2
	})
	stream := there.watchPolicy(there.ctx, "")
	here.grant(denial("example.com", curl))
	equal(t, "the version that is pushed", must(stream.Recv())(t).GetConfig().GetVersion(), 2)
}
