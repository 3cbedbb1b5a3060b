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
	"strings"
	"syscall"
	"testing"
)

// Server is one that lasts until its test ends.
type Server struct {
	// URL is that of an empty database.
	URL string
	// Programs is the folder of pgbench and its like.
	Programs string
	// Folder holds the server's Unix socket, its log, and its files under "data".
	Folder string

	t       testing.TB
	owner   *syscall.Credential
	options string
}

const socketOnly = "-c listen_addresses= -c fsync=off"

// Start is like StartServer, and returns the URL.
func Start(t testing.TB) string {
	t.Helper()
	return StartServer(t).URL
}

// StartServer runs a server from the system's Postgres package. It listens on a Unix
// socket only. Without Postgres the test is skipped, or fails if CI is set.
func StartServer(t testing.TB) Server {
	t.Helper()
	return start(t, socketOnly)
}

// StartOnLoopback is like StartServer, for a test with a network namespace of its own. Its commits are durable.
func StartOnLoopback(t testing.TB) Server {
	t.Helper()
	server := start(t, "-c listen_addresses=127.0.0.1")
	server.URL = "postgres://postgres@127.0.0.1:5432/postgres?sslmode=disable"
	return server
}

// StartStandby runs a read-only copy that follows the server, on a Unix socket only.
func (s Server) StartStandby() Server {
	s.t.Helper()
	standby := prepare(s.t, socketOnly)
	standby.run("pg_basebackup", "--host", s.Folder, "--username=postgres",
		"--write-recovery-conf", "--checkpoint=fast", "--no-sync")
	standby.Start()
	return standby
}

// URLOf returns a URL that names the Unix sockets of some servers, in their order.
func URLOf(servers ...Server) string {
	var folders []string
	for _, server := range servers {
		folders = append(folders, server.Folder)
	}
	return "postgres://postgres@/postgres?" + url.Values{"host": {strings.Join(folders, ",")}, "port": {"5432"}}.Encode()
}

// Start starts a server that is stopped.
func (s Server) Start() { s.control("start") }

// Stop stops it without a checkpoint.
func (s Server) Stop() { s.control("stop") }

// Crash stops it without a checkpoint, and starts it again.
func (s Server) Crash() { s.control("restart") }

// Promote makes a standby take writes.
func (s Server) Promote() { s.control("promote") }

func start(t testing.TB, options string) Server {
	t.Helper()
	s := prepare(t, options)
	s.run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
	s.Start()
	return s
}

// prepare returns a server that has no files yet.
func prepare(t testing.TB, options string) Server {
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
	s := Server{Programs: programs, Folder: folder, t: t, owner: handOver(t, folder), options: options}
	s.URL = URLOf(s)
	t.Cleanup(func() {
		if _, err := os.Stat(filepath.Join(folder, "data", "postmaster.pid")); err == nil {
			s.Stop()
		}
	})
	return s
}

func (s Server) control(action string) {
	s.t.Helper()
	s.run("pg_ctl", "--wait", "--log", s.log(), "--mode=immediate", "--options", s.options+" -k "+s.Folder, action)
}

func (s Server) log() string { return filepath.Join(s.Folder, "log") }

func (s Server) run(program string, args ...string) {
	s.t.Helper()
	args = append([]string{"--pgdata", filepath.Join(s.Folder, "data")}, args...)
	command := exec.Command(filepath.Join(s.Programs, program), args...)
	command.Dir, command.Env = s.Folder, []string{"LC_ALL=C", "PATH=" + os.Getenv("PATH")}
	command.SysProcAttr = &syscall.SysProcAttr{Credential: s.owner}
	if output, err := command.CombinedOutput(); err != nil {
		logged, _ := os.ReadFile(s.log())
		s.t.Fatalf("%s: %v\n%s%s", program, err, output, logged)
	}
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
