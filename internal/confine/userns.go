package confine

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/osthread"
)

// Obstacle is something outside a run that keeps it from making user namespaces.
type Obstacle struct{ Cause, Remedy string }

// sysctlObstacles are the settings in /proc/sys that forbid user namespaces when they have some value.
var sysctlObstacles = []struct {
	file, value string
	Obstacle
}{
	{"user/max_user_namespaces", "0", Obstacle{
		"user.max_user_namespaces is 0, which forbids user namespaces", "sudo sysctl user.max_user_namespaces=15000",
	}},
	{"kernel/unprivileged_userns_clone", "0", Obstacle{
		"kernel.unprivileged_userns_clone is 0, which forbids user namespaces", "sudo sysctl kernel.unprivileged_userns_clone=1",
	}},
	{"kernel/apparmor_restrict_unprivileged_userns", "1", Obstacle{
		"AppArmor allows user namespaces only to programs whose profile has the rule userns",
		"give the program, such as bwrap, such a profile, or: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0",
	}},
}

// HostObstacle returns what keeps all users but root from making user namespaces, or nil. sysctls is /proc/sys.
func HostObstacle(sysctls string) *Obstacle {
	for _, setting := range sysctlObstacles {
		value, _ := os.ReadFile(filepath.Join(sysctls, setting.file)) // most kernels lack some
		if strings.TrimSpace(string(value)) == setting.value {
			return &setting.Obstacle
		}
	}
	if _, err := os.Stat(filepath.Join(sysctls, sysctlObstacles[0].file)); err != nil {
		return &Obstacle{"this kernel has no user namespaces", "use a kernel with CONFIG_USER_NS"}
	}
	return nil
}

// CallersObstacle returns what a run inherits from its caller that forbids user namespaces, or nil.
func CallersObstacle(view View, inherited Inherited) *Obstacle {
	if slices.ContainsFunc(inherited.SeccompFilters, forbidsUserNamespaces) {
		return &Obstacle{
			"the caller's seccomp filter forbids user namespaces",
			"run from outside it, as without RestrictNamespaces= or a container's default profile",
		}
	}
	if view.isChroot() {
		return &Obstacle{
			"the caller is in a chroot, where the kernel allows no user namespaces", "run from outside it, or enter it with pivot_root",
		}
	}
	return nil
}

// forbidsUserNamespaces runs a filter on the calls with which programs make one. It is false for a filter that it cannot run.
func forbidsUserNamespaces(filter []unix.SockFilter) bool {
	instructions := make(program, len(filter))
	for i, f := range filter {
		instructions[i] = bpf.RawInstruction{Op: f.Code, Jt: f.Jt, Jf: f.Jf, K: f.K}.Disassemble()
	}
	machine, err := bpf.NewVM(instructions)
	if err != nil {
		return false
	}
	native := abis()[0]
	return slices.ContainsFunc([]uint32{native.clone, native.unshare}, func(number uint32) bool {
		call := make([]byte, 64) // a struct seccomp_data. This machine loads words as packets have them.
		binary.BigEndian.PutUint32(call, number)
		binary.BigEndian.PutUint32(call[4:], native.arch)
		binary.BigEndian.PutUint32(call[16:], unix.CLONE_NEWUSER|unix.CLONE_NEWNS)
		verdict, err := machine.Run(call)
		action := uint32(verdict) & unix.SECCOMP_RET_ACTION_FULL
		return err == nil && action != unix.SECCOMP_RET_ALLOW && action != unix.SECCOMP_RET_LOG
	})
}

// isChroot reports whether the view's root is not that of its namespace.
func (v View) isChroot() bool {
	const fields = unix.STATX_INO | unix.STATX_MNT_ID
	var top, root unix.Statx_t
	err := osthread.Run(func() error {
		if err := v.enterNamespace(); err != nil {
			return err
		}
		if err := unix.Statx(unix.AT_FDCWD, "/", unix.AT_STATX_DONT_SYNC, fields, &top); err != nil {
			return err
		}
		return unix.Statx(int(v.Root.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, fields, &root)
	})
	return err == nil && (top.Ino != root.Ino || top.Mnt_id != root.Mnt_id)
}
