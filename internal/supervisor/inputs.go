package supervisor

import (
	"io"
	"os"
)

// An input is a file of the caller's that the command reads through another descriptor.
type input struct{ original, replacement *os.File }

// protectInput returns the file that the command gets for one of the caller's.
func (s *session) protectInput(file *os.File) (*os.File, error) {
	if info, err := file.Stat(); err == nil && !info.Mode().IsRegular() { // so most runs need not wait for their mounts here
		return file, nil
	}
	if err := s.awaitMounts(); err != nil {
		return nil, err
	}
	replacement, err := s.mounts.ProtectInput(file)
	if err != nil || replacement == nil {
		return file, err
	}
	s.inputs = append(s.inputs, input{file, replacement})
	return replacement, nil
}

// returnOffsets lets the caller go on reading where the command has stopped, as a shell's loop does.
func (s *session) returnOffsets() {
	for _, in := range s.inputs {
		if offset, err := in.replacement.Seek(0, io.SeekCurrent); err == nil {
			_, _ = in.original.Seek(offset, io.SeekStart) // it could seek before
		}
	}
}
