// Package pgtest starts throwaway Postgres servers for tests. It is not part of
// the module's Go API.
package pgtest

import (
	"cmp"
	"net/url"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
)

// Server is one that lasts until its test ends.
type Server struct {
	// URL is that of an empty database.
	URL string
	// Programs is the folder of pgbench and its like.
	Programs string
	// Crash stops it without a checkpoint, and starts it again.
	Crash func()
}

// Start runs a server from the system's Postgres package, and returns its URL. It listens on a Unix
// socket only. Without Postgres the test is skipped, or fails if CI is set.
func Start(t testing.TB) string {
	t.Helper()
	return start(t, "-c listen_addresses= -c fsync=off").URL
}

// StartOnLoopback is like Start, for a test with a network namespace of its own. Its commits are durable.
func StartOnLoopback(t testing.TB) Server {
	t.Helper()
	server := start(t, "-c listen_addresses=127.0.0.1")
	server.URL = "postgres://postgres@127.0.0.1:5432/postgres?sslmode=disable"
	return server
}

func start(t testing.TB, options string) Server {
	t.Helper()
	programs := findPrograms()
	if programs == "" && os.Getenv("CI") != "" {
		t.Fatal("CI needs Postgres: initdb and pg_ctl were not found")
	} else if programs == "" {
		t.Skip("Postgres is not installed: initdb and pg_ctl were not found")
	}
	// Not t.TempDir: its path can be too long for a socket, and closed to the server's user.
	folder, err := os.MkdirTemp("/tmp", "pgtest")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	owner := handOver(t, folder)
	data, log := filepath.Join(folder, "data"), filepath.Join(folder, "log")
	run := func(program string, args ...string) {
		t.Helper()
		command := exec.Command(filepath.Join(programs, program), append([]string{"--pgdata", data}, args...)...)
		command.Dir, command.Env = folder, []string{"LC_ALL=C", "PATH=" + os.Getenv("PATH")}
		command.SysProcAttr = &syscall.SysProcAttr{Credential: owner}
		if output, err := command.CombinedOutput(); err != nil {
			logged, _ := os.ReadFile(log)
			t.Fatalf("%s: %v\n%s%s", program, err, output, logged)
		}
	}
	run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
	control := func(action string) {
		run("pg_ctl", "--wait", "--log", log, "--mode=immediate", "--options", options+" -k "+folder, action)
	}
	control("start")
	t.Cleanup(func() { run("pg_ctl", "--wait", "--mode=immediate", "stop") })
	return Server{"postgres://postgres@/postgres?" + url.Values{"host": {folder}, "port": {"5432"}}.Encode(), programs, func() { control("restart") }}
}

// findPrograms returns the folder of the server's programs, which Debian keeps off PATH, or "".
func findPrograms() string {
	if path, err := exec.LookPath("pg_ctl"); err == nil {
		path, _ = filepath.EvalSymlinks(path) // it has just been found
		return filepath.Dir(path)
	}
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/pg_ctl")
	if len(found) == 0 {
		return ""
	}
	return filepath.Dir(slices.MaxFunc(found, func(a, b string) int { return cmp.Or(len(a)-len(b), cmp.Compare(a, b)) }))
}

// handOver gives a folder to an unprivileged user if the test runs as root, which
// Postgres refuses to. It returns that user, or nil.
func handOver(t testing.TB, folder string) *syscall.Credential {
	t.Helper()
	if os.Geteuid() != 0 {
		return nil
	}
	account, err := user.Lookup("nobody")
	if err != nil {
		t.Fatal(err)
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	if err := cmp.Or(uidErr, gidErr); err != nil {
		t.Fatal(err)
	}
	if err := os.Chown(folder, uid, gid); err != nil {
		t.Fatal(err)
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}
