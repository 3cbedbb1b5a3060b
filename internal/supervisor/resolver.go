package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"golang.org/x/sys/unix"
)

var hostsSource = regexp.MustCompile(`(?m)^\s*hosts\s*:.*$`)

// resolverFiles returns the files in /etc that send every look-up to port 53,
// where the hook takes it, and that add no search suffix.
func resolverFiles() map[string]string {
	machine, _ := os.Hostname()
	switches, _ := os.ReadFile("/etc/nsswitch.conf")
	return map[string]string{
		"hosts":         "127.0.0.1 localhost " + machine + "\n::1 localhost ip6-localhost ip6-loopback\n",
		"resolv.conf":   "nameserver 127.0.0.53\nsearch .\n",
		"nsswitch.conf": hostsSource.ReplaceAllString(string(switches), "") + "\nhosts: files dns\n",
	}
}

// ownResolverFiles covers folder, keeps the files there, and mounts them over the host's.
func ownResolverFiles(folder string) error {
	files := resolverFiles()
	if err := ownFiles(folder, files, SpareFolder); err != nil {
		return err
	}
	coverAll := func() (err error) {
		for name := range files {
			err = errors.Join(err, cover(filepath.Join(folder, name), "/etc/"+name))
		}
		return err
	}
	// When the host replaces one of its files, as a VPN does, the mount on it goes.
	// Look-ups are captured even then, so a watch that cannot be had is no failure.
	if watch, err := unix.InotifyInit1(unix.IN_CLOEXEC); err == nil {
		_, _ = unix.InotifyAddWatch(watch, "/etc", unix.IN_CREATE|unix.IN_MOVED_TO)
		defer func() {
			go func() {
				for events := make([]byte, 4096); ; {
					if _, err := unix.Read(watch, events); err != nil && !errors.Is(err, unix.EINTR) {
						return
					}
					_ = coverAll()
				}
			}()
		}()
	}
	return coverAll()
}

// cover mounts on a symbolic link itself, whose target may be missing or replaced.
func cover(source, target string) error {
	ours, err := os.Stat(source)
	if err != nil {
		return err
	}
	if theirs, err := os.Lstat(target); err != nil || os.SameFile(ours, theirs) {
		return ifPresent(err)
	}
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		defer unix.Close(tree)
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if ifPresent(err) != nil {
		return fmt.Errorf("mount over %s: %w", target, err)
	}
	return nil
}
