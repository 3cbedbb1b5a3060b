package daemon

import (
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// DetachedFlag is the flag of `openshell up` by which [Spawn] sets [Config.Detached].
const DetachedFlag = "detached"

// readyWord is what a detached daemon writes to stdout once it serves.
const readyWord = "ready"

// EnabledUnit returns the systemd unit that owns the default instance, or "".
// A daemon that was started during that unit's restart would lack its settings, and keep it from coming back.
func EnabledUnit() string {
	for _, unit := range []string{"openshell.service", "openshell-agent.service"} {
		if _, err := os.Lstat("/etc/systemd/system/multi-user.target.wants/" + unit); err == nil {
			return unit
		}
	}
	return ""
}

// Spawn starts a daemon in the background, with env added to this process's
// environment. It copies the daemon's messages to stderr, and returns once it serves.
func Spawn(home string, s Settings, env []string, stderr io.Writer) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(program, "up", "--"+DetachedFlag)
	cmd.Dir = "/"
	cmd.Env = slices.Concat(os.Environ(), env, absolutePaths(home, s))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	ready, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	messages, err := cmd.StderrPipe()
	if err != nil {
		return err
	}
	// What this process inherited, such as a CI job's pipes, must not stay open for good.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	_, _ = io.Copy(stderr, messages)
	word, _ := io.ReadAll(ready)
	if string(word) != readyWord {
		return fmt.Errorf("the daemon did not start (%w)", cmd.Wait())
	}
	go cmd.Wait() //nolint:errcheck // only reaps, should it end before this process
	return nil
}

// absolutePaths returns the variables of the settings that name files, for a process in another directory.
func absolutePaths(home string, s Settings) (env []string) {
	paths := map[string]string{
		"OPENSHELL_HOME":        home,
		"OPENSHELL_PATTERNS":    s.Patterns,
		"OPENSHELL_LISTEN_CERT": s.ListenFiles.Certificate,
		"OPENSHELL_LISTEN_KEY":  s.ListenFiles.Key,
		"OPENSHELL_CLIENT_CA":   s.ListenFiles.Authority,
	}
	if !s.usesPostgres() {
		paths["OPENSHELL_DATABASE"] = s.Database
	}
	for variable, path := range paths {
		if absolute, err := filepath.Abs(path); err == nil && path != "" {
			env = append(env, variable+"="+absolute)
		}
	}
	return env
}

const maxLogBytes = 16 << 20

// A logFile is a detached daemon's stderr, so that a crash is in it too. It keeps one older file.
type logFile struct {
	mu   sync.Mutex
	path string
	held []byte // from before there was a file
	size int64
}

// takeOverStreams points stdout and stderr at the file, and tells [Spawn] that the daemon serves.
func (l *logFile) takeOverStreams(path string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.path = path
	if err := l.open(); err != nil {
		return err
	}
	if _, err := os.Stderr.Write(l.held); err != nil {
		return err
	}
	_, _ = os.Stdout.WriteString(readyWord)
	return unix.Dup3(unix.Stderr, unix.Stdout, 0)
}

func (l *logFile) open() error {
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	l.size, _ = file.Seek(0, io.SeekEnd)
	return unix.Dup3(int(file.Fd()), unix.Stderr, 0)
}

func (l *logFile) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.path == "" {
		l.held = append(l.held, line...)
		return len(line), nil
	}
	l.size += int64(len(line))
	if l.size > maxLogBytes && os.Rename(l.path, l.path+".1") == nil {
		_ = l.open() // or else the old file grows on
	}
	return os.Stderr.Write(line)
}
