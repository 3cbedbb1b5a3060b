package bpf

import "golang.org/x/sys/unix"

// See enum call_kind.
const (
	opens        = uint8(hooksCallKindCALL_OPEN)
	opensHow     = uint8(hooksCallKindCALL_OPEN_HOW)
	executes     = uint8(hooksCallKindCALL_EXECUTE)
	changes      = uint8(hooksCallKindCALL_CHANGE)
	changesName  = uint8(hooksCallKindCALL_NAME)
	binds        = uint8(hooksCallKindCALL_BIND)
	connects     = uint8(hooksCallKindCALL_CONNECT)
	clones       = uint8(hooksCallKindCALL_CLONE)
	sendsMessage = uint8(hooksCallKindCALL_SEND_MESSAGE)
)

type fileCallTable [hooksSizeFILE_CALLS]hooksFileCall

// fileCalls tells the hook which arguments of each system call name files.
// A link needs to write only its new name, so the old one is left out.
func fileCalls() *fileCallTable {
	calls := &fileCallTable{
		unix.SYS_OPENAT:   {Kind: opens, Descriptor: 1, Path: 2},
		unix.SYS_OPENAT2:  {Kind: opensHow, Descriptor: 1, Path: 2},
		unix.SYS_EXECVE:   {Kind: executes, Path: 1},
		unix.SYS_EXECVEAT: {Kind: executes, Descriptor: 1, Path: 2},

		unix.SYS_TRUNCATE:      {Kind: changes, Path: 1},
		unix.SYS_SETXATTR:      {Kind: changes, Path: 1},
		unix.SYS_LSETXATTR:     {Kind: changes, Path: 1},
		unix.SYS_REMOVEXATTR:   {Kind: changes, Path: 1},
		unix.SYS_LREMOVEXATTR:  {Kind: changes, Path: 1},
		unix.SYS_FCHMOD:        {Kind: changes, Descriptor: 1},
		unix.SYS_FCHOWN:        {Kind: changes, Descriptor: 1},
		unix.SYS_FSETXATTR:     {Kind: changes, Descriptor: 1},
		unix.SYS_FREMOVEXATTR:  {Kind: changes, Descriptor: 1},
		unix.SYS_FCHMODAT:      {Kind: changes, Descriptor: 1, Path: 2},
		unix.SYS_FCHMODAT2:     {Kind: changes, Descriptor: 1, Path: 2},
		unix.SYS_FCHOWNAT:      {Kind: changes, Descriptor: 1, Path: 2},
		unix.SYS_UTIMENSAT:     {Kind: changes, Descriptor: 1, Path: 2},
		unix.SYS_SETXATTRAT:    {Kind: changes, Descriptor: 1, Path: 2},
		unix.SYS_REMOVEXATTRAT: {Kind: changes, Descriptor: 1, Path: 2},

		unix.SYS_MKDIRAT:   {Kind: changesName, Descriptor: 1, Path: 2},
		unix.SYS_MKNODAT:   {Kind: changesName, Descriptor: 1, Path: 2},
		unix.SYS_UNLINKAT:  {Kind: changesName, Descriptor: 1, Path: 2},
		unix.SYS_SYMLINKAT: {Kind: changesName, Descriptor: 2, Path: 3},
		unix.SYS_LINKAT:    {Kind: changesName, Descriptor: 3, Path: 4},
		unix.SYS_RENAMEAT:  {Kind: changesName, Descriptor: 1, Path: 2, NewDescriptor: 3, NewPath: 4},
		unix.SYS_RENAMEAT2: {Kind: changesName, Descriptor: 1, Path: 2, NewDescriptor: 3, NewPath: 4},

		unix.SYS_BIND:     {Kind: binds, Path: 2},
		unix.SYS_CONNECT:  {Kind: connects, Path: 2},
		unix.SYS_SENDTO:   {Kind: connects, Path: 5},
		unix.SYS_SENDMSG:  {Kind: sendsMessage, Path: 2},
		unix.SYS_SENDMMSG: {Kind: sendsMessage, Path: 2}, // it fails only if its first message does

		unix.SYS_CLONE:   {Kind: clones},
		unix.SYS_UNSHARE: {Kind: clones},
	}
	calls.addOlder()
	return calls
}
