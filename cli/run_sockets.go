package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/openshell/openshell/cli/internal/present"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const sshAgentVariable = "SSH_AUTH_SOCK"

// socketAt returns the absolute path, with no links, of a Unix socket.
func socketAt(path string) (string, error) {
	path, err := filepath.Abs(strings.TrimPrefix(path, "unix://"))
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return "", err
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return "", fmt.Errorf("%s is not a socket", path)
	}
	return path, nil
}

func sshAgentSocket() (string, error) {
	if os.Getenv(sshAgentVariable) == "" {
		return "", errors.New(sshAgentVariable + " is not set; start an ssh agent, and leave out sudo, which drops that variable")
	}
	return socketAt(os.Getenv(sshAgentVariable))
}

func (r *runner) givenSockets() (*openshellv1.HostSockets, error) {
	if _, err := sshAgentSocket(); r.sshAgent && err != nil {
		return nil, fmt.Errorf("--ssh-agent: %w", err)
	}
	given := &openshellv1.HostSockets{SshAgent: r.sshAgent}
	for _, path := range r.sockets {
		path, err := socketAt(path)
		if err != nil {
			return nil, fmt.Errorf("--allow-socket: %w", err)
		}
		given.Paths = append(given.Paths, path)
	}
	return given, nil
}

func (r *runner) socketPaths(remembered *openshellv1.HostSockets) []string {
	if len(r.sockets) == 0 && !r.sshAgent && present.Sockets(remembered) != "" {
		r.inform("the command may reach %s; to end that, use --forget-sockets", present.Sockets(remembered))
	}
	if path, err := sshAgentSocket(); err == nil && remembered.GetSshAgent() {
		return append(slices.Clone(remembered.GetPaths()), path)
	}
	return remembered.GetPaths()
}

// tellOfHiddenSockets names those that commands often need. Without always, it says nothing if there are none.
func (r *runner) tellOfHiddenSockets(allowed *openshellv1.HostSockets, always bool) {
	var hidden []string
	if _, err := sshAgentSocket(); err == nil && !allowed.GetSshAgent() {
		hidden = append(hidden, "the ssh agent (--ssh-agent)")
	}
	for _, pattern := range []string{
		"/run/docker.sock", "/run/podman/podman.sock", "/run/postgresql/.s.PGSQL.*", "/tmp/.s.PGSQL.*",
		"/run/mysqld/mysqld.sock",
	} {
		matches, _ := filepath.Glob(pattern)
		for _, match := range matches {
			if path, err := socketAt(match); err == nil && !slices.Contains(allowed.GetPaths(), path) {
				hidden = append(hidden, path)
			}
		}
	}
	if len(hidden) > 0 {
		r.inform("the host's Unix sockets are hidden, such as %s; let one through with --allow-socket PATH",
			strings.Join(hidden, ", "))
	} else if always {
		r.inform("the host's Unix sockets are hidden; let one through with --allow-socket PATH")
	}
}
