// Package instance says where one installation keeps its files. It is not part
// of the module's Go API.
package instance

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// CgroupPrefix starts the name of every instance's cgroup.
const CgroupPrefix = "openshell-"

// cgroupHashBytes is how much of a hash follows the prefix, in hexadecimal.
const cgroupHashBytes = 6

// Instance is a pair of folders. Two instances share no file, cgroup or pin.
type Instance struct {
	// Data lasts, and is closed to other users.
	Data string
	// Runtime holds sockets, locks and pins.
	Runtime string
}

// Default returns the instance of the machine.
func Default() Instance { return Instance{Data: "/var/lib/openshell", Runtime: "/run/openshell"} }

// At returns the instance under home, or the default one if home is empty.
func At(home string) (Instance, error) {
	if home == "" {
		return Default(), nil
	}
	home, err := filepath.Abs(home)
	return Instance{Data: filepath.Join(home, "data"), Runtime: filepath.Join(home, "run")}, err
}

// Create makes the folders.
func (i Instance) Create() error {
	for _, folder := range []struct {
		path string
		mode os.FileMode
	}{{filepath.Dir(i.Runtime), 0o755}, {i.Runtime, 0o755}, {i.Data, 0o700}} {
		if _, err := os.Stat(folder.path); err == nil {
			continue
		}
		if err := os.MkdirAll(folder.path, folder.mode); err != nil {
			return err
		}
		// Chmod, because sudo's umask would lock out the callers that the sockets admit.
		if err := os.Chmod(folder.path, folder.mode); err != nil {
			return err
		}
	}
	return nil
}

// Database returns the path of the SQLite file.
func (i Instance) Database() string { return filepath.Join(i.Data, "openshell.db") }

// PrivateCopies returns the folder that holds what runs have written outside their projects.
func (i Instance) PrivateCopies() string { return filepath.Join(i.Data, "copies") }

// Trust returns the folder that has what runs may have done to policy files, and what users have confirmed.
func (i Instance) Trust() string { return filepath.Join(i.Data, "trust") }

// GitGuards returns the folder that has what git's files were before the runs that can change them now.
func (i Instance) GitGuards() string { return filepath.Join(i.Data, "git") }

// Attachments returns the folder that has the declarations of attached cgroups, and the last policies of their sandboxes.
func (i Instance) Attachments() string { return filepath.Join(i.Data, "attachments") }

// Log returns the file that a detached daemon writes to.
func (i Instance) Log() string { return filepath.Join(i.Data, "openshell.log") }

// GatewaySocket returns where the local gateway listens.
func (i Instance) GatewaySocket() string { return filepath.Join(i.Runtime, "gateway.sock") }

// AgentSocket returns where the agent listens.
func (i Instance) AgentSocket() string { return filepath.Join(i.Runtime, "agent.sock") }

// Pins returns where the agent mounts its bpffs.
func (i Instance) Pins() string { return filepath.Join(i.Runtime, "bpf") }

// Runs returns the folder that holds a folder for each run.
func (i Instance) Runs() string { return filepath.Join(i.Runtime, "runs") }

// Cgroup returns the name of the instance's cgroup. Call it after Create.
func (i Instance) Cgroup() string {
	runtime, err := filepath.EvalSymlinks(i.Runtime)
	if err != nil {
		runtime = i.Runtime
	}
	// The device tells apart the instances that have one path in different mount namespaces.
	var folder unix.Stat_t
	_ = unix.Stat(runtime, &folder)
	sum := sha256.Sum256(fmt.Append(nil, folder.Dev, runtime))
	return CgroupPrefix + hex.EncodeToString(sum[:cgroupHashBytes])
}

// OwnsCgroup reports whether a cgroup's path leads through the cgroup of any instance. That may be
// at any depth, because an instance in a container has it below the container's. A systemd unit
// never has such a name, as each has a suffix. The kernel renames no cgroup of version 2.
func OwnsCgroup(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		hash, hasPrefix := strings.CutPrefix(name, CgroupPrefix)
		if hasPrefix && len(hash) == 2*cgroupHashBytes && strings.Trim(hash, "0123456789abcdef") == "" {
			return true
		}
	}
	return false
}

// ErrLocked means that another process holds a lock.
var ErrLocked = errors.New("locked by another process")

// TryLock takes a named lock, which lasts until the file is closed.
func (i Instance) TryLock(name string) (*os.File, error) {
	return i.lock(name, unix.LOCK_EX|unix.LOCK_NB)
}

// Lock is like TryLock, but waits.
func (i Instance) Lock(name string) (*os.File, error) { return i.lock(name, unix.LOCK_EX) }

// WasLocked reports whether a named lock has been taken since the machine started.
func (i Instance) WasLocked(name string) bool {
	_, err := os.Stat(filepath.Join(i.Runtime, name+".lock"))
	return err == nil
}

func (i Instance) lock(name string, how int) (*os.File, error) {
	file, err := os.OpenFile(filepath.Join(i.Runtime, name+".lock"), os.O_CREATE|os.O_RDWR|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(file.Fd()), how); err == nil {
		return file, nil
	}
	file.Close()
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil, ErrLocked
	}
	return nil, fmt.Errorf("lock %s: %w", file.Name(), err)
}
