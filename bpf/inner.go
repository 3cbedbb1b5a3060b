package bpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
)

// FileID is equal for two descriptors only if they are of one file.
type FileID struct{ id hooksFileId }

// Place is a folder on one mount. It is equal at two times only if that mount's namespace has not changed in between.
type Place struct{ place hooksPlace }

// InnerFile is a program or a script of a process in an inner sandbox, whose mounts can put any file at any path.
type InnerFile struct {
	Run RunID
	// Path is as the process sees it.
	Path string
	// Program is the file that the process runs. For a script, that is its interpreter.
	Program FileID
	// Script is nil for a program.
	Script *ScriptStart
}

// ScriptStart is how a process was started as a script.
type ScriptStart struct {
	PID  int
	Root Place
	// Folder is the working directory, and FolderPath its path, if the script was named from there. Else FolderPath is empty.
	Folder     Place
	FolderPath string
}

// Describe identifies an open file, which may be O_PATH. It asks no file system.
func (h *Hooks) Describe(file *os.File) (FileID, Place, error) {
	description := hooksDescription{Descriptor: uint64(file.Fd())}
	packet, err := binary.Append(make([]byte, ethernetHeaderBytes), binary.NativeEndian, description)
	if err != nil {
		return FileID{}, Place{}, err
	}
	answer := make([]byte, len(packet))
	isFound, err := h.describe.Run(&ebpf.RunOptions{Data: packet, DataOut: answer})
	if err != nil {
		return FileID{}, Place{}, fmt.Errorf("identify %s: %w", file.Name(), err)
	}
	if isFound == 0 {
		return FileID{}, Place{}, errors.New("identify " + file.Name() + ": it is not open")
	}
	_, err = binary.Decode(answer[ethernetHeaderBytes:], binary.NativeEndian, &description)
	return FileID{description.File}, Place{description.Place}, err
}

// verifierOf returns a function that has the handler check a path once, or nil if the kernel has no origin for it.
func (h *Hooks) verifierOf(id uint64, text *hooksPathText) func() string {
	var origin hooksOrigin
	if h.handler == nil || h.maps.Origins.Lookup(id, &origin) != nil {
		return nil
	}
	file := InnerFile{Run: RunID(origin.Run), Path: text.path(), Program: FileID{origin.Program}}
	if text.State == pathInnerScript {
		file.Script = &ScriptStart{PID: int(origin.Pid), Root: Place{origin.Root}, Folder: Place{origin.Folder}, FolderPath: text.folder()}
	}
	return sync.OnceValue(func() string { return h.handler.VerifyInner(file) })
}

// folder returns the folder that a script's path starts from, or "" if that is absolute.
func (t *hooksPathText) folder() string {
	parts := strings.Split(string(unsafe.Slice((*byte)(unsafe.Pointer(&t.Parts[0])), t.Length-1)), "\x00")
	if strings.HasPrefix(parts[0], "/") {
		return ""
	}
	names := parts[1:]
	slices.Reverse(names)
	return "/" + strings.Join(names, "/")
}

// removeOrigins spares other runs the walk of the table. Its caller holds h.mu.
func (h *Hooks) removeOrigins(run RunID) error {
	if t := h.tallies[run]; t == nil || !t.isNested {
		return nil
	}
	return removeIf(h.maps.Origins, func(_ uint64, origin *hooksOrigin) bool { return RunID(origin.Run) == run })
}
