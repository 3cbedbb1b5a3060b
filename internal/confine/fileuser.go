package confine

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// setFileUser has this thread, which must end afterwards, reach files under a user's ids. It keeps
// the capabilities that are not about files. With overrides it keeps those that are, too.
func setFileUser(user syscall.Credential, overrides bool) error {
	groups := make([]int, len(user.Groups))
	for i, group := range user.Groups {
		groups[i] = int(group)
	}
	if err := unix.Setgroups(groups); err != nil {
		return err
	}
	if err := unix.Setfsgid(int(user.Gid)); err != nil {
		return err
	}
	if err := unix.Setfsuid(int(user.Uid)); err != nil {
		return err
	}
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(header, &sets[0]); err != nil {
		return err
	}
	sets[0].Effective, sets[1].Effective = sets[0].Permitted, sets[1].Permitted
	if !overrides {
		sets[0].Effective &^= 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_DAC_READ_SEARCH
	}
	return unix.Capset(header, &sets[0])
}
