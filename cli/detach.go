package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const (
	detachedFlag = "detached"
	readyWord    = "ready"
)

func (a *app) agentStatus(ctx context.Context) (*agentv1.GetAgentStatusResponse, error) {
	daemon, err := a.agent()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return daemon.GetAgentStatus(ctx, &agentv1.GetAgentStatusRequest{})
}

// ensureDaemon starts a daemon in the background, unless one answers.
func (a *app) ensureDaemon(ctx context.Context, s *settings) (running *agentv1.GetAgentStatusResponse, started bool, err error) {
	if running, err = a.agentStatus(ctx); !isAbsent(err) || insideSandbox() {
		return running, false, err
	}
	if unit := enabledUnit(); unit != "" && a.home == "" {
		return nil, false, fmt.Errorf("no daemon is running, and here systemd starts it; use: sudo systemctl start %s", unit)
	}
	if os.Geteuid() != 0 {
		return nil, false, fmt.Errorf("no daemon is running, and only root can start one; use: sudo %s", a.commandLine("up", "--detach"))
	}
	inst, err := a.instance()
	if err == nil {
		err = inst.Create()
	}
	if err != nil {
		return nil, false, fmt.Errorf("make the instance's folders: %w", err)
	}
	lock, err := inst.Lock("start")
	if err != nil {
		return nil, false, err
	}
	defer lock.Close()
	a.close()
	if running, err = a.agentStatus(ctx); !isAbsent(err) { // another command got here first
		return running, false, err
	}
	if err := a.spawnDaemon(s); err != nil {
		return nil, false, err
	}
	a.close()
	running, err = a.agentStatus(ctx)
	return running, true, err
}

// enabledUnit owns the default instance. A daemon that was started during its restart
// would lack its settings, and keep it from coming back.
func enabledUnit() string {
	for _, unit := range []string{"openshell.service", "openshell-agent.service"} {
		if _, err := os.Lstat("/etc/systemd/system/multi-user.target.wants/" + unit); err == nil {
			return unit
		}
	}
	return ""
}

// spawnDaemon passes on what the daemon says until it serves.
func (a *app) spawnDaemon(s *settings) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	daemon := exec.Command(program, "up", "--"+detachedFlag)
	daemon.Dir, daemon.Env, daemon.SysProcAttr = "/", append(os.Environ(), s.asEnvironment()...), &syscall.SysProcAttr{Setsid: true}
	paths := map[string]string{
		"OPENSHELL_HOME": a.home, "OPENSHELL_PATTERNS": s.patterns,
		"OPENSHELL_LISTEN_CERT": s.listenFiles.Certificate, "OPENSHELL_LISTEN_KEY": s.listenFiles.Key, "OPENSHELL_CLIENT_CA": s.listenFiles.Authority,
	}
	if !s.usesPostgres() {
		paths["OPENSHELL_DATABASE"] = s.database
	}
	for variable, path := range paths {
		if absolute, err := filepath.Abs(path); err == nil && path != "" {
			daemon.Env = append(daemon.Env, variable+"="+absolute)
		}
	}
	signals, signalsErr := daemon.StdoutPipe()
	messages, messagesErr := daemon.StderrPipe()
	// What this process inherited, such as a CI job's pipes, must not stay open for good.
	if err := errors.Join(signalsErr, messagesErr, unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)); err != nil {
		return err
	}
	if err := daemon.Start(); err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	_, _ = io.Copy(a.stderr, messages)
	if word, _ := io.ReadAll(signals); string(word) != readyWord {
		return fmt.Errorf("the daemon did not start (%w)", daemon.Wait())
	}
	go daemon.Wait() //nolint:errcheck // only reaps, should it end before this process
	return nil
}

const maxLogBytes = 16 << 20

// A logFile is a detached daemon's stderr, so that a crash is in it too. It keeps one older file.
type logFile struct {
	mu   sync.Mutex
	path string
	held []byte // from before there was a file
	size int64
}

func (l *logFile) takeOverStreams(path string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.path = path
	if err := l.open(); err != nil {
		return err
	}
	_, err := os.Stderr.Write(l.held)
	_, _ = os.Stdout.WriteString(readyWord)
	return errors.Join(err, unix.Dup3(unix.Stderr, unix.Stdout, 0))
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
	if l.size += int64(len(line)); l.size > maxLogBytes && os.Rename(l.path, l.path+".1") == nil {
		_ = l.open() // or else the old file grows on
	}
	return os.Stderr.Write(line)
}
