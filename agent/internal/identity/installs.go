package identity

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/text"
)

const (
	maxScannedProcesses = 512
	maxEnvironmentBytes = 128 << 10
	maxNotedHosts       = 256
	maxPackagesNamed    = 4
	// scanTimeout is how long an attempt waits for a scan. A process can make a read of its environment hang.
	scanTimeout = 100 * time.Millisecond
	// noteLife is how long after a look-up a connection is put down to the scripts that ran then.
	noteLife = 10 * time.Second
)

// installEvents are the scripts that npm, pnpm, yarn and bun run when they install a package.
var installEvents = []string{"preinstall", "install", "postinstall", "prepare"}

// Installs finds out which packages' install scripts are running. It goes by the environment that an installer
// gives them, which a script can drop or forge. So its answers are evidence for a reviewer, and decide nothing.
// It is safe for concurrent use.
type Installs struct {
	// Processes lists the run's.
	Processes func() []int

	mu sync.Mutex
	// scanning is closed when the scan in progress ends, and is nil if there is none.
	scanning chan struct{}
	latest   scan
	// restsUntil keeps a flood of look-ups from taking much of the agent's time.
	restsUntil time.Time
	byHost     map[string]scan
}

type scan struct {
	at      time.Time
	scripts []installScript
}

// An installScript is a process that runs for a package's installation.
type installScript struct{ program, pkg string }

// Note records the install scripts that run while a host is looked up. The kernel
// refuses a connection by itself, so by the time that is reported, its process may be gone.
func (in *Installs) Note(host string) { in.note(host, false) }

// NoteNow is like Note for an attempt that still waits, but never takes an earlier scan.
func (in *Installs) NoteNow(subject access.Subject, host string) {
	if subject.IsStartedByInstaller() {
		in.note(host, true)
	}
}

func (in *Installs) note(host string, isFresh bool) {
	in.mu.Lock()
	if in.scanning == nil && (isFresh || time.Now().After(in.restsUntil)) {
		in.scanning = make(chan struct{})
		go in.scan()
	}
	done := in.scanning
	in.mu.Unlock()
	if done != nil {
		select {
		case <-done:
		case <-time.After(scanTimeout):
		}
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.latest.scripts) == 0 {
		return
	}
	if in.byHost == nil || len(in.byHost) >= maxNotedHosts {
		in.byHost = map[string]scan{}
	}
	in.byHost[host] = in.latest
}

func (in *Installs) scan() {
	const restFactor, longestRest = 20, time.Second
	found := scan{at: time.Now()}
	pids := in.Processes()
	for _, pid := range pids[max(len(pids)-maxScannedProcesses, 0):] {
		if script, ok := readInstallScript(fmt.Sprint("/proc/", pid)); ok {
			found.scripts = append(found.scripts, script)
		}
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	close(in.scanning)
	in.scanning, in.latest = nil, found
	in.restsUntil = time.Now().Add(min(restFactor*time.Since(found.at), longestRest))
}

// Packages returns those whose install script may have made an attempt, as printable text. It reads no file.
func (in *Installs) Packages(subject access.Subject, host string) []string {
	if !subject.IsStartedByInstaller() {
		return nil
	}
	in.mu.Lock()
	noted := in.byHost[host]
	in.mu.Unlock()
	if time.Since(noted.at) > noteLife {
		return nil
	}
	var packages []string
	for _, script := range noted.scripts {
		if script.program == subject.Program || slices.Contains(subject.Ancestors, script.program) {
			packages = append(packages, script.pkg)
		}
	}
	slices.Sort(packages)
	packages = slices.Compact(packages)
	return packages[:min(len(packages), maxPackagesNamed)]
}

// readInstallScript takes a process's folder in /proc.
func readInstallScript(process string) (_ installScript, ok bool) {
	file, err := os.Open(process + "/environ")
	if err != nil {
		return installScript{}, false
	}
	defer file.Close()
	environment, _ := io.ReadAll(io.LimitReader(file, maxEnvironmentBytes)) // it may have ended
	variable := func(name string) string {
		for entry := range bytes.SplitSeq(environment, []byte{0}) {
			if value, found := bytes.CutPrefix(entry, []byte(name+"=")); found {
				return string(value)
			}
		}
		return ""
	}
	var name string
	switch {
	case slices.Contains(installEvents, variable("npm_lifecycle_event")):
		name = variable("npm_package_name")
	case cmp.Or(variable("_PYPROJECT_HOOKS_BUILD_BACKEND"), variable("PEP517_BUILD_BACKEND")) != "":
		directory, _ := os.Readlink(process + "/cwd") // pip builds in a folder NAME_HASH
		name = path.Base(directory)
		if cut := strings.LastIndex(name, "_"); cut > 0 && len(name)-cut > 32 {
			name = name[:cut]
		}
	default:
		return installScript{}, false
	}
	program, err := os.Readlink(process + "/exe")
	return installScript{program, fmt.Sprintf("%.100s", text.Printable(name))}, err == nil
}
