package e2e

import (
	_ "embed"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/kerneltest"
)

//go:embed testdata/confine.py
var confineSource string

// refusing returns the start of a command line under which a system call fails.
func refusing(call string, errno unix.Errno) []string {
	return []string{python, "-c", confineSource, "refuse", fmt.Sprintf("%s:%d", call, errno)}
}

// runUnder starts `run` through another program, such as nice.
func (l *lab) runUnder(wrapper []string, args ...string) outcome {
	l.Helper()
	return l.exec(wrapper[0], slices.Concat(wrapper[1:], []string{program}, l.runArgs(args...))...)
}

func (l *lab) runIn(group cgroup.Group, args ...string) outcome {
	l.Helper()
	return l.finish(l.commandIn(group, append([]string{program}, l.runArgs(args...)...)...))
}

// isSilent checks that a run succeeded with nothing to say.
func (o outcome) isSilent() outcome {
	o.Helper()
	return o.succeeds().expect(o.stderr == "", "nothing on stderr")
}

func TestARunIsScheduledLikeItsCaller(t *testing.T) {
	l := newLab(t)
	l.setRules()
	const show = `nice; nproc; ionice; chrt -p $$ | grep -o 'SCHED_.*'; cat /proc/self/oom_score_adj /proc/self/timerslack_ns`
	lowered := strings.Fields("/usr/bin/nice -n 7 taskset -c 0 ionice -c 3 chrt --batch 0 choom -n 321 --")
	lowered = append(lowered, "sh", "-c", `echo 70000 >/proc/self/timerslack_ns; exec "$@"`, "sh")
	l.as(bob).runUnder(lowered, "sh", "-c", show).isSilent().gives("7\n1\nidle\nSCHED_BATCH\n321\n70000\n")
	l.as(bob).run("sh", "-c", show).isSilent().gives(l.exec("/bin/sh", "-c", show).stdout)
}

func TestARunIsNotScheduledLikeItsDaemon(t *testing.T) {
	l := newBareLab(t)
	l.exec(bash, "-c", `trap '' HUP INT; exec nice -n 9 taskset -c 0 "$0" up --detach`, daemonProgram).succeeds()
	const show = `nice; nproc; grep SigIgn /proc/self/status`
	usual := []string{"/usr/bin/env", "--default-signal"}
	l.runUnder(usual, "sh", "-c", show).gives(l.exec(usual[0], usual[1], "sh", "-c", show).stdout)
}

func TestARunRefusesNamespacesThatItCannotKeep(t *testing.T) {
	l := newLab(t)
	l.runUnder([]string{"/usr/bin/unshare", "--net"}, "echo", "ran").exits(125).gives("").says("network namespace", "cannot keep")
	l.runUnder([]string{"/usr/bin/unshare", "--map-root-user"}, "echo", "ran").exits(125).gives("").says("user namespace", "cannot keep")
	harmless := strings.Fields("/usr/bin/unshare --uts --ipc --cgroup --pid --fork --mount-proc")
	l.runUnder(harmless, "echo", "ran").succeeds().gives("ran\n")

	owner := l.startProbe(l.command(l.Context(), "/usr/bin/unshare", "--map-root-user", "--mount", python, "-c", probeSource))
	enter := []string{"/usr/bin/nsenter", "--mount", "--target", fmt.Sprint(owner.cmd.Process.Pid)}
	l.runUnder(enter, "echo", "ran").exits(125).gives("").says("mounts that belong to another user namespace")
}

func TestRootWithFewCapabilitiesGainsNone(t *testing.T) {
	l := newLab(t)
	l.setRules()
	weak := []string{"/usr/bin/setpriv", "--bounding-set=-all"}
	l.runUnder(weak, "id", "-u").isSilent().gives("0\n")
	l.runUnder(weak, "--user", "bob", "--", "id", "-u").exits(125).gives("").says("CAP_SETUID")
	l.with("SUDO_UID=4202").runUnder(weak, "id", "-u").exits(125).gives("").says("CAP_SETUID")
	l.runUnder([]string{"/usr/bin/setpriv", "--bounding-set=-all,+setuid,+setgid"}, "--user", "bob", "--", "id", "-u").gives("4202\n")
}

func TestARunKeepsItsCallersSeccompFilters(t *testing.T) {
	l := newLab(t)
	l.setRules()
	l.file("file", "")
	filters := slices.Concat(refusing(fmt.Sprint(unix.SYS_SYMLINKAT), unix.EMLINK), refusing(fmt.Sprint(unix.SYS_LINKAT), unix.EXDEV))
	l.runUnder(filters, "sh", "-c", "ln -s file soft; ln file hard; cp file copy").succeeds().says("Too many links", "cross-device")
	l.exec("/usr/bin/ls", "soft", "hard", "copy").gives("copy\n")
}

func TestUnderOneSeccompFilterDaemonAndCallerWork(t *testing.T) {
	l := newBareLab(t)
	container := refusing(fmt.Sprint(unix.SYS_SYMLINKAT), unix.EMLINK)
	l.exec(container[0], append(container[1:], daemonProgram, "up", "--detach")...).succeeds()
	l.setRules()
	l.runUnder(container, "true").isSilent()
	stricter := slices.Concat(container, refusing(fmt.Sprint(unix.SYS_LINKAT), unix.EXDEV))
	l.runUnder(stricter, "echo", "ran").exits(125).gives("").says("seccomp filter", "cannot keep")
}

func TestARunKeepsItsCallersBanOnWritableCode(t *testing.T) {
	l := newLab(t)
	if _, err := unix.PrctlRetInt(unix.PR_GET_MDWE, 0, 0, 0, 0); err != nil {
		t.Skip("this kernel has no PR_SET_MDWE")
	}
	const writableCode = "import mmap; mmap.mmap(-1, 4096, prot=mmap.PROT_WRITE | mmap.PROT_EXEC)"
	l.run(python, "-c", writableCode).succeeds()
	l.runUnder([]string{python, "-c", confineSource, "mdwe", "-"}, python, "-c", writableCode).fails().says("PermissionError")
}

func TestARunRefusesACallerUnderLandlock(t *testing.T) {
	l := newLab(t)
	l.runUnder([]string{python, "-c", confineSource, "landlock", "-"}, "echo", "ran").exits(125).gives("").says("Landlock", "cannot keep")
}

func TestARunJoinsItsCallersV1Cgroups(t *testing.T) {
	l := newLab(t)
	mounts := must(mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup")))
	at := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return strings.HasSuffix(m.VFSOptions, ",pids") })
	if at < 0 {
		t.Skip("the pids controller is not on cgroup v1 here")
	}
	group := must(os.MkdirTemp(mounts[at].Mountpoint, "e2e"))
	t.Cleanup(func() { l.eventually("the cgroup to empty", func() bool { return os.Remove(group) == nil }) })
	check(os.WriteFile(group+"/pids.max", []byte("60"), 0))
	join := []string{"/bin/sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, group}
	const forks = "import os\nfor _ in range(80): os.fork() or os._exit(0)" // nothing reaps them, so each counts
	l.runUnder(join, python, "-c", forks).fails().says("BlockingIOError")
	l.run(python, "-c", forks).succeeds()
}

// v2Limits each have a strict value and a looser one.
var v2Limits = []struct{ controller, file, strict, loose string }{
	{"pids", "pids.max", "300", "400"},
	{"memory", "memory.max", "1073741824", "2147483648"},
	{"cpu", "cpu.max", "150000 100000", "90000 50000"},
	{"cpuset", "cpuset.cpus", "0", ""},
	{"hugetlb", "hugetlb.2MB.max", "2097152", "4194304"},
}

// passOn makes the root cgroup pass a controller on until the test ends, and reports whether it has that controller.
func passOn(t *testing.T, controller string) bool {
	root := string(must(cgroup.Root()))
	lists := func(file string) bool {
		return slices.Contains(strings.Fields(string(must(os.ReadFile(root+"/"+file)))), controller)
	}
	if lists("cgroup.controllers") && !lists("cgroup.subtree_control") {
		check(os.WriteFile(root+"/cgroup.subtree_control", []byte("+"+controller), 0))
		t.Cleanup(func() { _ = os.WriteFile(root+"/cgroup.subtree_control", []byte("-"+controller), 0) }) // another may use it by now
	}
	return lists("cgroup.controllers")
}

func TestARunHasTheLimitsOfItsCallersCgroup(t *testing.T) {
	kerneltest.Require(t)
	for _, limit := range v2Limits {
		t.Run(limit.file, func(t *testing.T) {
			if !passOn(t, limit.controller) {
				t.Skip("this controller is not on cgroup v2 here")
			}
			l := newBareLab(t).up()
			l.setRules()
			slice := l.newCgroup()
			check(os.WriteFile(string(slice.Child("cgroup.subtree_control")), []byte("+"+limit.controller), 0))
			check(os.WriteFile(string(slice.Child(limit.file)), []byte(limit.strict), 0))
			check(os.WriteFile(string(slice.Child("inner").Child(limit.file)), []byte(limit.loose), 0))
			show := fmt.Sprintf(`cat %s$(sed -n 's/^0:://p' /proc/self/cgroup)/%s`, must(cgroup.Root()), limit.file)
			l.runIn(slice.Child("inner"), "sh", "-c", show).isSilent().gives(limit.strict + "\n")
			another := l.run("sh", "-c", show).succeeds()
			another.expect(another.stdout != limit.strict+"\n", "no limit for another caller")
		})
	}
}

// attachProgram attaches a program to a cgroup of the test's own, until the test ends.
func (l *lab) attachProgram(group cgroup.Group, name string, kind ebpf.ProgramType, hook ebpf.AttachType, code ...asm.Instruction) {
	spec := &ebpf.ProgramSpec{Name: name, Type: kind, AttachType: hook, Instructions: append(code, asm.Return()), License: "GPL"}
	loaded := must(ebpf.NewProgram(spec))
	defer loaded.Close()
	attached := must(link.AttachCgroup(link.CgroupOptions{Path: string(group), Attach: hook, Program: loaded}))
	l.Cleanup(func() { attached.Close() })
}

func TestTheFiltersOfACallersCgroupHoldOrAreRefused(t *testing.T) {
	l := newLab(t)
	l.setRules()
	const minorOffset, minorOfZero = 8, 5
	devices := l.newCgroup()
	l.attachProgram(devices, "sd_devices", ebpf.CGroupDevice, ebpf.AttachCGroupDevice,
		asm.LoadMem(asm.R0, asm.R1, minorOffset, asm.Word), asm.Xor.Imm(asm.R0, minorOfZero),
		asm.JEq.Imm(asm.R0, 0, "end"), asm.Mov.Imm(asm.R0, 1), asm.Mov.Reg(asm.R0, asm.R0).WithSymbol("end"))
	l.runIn(devices.Child("inner"), "head", "-qc1", "/dev/zero", "/dev/full").fails().gives("\x00").says("/dev/zero", "not permitted")

	counted, denied := l.newCgroup(), l.newCgroup()
	l.attachProgram(counted, "sd_fw_egress", ebpf.CGroupSKB, ebpf.AttachCGroupInetEgress, asm.Mov.Imm(asm.R0, 1))
	l.runIn(counted.Child("inner"), "true").isSilent()
	l.attachProgram(denied, "sd_fw_egress", ebpf.CGroupSKB, ebpf.AttachCGroupInetEgress, asm.Mov.Imm(asm.R0, 0))
	l.runIn(denied.Child("inner"), "echo", "ran").exits(125).gives("").says("network filter", "sd_fw_egress")
}

func TestARunIsToldThatItsCallersFilterForbidsInnerSandboxes(t *testing.T) {
	filter := refusing(fmt.Sprint(unix.SYS_UNSHARE), unix.EPERM)
	newLab(t).runUnder(filter, "--nested", "--user", fmt.Sprint(bob), "--", "true").says("seccomp filter forbids user namespaces")
}
