package caller

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const startAgentThere = "run it from outside, or start a daemon beside it, with a --home of its own"

// checkNamespaces refuses those that a run cannot join. Its network is the agent's, and in a
// user namespace it could mount any program over an allowed path.
func (c *Caller) checkNamespaces() error {
	for _, kind := range []struct {
		entry   string
		refusal cannotKeep
	}{
		{"ns/user", cannotKeep{"a user namespace of its own", "run it from outside, or without PrivateUsers="}},
		{"ns/net", cannotKeep{"a network namespace other than the daemon's", startAgentThere}},
	} {
		shared, err := c.sharesWithAgent(kind.entry)
		if err != nil {
			return err
		}
		if !shared {
			return kind.refusal
		}
	}
	return nil
}

// sharesWithAgent reports whether an entry of /proc/PID leads the caller and the agent to one file on one mount.
func (c *Caller) sharesWithAgent(entry string) (bool, error) {
	const fields = unix.STATX_INO | unix.STATX_MNT_ID
	var ours, theirs unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, "/proc/self/"+entry, 0, fields, &ours)
	if errors.Is(err, unix.ENOENT) { // the kernel has no such namespaces
		return true, nil
	} else if err != nil {
		return false, os.NewSyscallError("statx "+entry, err)
	}
	if err := unix.Statx(int(c.dir.Fd()), entry, unix.AT_STATX_DONT_SYNC, fields, &theirs); err != nil {
		return false, os.NewSyscallError("statx "+entry, err)
	}
	return ours.Ino == theirs.Ino && ours.Mnt_id == theirs.Mnt_id, nil
}

func (c *Caller) openView() (err error) {
	if c.View.Namespace, err = c.dir.OpenFile("ns/mnt", unix.O_RDONLY); err != nil {
		return err
	}
	if c.View.Root, err = c.dir.OpenFile("root", unix.O_PATH|unix.O_DIRECTORY); err != nil {
		return err
	}
	if c.View.Table, err = c.dir.OpenFile("mountinfo", unix.O_RDONLY); err != nil {
		return err
	}
	shared, err := c.sharesWithAgent("root")
	if err != nil || shared {
		return err
	}
	c.HasOwnRoot = true
	return checkOwner(c.View.Namespace)
}

// checkOwner refuses a mount namespace that a user who is not root could have arranged.
func checkOwner(namespace *os.File) error {
	fd, err := unix.IoctlRetInt(int(namespace.Fd()), unix.NS_GET_USERNS)
	if err != nil {
		return os.NewSyscallError("find the owner of its mount namespace", err)
	}
	defer unix.Close(fd)
	var owner, ours unix.Stat_t
	if err := unix.Fstat(fd, &owner); err != nil {
		return err
	}
	err = unix.Stat("/proc/self/ns/user", &ours)
	if errors.Is(err, unix.ENOENT) { // the kernel has only one
		return nil
	} else if err != nil {
		return err
	}
	if owner.Ino != ours.Ino {
		return cannotKeep{"mounts that belong to another user namespace", "run it from outside"}
	}
	return nil
}

// checkSecurityLabel refuses a caller that AppArmor confines otherwise than the agent.
// The files cannot be read where AppArmor is off.
func (c *Caller) checkSecurityLabel() error {
	const entry = "attr/apparmor/current"
	theirs, _ := c.dir.ReadFile(entry)
	ours, _ := os.ReadFile("/proc/self/" + entry)
	return compareProfiles(strings.TrimSpace(theirs), strings.TrimSpace(string(ours)))
}

func compareProfiles(ofCaller, ofAgent string) error {
	enforced := strings.HasSuffix(ofCaller, " (enforce)") || strings.HasSuffix(ofCaller, " (kill)")
	if enforced && ofCaller != ofAgent {
		return cannotKeep{"the AppArmor profile " + ofCaller, "run it from outside the profile"}
	}
	return nil
}
