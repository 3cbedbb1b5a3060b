package gateway

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"

	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func reopeningKeepsEverything(t *testing.T, b *bench) {
	b.setBase(map[string]*rule{"r": allow("base.example", 443, curl)})
	b.grant(db("10.0.0.1"))
	batch := &submitted{Name: b.name, SenderId: "agent", BatchNumber: 1, ProposedChunks: []*chunk{db("10.0.0.2")}}
	must(b.SubmitPolicyAnalysis(b.ctx, batch))(t)
	read := func(b *bench) string { return fmt.Sprint(b.chunks(""), b.config(), b.revision(2), b.history()) }
	before := read(b)
	b.stop()
	b = start(t, Config{Database: b.server.config.Database})
	must(b.SubmitPolicyAnalysis(b.ctx, batch))(t)
	equal(t, "state", read(b), before)
}

func aNewerSchemaIsRefused(t *testing.T, b *bench) {
	execute(t, b.server.config.Database, `INSERT INTO goose_db_version (version_id, is_applied) VALUES (99999, TRUE)`)
	contains(t, "error", fmt.Sprint(errorOf(Open(b.ctx, Config{Database: b.server.config.Database}))), "from a newer openshell")
}

func TestGatewaysStartAtOnceOnPostgres(t *testing.T) {
	t.Parallel()
	config := Config{Database: pgtest.Start(t)}
	var starts errgroup.Group
	for range 3 {
		starts.Go(func() error {
			g, err := Open(t.Context(), config)
			if err != nil {
				return err
			}
			return g.Close()
		})
	}
	if err := starts.Wait(); err != nil {
		t.Fatal(err)
	}
}

func TestSQLitePathsHoldAnyCharacters(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a b?mode=ro#c%41&é:.db")
	start(t, Config{Database: path}).propose(denial("example.com", curl))
	for _, file := range []string{path, path + "-wal"} {
		equal(t, "mode", must(os.Stat(file))(t).Mode(), 0o600)
	}
}

func TestOpenNamesTheCauseAndNoPassword(t *testing.T) {
	folder := t.TempDir()
	garbage := filepath.Join(folder, "garbage")
	if err := os.WriteFile(garbage, bytes.Repeat([]byte("text "), 100), 0o600); err != nil {
		t.Fatal(err)
	}
	nowhere := "host=" + folder // a socket that nobody listens on
	for database, want := range map[string]string{
		"":                                    "no database",
		garbage:                               "not a database",
		filepath.Join(folder, "a", "db"):      "no such file",
		"mysql://u:hunter2@localhost/db":      "mysql:// is not a supported database",
		"postgres://u:hunter2@/db?" + nowhere: "open the Postgres database",
		"postgresql:///db?password=hunter2&" + nowhere:             "open the Postgres database",
		"postgres://u:hunter2%zz@/db?" + nowhere:                   "not valid",
		"postgres://u:hunter2@/db?connect_timeout=soon&" + nowhere: "not valid",
		"postgres://localhost:1/hunter2@x/db?" + nowhere:           "not valid",
	} {
		message := fmt.Sprint(errorOf(Open(t.Context(), Config{Database: database})))
		contains(t, database, message, want)
		equal(t, message+" holds the password", strings.Contains(message, "hunter2"), false)
	}
}

func TestStatusAndStandardServices(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t), Settings: map[string]string{"metrics": "off"}})
	conn := b.dial()
	health := must(grpc_health_v1.NewHealthClient(conn).Watch(b.ctx, &grpc_health_v1.HealthCheckRequest{Service: "openshell.v1.OpenShell"}))(t)
	equal(t, "health", must(health.Recv())(t).GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
	reflection := must(grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(b.ctx))(t)
	if err := reflection.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}}); err != nil {
		t.Fatal(err)
	}
	contains(t, "services", must(reflection.Recv())(t).String(), "openshell.control.v1.ControlService")

	report := func() (*controlv1.GetGatewayStatusResponse, openshellv1.ServiceStatus) {
		return must(b.GetGatewayStatus(b.ctx, &controlv1.GetGatewayStatusRequest{}))(t), must(b.Health(b.ctx, &openshellv1.HealthRequest{}))(t).GetStatus()
	}
	got, state := report()
	equal(t, "status", got, &controlv1.GetGatewayStatusResponse{Pid: int32(os.Getpid()), Version: got.GetVersion(), Caller: got.GetCaller(), Role: "admin", Settings: map[string]string{"metrics": "off"}})
	equal(t, "state", state, openshellv1.ServiceStatus_SERVICE_STATUS_HEALTHY)

	b.server.store.Close()
	got, state = report()
	contains(t, "database error", got.GetDatabaseError(), "closed")
	equal(t, "state without a database", state, openshellv1.ServiceStatus_SERVICE_STATUS_UNHEALTHY)
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, "0")), codes.Internal, "closed")

	b.stop() // with both streams open
	equal(t, "health at the end", must(health.Recv())(t).GetStatus(), grpc_health_v1.HealthCheckResponse_NOT_SERVING)
}

func TestAPanicFailsOnlyItsCall(t *testing.T) {
	var log bytes.Buffer
	g := start(t, Config{Database: sqliteFile(t), Logger: slog.New(slog.NewTextHandler(&log, nil))}).server
	_, err := g.interceptCall(t.Context(), &grpc_health_v1.HealthCheckRequest{}, &grpc.UnaryServerInfo{FullMethod: grpc_health_v1.Health_Check_FullMethodName}, func(context.Context, any) (any, error) { panic("broken") })
	fails(t, err, codes.Internal, "its log says why")
	contains(t, "log", log.String(), "panic=broken")
}

func TestDecisionsAreCountedAndLogged(t *testing.T) {
	var log bytes.Buffer
	b := start(t, Config{Database: sqliteFile(t), Logger: slog.New(slog.NewTextHandler(&log, nil))}, impatient)
	b.watchPolicy(b.ctx, "agent")
	id := b.grant(denial("example.com", "/tmp/a\nb"))
	b.approve(id)
	b.reject(id)
	b.propose(denial("example.com", curl))
	err := testutil.GatherAndCompare(b.registry, strings.NewReader(`
# HELP openshell_decisions_total Proposals that were approved, rejected or revoked.
# TYPE openshell_decisions_total counter
openshell_decisions_total{decision="approved",sandbox="box"} 1
openshell_decisions_total{decision="revoked",sandbox="box"} 1
# HELP openshell_pending_chunks Proposals that wait for review.
# TYPE openshell_pending_chunks gauge
openshell_pending_chunks{sandbox="box"} 1
`), "openshell_decisions_total", "openshell_pending_chunks")
	if err != nil {
		t.Error(err)
	}
	must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: b.name}))(t)
	left := must(b.registry.Gather())(t)
	equal(t, "a metric names the deleted sandbox", strings.Contains(fmt.Sprint(left), `"box"`), false)
	equal(t, "pushes", left[len(left)-1].GetMetric()[0].GetHistogram().GetSampleCount(), 2)

	b.stop()
	equal(t, "decision lines", strings.Count(log.String(), "msg=review"), 2)
	contains(t, "log", log.String(), `decision=revoked sandbox=box chunk=`+id+` host=example.com port=443 binary="/tmp/a\nb"`)
}

func TestAPanicInAGroupCommitIsLogged(t *testing.T) {
	var log bytes.Buffer
	var armed atomic.Bool
	b := start(t, Config{Database: sqliteFile(t), Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(g *Gateway) {
		g.hub.Forward = func(string, watch.Topics) {
			if armed.Swap(false) {
				panic("broken")
			}
		}
	})
	armed.Store(true)
	must(b.SubmitPolicyAnalysis(b.ctx, lastBatch))(t)
	equal(t, "hits", each(b.chunks(""), (*chunk).GetTotalHits), []int64{1})
	b.stop()
	contains(t, "log", log.String(), "panic=broken stack=")
}
