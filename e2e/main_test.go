package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
)

// The accounts that the lab adds to its own /etc. Alice may use sudo, Bob is in
// the group openshell, and Eve is neither.
const (
	alice = 4201
	bob   = 4202
	eve   = 4203
)

var (
	// scratch holds all that the tests write, and is open to every user.
	scratch string
	// program is the static build. daemonProgram has the race detector under `make test`.
	program, daemonProgram string
	outside                *world
	curl, bash, python     string
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "client" {
		runClient(os.Args[1], os.Args[2], os.Args[3:])
		return
	}
	kerneltest.Isolate()
	if !kerneltest.Isolated() {
		os.Exit(m.Run())
	}
	os.Exit(runInLab(m))
}

func runInLab(m *testing.M) (code int) {
	scratch = must(os.MkdirTemp("/tmp", "e2e"))
	defer os.Remove(scratch)
	check(unix.Mount("scratch", scratch, "tmpfs", 0, "mode=755"))
	defer unix.Unmount(scratch, unix.MNT_DETACH) //nolint:errcheck // the namespace ends anyway
	curl, bash, python = must(filepath.EvalSymlinks("/usr/bin/curl")), must(filepath.EvalSymlinks("/bin/bash")), must(filepath.EvalSymlinks("/usr/bin/python3"))
	build()
	ownSystemFolders()
	outside = newWorld()
	code = m.Run()
	stopSharedDaemon()
	for _, report := range must(filepath.Glob(scratch + "/race.*")) {
		fmt.Fprintf(os.Stderr, "FAIL: the daemon has a data race:\n%s", must(os.ReadFile(report)))
		code = 1
	}
	return code
}

func build() {
	program = scratch + "/bin/openshell"
	daemonProgram = program
	// The Makefile builds them, so that root does not write to the user's caches.
	if given := os.Getenv("E2E_PROGRAM"); given != "" {
		setUp("install", "-D", given, program)
		if given = os.Getenv("E2E_DAEMON"); given != "" {
			daemonProgram = scratch + "/race/openshell"
			setUp("install", "-D", given, daemonProgram)
		}
		return
	}
	setUp("env", "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-o", program, "..")
}

// ownSystemFolders lets the tests change /etc, and use the default instance, unseen by the machine.
func ownSystemFolders() {
	etc := scratch + "/etc"
	setUp("cp", "-a", "/etc", etc)
	check(unix.Mount(etc, "/etc", "", unix.MS_BIND, ""))
	for _, folder := range []string{"/run", "/var/lib", "/var/cache"} {
		check(unix.Mount("lab", folder, "tmpfs", 0, "mode=755"))
	}
	check(unix.Mount("lab", "/dev/shm", "tmpfs", 0, "mode=1777"))
	replaceFile("/etc/resolv.conf", "nameserver "+resolverIP+"\n")
	replaceFile("/etc/hosts", "127.0.0.1 localhost "+must(os.Hostname())+"\n"+privateIP+" printer.example.org\n")
	replaceFile("/etc/sudoers", "Defaults env_reset, !fqdn, secure_path="+searchPath()+"\nalice ALL=(ALL) NOPASSWD: ALL\n")
	replaceFile("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\nsshd:x:4200:65534::/:/bin/false\n")
	replaceFile("/etc/group", "root:x:0:\nnogroup:x:65534:\nopenshell:x:4300:bob\n")
	replaceFile("/etc/shadow", "root:*:::::::\n")
	for name, id := range map[string]int{"alice": alice, "bob": bob, "eve": eve} {
		home := scratch + "/" + name
		appendFile("/etc/passwd", fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh\n", name, id, id, home))
		appendFile("/etc/group", fmt.Sprintf("%s:x:%d:\n", name, id))
		appendFile("/etc/shadow", name+":*:::::::\n")
		check(os.Mkdir(home, 0o755))
		check(os.Chown(home, id, id))
	}
}

func searchPath() string { return filepath.Dir(program) + ":/usr/sbin:/usr/bin:/sbin:/bin" }

// replaceFile renames a new file into place, as network managers do.
func replaceFile(path, content string) {
	check(os.WriteFile(path+".new", []byte(content), 0o644))
	check(os.Rename(path+".new", path))
}

func appendFile(path, more string) { replaceFile(path, string(must(os.ReadFile(path)))+more) }

func setUp(command ...string) {
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%q: %v\n%s", command, err, output))
	}
}

// check and must are for the lab's own plumbing, whose failure says nothing about the product.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
