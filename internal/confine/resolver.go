package confine

import (
	"io"
	"os"
	"os/signal"
	"regexp"

	"golang.org/x/sys/unix"
)

var (
	resolverFileNames = []string{"hosts", "resolv.conf", "nsswitch.conf"}
	hostsSource       = regexp.MustCompile(`(?m)^\s*hosts\s*:.*$`)
)

// resolverFiles returns the files in /etc that send every look-up to port 53,
// where the hook takes it, and that add no search suffix.
func resolverFiles(nsswitch string) map[string]string {
	machine, _ := os.Hostname()
	return map[string]string{
		"hosts":         "127.0.0.1 localhost " + machine + "\n::1 localhost ip6-localhost ip6-loopback\n",
		"resolv.conf":   "nameserver 127.0.0.53\nsearch .\n",
		"nsswitch.conf": hostsSource.ReplaceAllString(nsswitch, "") + "\nhosts: files dns\n",
	}
}

// readAsUser returns the start of a regular file that the command's user may read, or else nothing.
// In a chroot the caller may have put a link, a FIFO or a device there.
func (r *Mounts) readAsUser(path string) string {
	const maxBytes = 64 << 10
	user := r.spec.User
	// These calls change only this thread, which ends once the mounts are made.
	defer unix.Setfsuid(0) //nolint:errcheck // root can always be itself
	defer unix.Setfsgid(0) //nolint:errcheck // likewise
	if unix.Setgroups(nil) != nil || unix.Setfsgid(int(user.Gid)) != nil || unix.Setfsuid(int(user.Uid)) != nil {
		return ""
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	text, _ := io.ReadAll(io.LimitReader(file, maxBytes))
	return string(text)
}

// mountResolverFiles covers the Spec's OwnFolder, keeps the files there, and mounts them over those in /etc.
func (r *Mounts) mountResolverFiles() (err error) {
	r.resolverFiles, err = newFolder(resolverFiles(r.readAsUser("/etc/nsswitch.conf")), SpareFolder, SocketsFolder)
	if err != nil {
		return err
	}
	if err := attach(r.resolverFiles, r.spec.OwnFolder, followLink); err != nil {
		return err
	}
	if err := r.mountSocketsFolder(); err != nil {
		return err
	}
	r.reserve(r.spec.OwnFolder)
	r.reserve(r.spec.TrustFolder)
	for _, name := range resolverFileNames {
		r.reserved = append(r.reserved, "/etc/"+name)
	}
	// When the host replaces one of its files, as a VPN does, the mount on it goes.
	// Look-ups are captured even then, so a watch that cannot be had is no failure.
	// inotify would use up the instances that root has for the whole host.
	const onCreate, repeatedly = 0x4, 0x80000000 // DN_CREATE and DN_MULTISHOT
	created := make(chan os.Signal, 1)
	signal.Notify(created, unix.SIGIO)
	if etc, err := unix.Open("/etc", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.FcntlInt(uintptr(etc), unix.F_NOTIFY, onCreate|repeatedly)
		_, _ = unix.FcntlInt(uintptr(etc), unix.F_SETOWN, os.Getpid()) // or else the signal is for this thread alone
	}
	if err := r.coverResolverFiles(); err != nil {
		return err
	}
	go func() {
		for range created {
			_ = r.do(r.coverResolverFiles)
		}
	}()
	return nil
}

func (r *Mounts) mountSocketsFolder() error {
	folder, err := newMount("tmpfs", inert, "mode=755", "size=4k")
	if err != nil {
		return err
	}
	defer folder.Close()
	return attach(folder, r.spec.OwnFolder+"/"+SocketsFolder, coverLink)
}

// coverResolverFiles mounts the run's files over those in /etc.
// It mounts on a symbolic link itself, whose target may be missing or replaced.
func (r *Mounts) coverResolverFiles() error {
	folder := int(r.resolverFiles.Fd())
	for _, name := range resolverFileNames {
		var ours, theirs unix.Stat_t
		if err := unix.Fstatat(folder, name, &ours, 0); err != nil {
			return err
		}
		err := unix.Lstat("/etc/"+name, &theirs)
		if err == nil && (ours.Dev != theirs.Dev || ours.Ino != theirs.Ino) {
			err = bind(folder, name, "/etc/"+name, coverLink)
		}
		if err := ifPresent(err); err != nil {
			return err
		}
	}
	return nil
}
