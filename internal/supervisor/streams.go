package supervisor

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"
)

// streams are the command's stdin, stdout and stderr, but for those on the terminal.
type streams struct {
	passed   []*os.File
	pipeEnds []*os.File // those of passed that this process must close
	drained  sync.WaitGroup
}

// prepareStreams puts a pipe in place of a socket. A socket made outside the run
// is out of the hooks' reach, and could be aimed anywhere.
func prepareStreams(own [3]*os.File, onTerminal [3]bool) (*streams, error) {
	s := &streams{}
	var stdout fs.FileInfo
	for i, file := range own {
		if onTerminal[i] {
			continue
		}
		info, err := file.Stat()
		switch {
		case err != nil:
			return nil, err
		case info.IsDir(): // it would lead around the run's mounts
			return nil, fmt.Errorf("%s is a directory", file.Name())
		case info.Mode().Type() != fs.ModeSocket && !isTerminal(file):
		case i == 2 && stdout != nil && os.SameFile(info, stdout):
			file = s.passed[len(s.passed)-1] // one pipe keeps their order
		default:
			if file, err = s.relay(file, i == 0); err != nil {
				return nil, err
			}
		}
		if s.passed = append(s.passed, file); i == 1 {
			stdout = info
		}
	}
	return s, nil
}

// relay ends like a pipe does: when either side closes.
func (s *streams) relay(outer *os.File, inward bool) (*os.File, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	pump := func(to io.Writer, from io.Reader, end io.Closer) {
		// Wrapped, because splice would hold the pipe's lock while it waits for the socket.
		_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
		end.Close()
	}
	if inward {
		go pump(writer, outer, writer)
		s.pipeEnds = append(s.pipeEnds, reader)
		return reader, nil
	}
	s.drained.Go(func() { pump(outer, reader, reader) })
	s.pipeEnds = append(s.pipeEnds, writer)
	return writer, nil
}
