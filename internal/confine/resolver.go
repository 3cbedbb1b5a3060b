package confine

import (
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

// mountResolverFiles mounts the run's files over those in /etc, and again whenever the host replaces one.
func (r *Mounts) mountResolverFiles() error {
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

// coverResolverFiles mounts the run's files over those in /etc.
// It mounts on a symbolic link itself, whose target may be missing or replaced.
func (r *Mounts) coverResolverFiles() error {
	folder := int(r.own.mount.Fd())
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
