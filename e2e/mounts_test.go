package e2e

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

// withMounts returns the start of a command line that runs in a mount namespace of its own, after a script.
func withMounts(script string) []string {
	return []string{"/usr/bin/unshare", "--mount", "sh", "-ec", script + "\nexec \"$@\"", "sh"}
}

func (l *lab) probeUnder(wrapper []string, flags ...string) *probe {
	l.Helper()
	args := slices.Concat(wrapper[1:], []string{program}, l.runArgs(append(flags, "--", python, "-c", probeSource)...))
	return l.startProbe(l.command(l.Context(), wrapper[0], args...))
}

// mount lasts until the test ends, at the latest. It makes a folder in the lab's directory.
func (l *lab) mount(source, folder, kind string, flags uintptr) string {
	path := l.in(folder).directory
	check(unix.Mount(source, path, kind, flags, ""))
	l.Cleanup(func() { _ = unix.Unmount(path, unix.MNT_DETACH) }) // the test may have done it
	return path
}

func TestARunHasItsCallersMounts(t *testing.T) {
	l := newLab(t)
	l.file("secrets/key", "key")
	l.file("frozen/file", "kept")
	p := l.probeUnder(withMounts(`
		mount -t tmpfs none secrets
		mount --bind -o ro frozen frozen
		mount -t tmpfs none /var/cache; echo private >/var/cache/own
		mount --bind /dev/null /proc/cmdline`))
	p.gets("os.listdir('secrets')", "[]")
	p.gets("open('frozen/file', 'w')", "EROFS")
	p.gets("open('frozen/file').read() + open('/var/cache/own').read().strip()", "keptprivate")
	p.gets("len(open('/proc/cmdline').read())", "0")
	p.gets("open('made', 'w').close()", "ok")
	l.exec("/usr/bin/ls", "made").succeeds()
	l.runUnder(withMounts("mount -t proc -o subset=pid proc /proc"), "ls", "/proc/self/stat", "/proc/meminfo").gives("/proc/self/stat\n")
}

func TestARunDoesNotHaveItsDaemonsMounts(t *testing.T) {
	l := newBareLab(t)
	l.file("work/file", "")
	unit := withMounts("mount -t tmpfs none work")
	l.exec(unit[0], append(unit[1:], daemonProgram, "up", "--detach")...).succeeds()
	l.setRules()
	l.as(bob).run("ls", "work").succeeds().gives("file\n")
}

func TestPathsMeanWhatTheyDoToTheCaller(t *testing.T) {
	l := newLab(t)
	l.hostProbe().gets("servers = [create_server(name, family=AF_UNIX) for name in ('allowed', 'other')]", "ok")
	l.setRules(allow("host: a.example.com, port: 7777", l.directory+"/view/interpreter"))
	p := l.probeUnder(withMounts(fmt.Sprintf(`
		mkdir view; mount -t tmpfs none view
		ln -s %s view/interpreter
		touch view/socket view/database; mount --bind allowed view/socket
		mkdir view/home; mount --bind %[2]s view/home; mount --bind %[2]s/data/openshell.db view/database`, python, l.home)),
		"--allow-socket", "view/socket")
	p.gets("ping(tcp('a.example.com'))", "x")
	p.gets("unix('view/socket')", "ok")
	p.gets("unix('other')", socketRefusals()...)
	p.gets("os.listdir('view/home/data') + os.listdir('view/home/run')", "[]")
	p.gets("len(open('view/database', 'rb').read())", "0")
}

// newRoot returns a script that fills the folder root with enough to run Python, and the lab's programs and daemon.
func (l *lab) newRoot() string {
	return fmt.Sprintf(`
		for f in /usr /dev /proc /sys %s %s/bin; do mkdir -p root$f; mount --rbind $f root$f; done
		for f in bin lib lib64; do ln -s usr/$f root/$f; done
		mkdir root/etc; touch root/marker root/etc/hosts root/etc/resolv.conf
		`, l.home, scratch)
}

func TestARunStaysInItsCallersChroot(t *testing.T) {
	l := newLab(t)
	outsideFile := l.file("outside", "")
	l.setRules(allow("host: a.example.com, port: 7777", "/interpreter"))
	p := l.probeUnder(append(withMounts(l.newRoot()+"ln -s "+python+" root/interpreter"), "chroot", "root"))
	p.gets("os.path.exists('/../marker')", "True")
	p.gets(fmt.Sprintf("open(%q)", outsideFile), "ENOENT")
	p.gets("ping(tcp('a.example.com'))", "x")
	p.gets(fmt.Sprintf("os.listdir(%q)", l.home+"/data"), "[]")
	p.gets("os.open('/sys/kernel/uevent_seqnum', os.O_WRONLY)", "EROFS", "EACCES")
	p.gets("bool(os.statvfs('/sys').f_flag & os.ST_RDONLY)", "True")
	p.gets("os.path.isdir(os.path.dirname(os.environ['SSL_CERT_FILE']))", "True")
}

func TestRootReadsNothingForAUserInTheirChroot(t *testing.T) {
	l := newLab(t)
	const plant = "echo made-up-secret >root/secret; chmod 600 root/secret; ln -s /secret root/etc/nsswitch.conf"
	chroot := append(withMounts(l.newRoot()+plant), "chroot", "--userspec=4202:4202", "--groups=4300", "root")
	l.runUnder(chroot, "cat", "/etc/nsswitch.conf").prints("hosts: files dns").omits("made-up-secret")
}

func TestLaterMountsArriveDisarmed(t *testing.T) {
	l := newLab(t)
	check(unix.Mount("", l.mount("shared", ".", "tmpfs", 0), "", unix.MS_SHARED, ""))
	p := l.probe()
	awaitMount := func(folder, present string) {
		l.Helper()
		l.eventually(folder+" to be mounted: "+present, func() bool { return p.try("os.path.ismount(%q)", folder) == present })
	}
	l.mount("proc", "proc", "proc", 0)
	l.mount("sysfs", "sys", "sysfs", 0)
	l.mount(l.home+"/data", "data", "", unix.MS_BIND)
	disk := l.mount("disk", "disk", "tmpfs", 0)
	l.mount("proc", "disk/proc", "proc", 0)
	l.mount("disk", "disk/inner", "tmpfs", 0)
	awaitMount("disk/inner", "True")
	p.gets("os.listdir('proc') + os.listdir('disk/proc') + os.listdir('data')", "[]")
	p.gets("os.open('sys/class/net/lo/mtu', os.O_WRONLY)", "EROFS")
	p.gets("open('disk/file', 'w').close()", "ok")
	l.expect(os.Remove(disk+"/file") == nil, "the run wrote to another file system")

	check(unix.Unmount(disk, unix.MNT_DETACH))
	awaitMount("disk", "False")
}
