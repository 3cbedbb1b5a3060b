package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

const outageMetrics = "127.0.0.1:19467"

// begin starts a command, and returns a function that waits for it. The limit only tells an error from a hang.
func (l *lab) begin(args ...string) (wait func() outcome) {
	ctx, cancel := context.WithTimeout(l.Context(), 30*time.Second)
	var stdout, stderr bytes.Buffer
	cmd := l.command(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	check(cmd.Start())
	return func() outcome {
		defer cancel()
		_ = cmd.Wait() // the outcome has the status
		return outcome{l.TB, cmd.Args, cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	}
}

// allFail runs some command lines side by side. Each must fail, and name a cause in plain words.
func (l *lab) allFail(cause string, lines ...string) {
	l.Helper()
	var waits []func() outcome
	for _, line := range lines {
		waits = append(waits, l.begin(strings.Fields(strings.ReplaceAll(line, "NAME", l.name))...))
	}
	for _, wait := range waits {
		done := wait()
		done.expect(done.code > 0, "a failure").says(cause).omits("rpc error").omits("desc =")
	}
}

// showsDatabaseFault checks status and the metric. With an empty cause, it waits for both to be well.
func (l *lab) showsDatabaseFault(cause string) {
	l.Helper()
	wanted := "openshell_gateway_database_up 0"
	if cause == "" {
		l.eventually("the database to work", func() bool { return l.call("status").code == 0 })
		wanted = "openshell_gateway_database_up 1"
	} else {
		l.call("status").exits(1).prints(cause)
		l.call("status", "-o", "json").exits(1).prints(`"database_error": "` + cause)
	}
	response, err := http.Get("http://" + outageMetrics + "/metrics")
	check(err)
	defer response.Body.Close()
	l.expect(bytes.Contains(must(io.ReadAll(response.Body)), []byte(wanted)), "the metrics lack %q", wanted)
}

// holdLock has a database's shell run some statements, and stay in their transaction until release is called.
func (l *lab) holdLock(statements string, shell ...string) (release func()) {
	cmd := l.command(l.Context(), shell[0], shell[1:]...)
	input, output := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	l.background(cmd)
	must(fmt.Fprintln(input, statements, "SELECT 'held';"))
	must(output.Read(make([]byte, 1)))
	return func() { input.Close() }
}

func TestCommandsWhileSQLiteIsLocked(t *testing.T) {
	l := newBareLab(t).up("--metrics", outageMetrics)
	p := l.probe()
	p.gets("tcp('a.example.com')", "EPERM")
	proposed := l.proposal("a.example.com")

	release := l.holdLock("BEGIN IMMEDIATE;", "sqlite3", "-bail", "-cmd", ".timeout 30000", l.home+"/data/openshell.db")
	p.gets("tcp('b.example.com')", "EPERM")
	l.begin("rule", "get", l.name)().succeeds().prints("a.example.com").says("the database is locked")
	l.begin("policy", "get", l.name)().succeeds()
	l.begin("rule", "history", l.name)().succeeds()
	const cause = "the database is locked by another process"
	l.allFail(cause, "run --name NAME true", "rule approve NAME --chunk-id "+proposed.ID, "gateway token create t --role viewer")
	l.showsDatabaseFault(cause)

	release()
	l.showsDatabaseFault("")
	l.proposal("b.example.com", " x1 ")
	l.approve(proposed)
	p.gets("ping(tcp('a.example.com'))", "x")
}

// smallDisk mounts a file system in memory. fill leaves it no room, and returns how to undo that.
func (l *lab) smallDisk() (folder string, fill func() (free func())) {
	folder = l.in("disk").directory
	check(unix.Mount("disk", folder, "tmpfs", 0, "size=24m,mode=777"))
	l.Cleanup(func() { check(unix.Unmount(folder, unix.MNT_DETACH)) })
	return folder, func() func() {
		err := os.WriteFile(folder+"/filler", make([]byte, 24<<20), 0o600)
		l.expect(errors.Is(err, unix.ENOSPC), "the disk is not full: %v", err)
		return func() { check(os.Remove(folder + "/filler")) }
	}
}

func TestAFullDiskShowsAndLosesNoDenial(t *testing.T) {
	for name, databaseOn := range map[string]func(l *lab, folder string) string{
		"sqlite": func(_ *lab, folder string) string { return folder + "/openshell.db" },
		"postgres": func(l *lab, folder string) string {
			server := pgtest.Start(l.TB)
			var data unix.Stat_t
			check(unix.Stat(must(url.Parse(server)).Query().Get("host"), &data))
			check(os.Chown(folder, int(data.Uid), int(data.Gid)))
			l.exec("psql", server, "-c", "CREATE TABLESPACE small LOCATION '"+folder+"'",
				"-c", "CREATE DATABASE small TABLESPACE small").succeeds()
			return server + "&dbname=small"
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newBareLab(t)
			folder, fill := l.smallDisk()
			l.with("OPENSHELL_DATABASE="+databaseOn(l, folder)).up("--metrics", outageMetrics)
			p := l.probe()
			l.showsDatabaseFault("")

			free := fill()
			const cause = "the database's disk is full"
			l.showsDatabaseFault(cause)
			p.gets("tcp('a.example.com')", "EPERM")
			var rules []string
			for i := range 3000 {
				rules = append(rules, allow(fmt.Sprintf("host: %s.example.com, port: %d", rand.Text(), i+1), curl))
			}
			large := l.file("large.yaml", policyText(rules...))
			if name == "sqlite" { // which keeps room for what may take access away
				l.call("policy", "set", l.name, "--policy", large).succeeds()
			} else {
				l.allFail(cause, "policy set NAME --policy "+large)
			}
			l.call("policy", "get", l.name).succeeds()

			free()
			l.showsDatabaseFault("")
			l.proposal("a.example.com", " x1 ")
		})
	}
}

// dropPackets drops what the lab's own namespace sends and an nftables expression matches, until restore is called.
func (l *lab) dropPackets(match string) (restore func()) {
	l.exec("nft", "add table inet outage; add chain inet outage in { type filter hook input priority 0; };"+
		"add rule inet outage in "+match+" drop").succeeds()
	restore = func() { _ = exec.Command("nft", "delete table inet outage").Run() } // it may be gone already
	l.Cleanup(restore)
	return restore
}

func TestCommandsWhilePostgresPacketsAreDropped(t *testing.T) {
	l := newBareLab(t)
	server := pgtest.StartOnLoopback(t)
	l.with("OPENSHELL_DATABASE="+server.URL).up("--metrics", outageMetrics)
	p := l.probe()

	restore := l.dropPackets("tcp dport 5432")
	p.gets("tcp('a.example.com')", "EPERM")
	const cause = "the database does not answer"
	l.allFail(cause, "run --name NAME true", "rule get NAME", "policy get NAME", "sandbox list", "term NAME")
	l.showsDatabaseFault(cause)
	restore()
	l.showsDatabaseFault("")
	proposed := l.proposal("a.example.com", " x1 ")

	// Only one connection is lost, in the middle of its transaction.
	release := l.holdLock("BEGIN; LOCK TABLE tokens IN EXCLUSIVE MODE;", "psql", "-qAt", server.URL)
	waiting := l.begin("gateway", "token", "create", "t", "--role", "viewer")
	var port string
	l.eventually("the call to wait", func() bool {
		const waiter = "SELECT client_port FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
		port = strings.TrimSpace(l.exec("psql", "-At", server.URL, "-c", waiter).stdout)
		return port != ""
	})
	l.dropPackets("tcp dport " + port)
	waiting().exits(1).says(cause)
	release()
	l.approve(proposed)
}

func TestAGatewayLeavesAPrimaryThatFallsSilent(t *testing.T) {
	l := newBareLab(t)
	primary := pgtest.StartOnLoopback(t)
	standby := primary.StartStandby()
	l.with("OPENSHELL_DATABASE=postgres://postgres@/postgres?port=5432&host=127.0.0.1," + standby.Folder).up()
	p := l.probe()
	l.eventually("the standby to have the sandbox", func() bool {
		return strings.Contains(l.exec("psql", "-At", standby.URL, "-c", "SELECT name FROM sandboxes").stdout, l.name)
	})
	l.dropPackets("tcp dport 5432")
	p.gets("tcp('a.example.com')", "EPERM")
	standby.Promote()
	l.eventually("the new primary", func() bool { return l.call("status").code == 0 })
	l.approve(l.proposal("a.example.com", " x1 "))
	l.eventually("the approval", func() bool { return p.try("ping(tcp('a.example.com'))") == "x" })
}

func TestCommandsWhileTheDaemonIsSuspended(t *testing.T) {
	l := newBareLab(t).up()
	p := l.probe()
	connected := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer connected.Close()
	pid := int(must(connected.GetGatewayStatus(t.Context(), &controlv1.GetGatewayStatusRequest{})).GetPid())
	check(unix.Kill(pid, unix.SIGSTOP))
	resume := func() { check(unix.Kill(pid, unix.SIGCONT)) }
	t.Cleanup(resume)
	const cause = "it does not answer"
	l.allFail(cause, "run --name NAME true", "rule get NAME", "rule get", "status", "up --detach", "down", "term")
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	_, err := connected.GetGatewayStatus(ctx, &controlv1.GetGatewayStatusRequest{})
	l.expect(strings.HasPrefix(client.CauseOf(status.Convert(err)), cause), "on an open connection: %v", err)
	p.awaitNotice("the daemon has stopped")
	resume()
	l.run("true").succeeds()
	p.gets("tcp('a.example.com')", "EPERM")
	l.proposal("a.example.com")
}

func TestAHostOfAFleetShowsItsGatewaysDatabase(t *testing.T) {
	f := newFleet(t)
	token := f.token("host", "--role", "agent", "--sandbox", f.name)
	host := f.host("host", "OPENSHELL_GATEWAY_ENDPOINT="+bothGateways, "OPENSHELL_GATEWAY_TOKEN="+token)
	p := host.probe()
	f.postgres.Stop()
	p.gets("tcp('a.example.com')", "EPERM")
	host.call("status").exits(1).prints("the database cannot be reached")
	host.run("true").exits(125).says("the database cannot be reached").omits("cannot reach its gateway")
	f.postgres.Start()
	f.eventually("the database to work", func() bool { return f.call("status").code == 0 })
	f.proposal("a.example.com", " x1 ")
}
