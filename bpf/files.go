package bpf

import (
	"syscall"

	"github.com/openshell/openshell/internal/access"
)

// FileRefusal is one or more equal system calls of a run that failed on a file or on a Unix socket's path.
type FileRefusal struct {
	Run     RunID
	Subject access.Subject
	// Path is absolute as the process sees it: its argument, after its working directory or the folder that it
	// gave. Links and ".." are not resolved.
	Path string
	Use  access.Use
	// InFolder means that the call adds, removes or renames a name, so it needs the folder that holds Path.
	// It is false for an open that may create its file.
	InFolder bool
	Errno    syscall.Errno
	Count    uint64
	// Lost means that only the run and the count are known, because the run made
	// too many different calls too quickly, or because the path could not be read.
	Lost bool
}
