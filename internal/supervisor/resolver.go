package supervisor

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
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
	// inotify would use up the instances that root has for the whole host.
	const onCreate, repeatedly = 0x4, 0x80000000 // DN_CREATE and DN_MULTISHOT
	created := make(chan os.Signal, 1)
	signal.Notify(created, unix.SIGIO)
	if etc, err := unix.Open("/etc", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.FcntlInt(uintptr(etc), unix.F_NOTIFY, onCreate|repeatedly)
	}
	defer func() {
		go func() {
			for range created {
				_ = coverAll()
			}
		}()
	}()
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
