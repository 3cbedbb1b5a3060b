package bpf

import "golang.org/x/sys/unix"

// addOlder adds the calls that newer processors have only in the form that takes a descriptor.
func (t *fileCallTable) addOlder() {
	t[unix.SYS_OPEN] = hooksFileCall{Kind: opens, Path: 1}
	for _, call := range []int{unix.SYS_CREAT, unix.SYS_CHMOD, unix.SYS_CHOWN, unix.SYS_LCHOWN, unix.SYS_UTIME, unix.SYS_UTIMES} {
		t[call] = hooksFileCall{Kind: changes, Path: 1}
	}
	t[unix.SYS_FUTIMESAT] = hooksFileCall{Kind: changes, Descriptor: 1, Path: 2}
	for _, call := range []int{unix.SYS_MKDIR, unix.SYS_MKNOD, unix.SYS_UNLINK, unix.SYS_RMDIR} {
		t[call] = hooksFileCall{Kind: changesName, Path: 1}
	}
	t[unix.SYS_LINK] = hooksFileCall{Kind: changesName, Path: 2}
	t[unix.SYS_SYMLINK] = hooksFileCall{Kind: changesName, Path: 2}
	t[unix.SYS_RENAME] = hooksFileCall{Kind: changesName, Path: 1, NewPath: 2}
}
