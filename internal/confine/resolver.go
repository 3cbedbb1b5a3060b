package confine

import (
	"io"
	"maps"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

var (
	resolverFileNames = []string{"hosts", "resolv.conf", "nsswitch.conf"}
	hostsSource       = regexp.MustCompile(`(?m)^\s*hosts\s*:.*$`)
)

// resolverFiles returns the files in /etc that send every look-up to port 53,
// where the hook takes it, and that add no search suffix.
func resolverFiles(hosts, nsswitch []byte) map[string][]byte {
	machine, _ := os.Hostname()
	return map[string][]byte{
		"hosts": []byte("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.0.1 " + namesOf(machine, string(hosts)) + "\n"),
		// musl up to 1.2.3 cannot read the root as a search domain, and with ndots:0 it uses none.
		"resolv.conf":   []byte("nameserver 127.0.0.53\nsearch .\noptions ndots:0\n"),
		"nsswitch.conf": append(hostsSource.ReplaceAll(nsswitch, nil), "\nhosts: files dns\n"...),
	}
}

// namesOf returns the machine's name, after the full one that a hosts file gives it on the loopback.
func namesOf(machine, hosts string) string {
	for line := range strings.Lines(hosts) {
		line, _, _ = strings.Cut(line, "#")
		if fields := strings.Fields(line); len(fields) > 2 && strings.HasPrefix(fields[0], "127.") && slices.Contains(fields[2:], machine) {
			return fields[1] + " " + machine
		}
	}
	return machine
}

// readAsUser returns the start of a regular file that the command's user may read, or else nothing.
// In a chroot the caller may have put a link, a FIFO or a device there.
func (r *Mounts) readAsUser(path string, maxBytes int64) []byte {
	user := r.spec.User
	// These calls change only this thread, which ends once the mounts are made.
	defer unix.Setfsuid(0) //nolint:errcheck // root can always be itself
	defer unix.Setfsgid(0) //nolint:errcheck // likewise
	if unix.Setgroups(nil) != nil || unix.Setfsgid(int(user.Gid)) != nil || unix.Setfsuid(int(user.Uid)) != nil {
		return nil
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	const spareBytes = 2048 // for what the caller appends
	size := min(info.Size(), maxBytes)
	content := make([]byte, size, size+spareBytes)
	n, _ := io.ReadFull(file, content) // it may have shrunk
	return content[:n]
}

// mountResolverFiles covers the Spec's OwnFolder, keeps the files there with those of the trust store, and mounts them over those in /etc.
func (r *Mounts) mountResolverFiles() (err error) {
	const maxBytes = 64 << 10
	files := resolverFiles(r.readAsUser("/etc/hosts", maxBytes), r.readAsUser("/etc/nsswitch.conf", maxBytes))
	r.trustStore = r.planTrustStore()
	maps.Copy(files, r.trustStore.files)
	r.resolverFiles, err = newFolder(files, append(r.trustStore.folders, SpareFolder, SocketsFolder)...)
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
