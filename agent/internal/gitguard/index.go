package gitguard

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"path/filepath"
	"slices"
)

// The format is in git's gitformat-index(5).
const (
	maxIndexBytes   = 512 << 20
	maxIndexEntries = 4 << 20
	// maxNamedPaths bounds the paths that one index has the guard look at.
	maxNamedPaths = 1 << 18
	maxNameBytes  = 16 << 10

	indexHeaderBytes = 12
	entryStatBytes   = 40
	modeOffset       = 24
	typeMask         = 0o170000
	typeGitlink      = 0o160000
	typeFolder       = 0o040000
	flagExtended     = 0x4000
	nameLengthMask   = 0xfff
)

// errOddIndex is for an index that git would not have written, and may read otherwise than this package.
var errOddIndex = errors.New("not an index as git writes it")

// An index has what git's index says of other repositories.
type index struct {
	// gitlinks are the paths of repositories. sparse are folders whose entries are in a tree, and may be gitlinks.
	gitlinks, sparse []string
	// shared names the file that has the rest of a split index.
	shared string
	// replacesShared means that some entry of that file is a gitlink or a folder, though that file may not say so.
	replacesShared bool
}

type indexReader struct {
	index
	in        *bufio.Reader
	at        int64
	version   uint32
	hashBytes int
	// namesAll takes each entry for a gitlink.
	namesAll bool
	name     []byte
	// starts has the offset of each entry, or zero if it cannot be read without the one before.
	starts []uint32
}

// readIndex reads an index of some size, whose object names are hashBytes long.
func readIndex(file io.ReaderAt, size int64, hashBytes int, namesAll bool) (index, error) {
	r := &indexReader{in: bufio.NewReaderSize(io.NewSectionReader(file, 0, size), 64<<10), hashBytes: hashBytes, namesAll: namesAll}
	header, err := r.take(indexHeaderBytes)
	if err != nil || size > maxIndexBytes || string(header[:4]) != "DIRC" {
		return index{}, errOddIndex
	}
	r.version = binary.BigEndian.Uint32(header[4:])
	count := binary.BigEndian.Uint32(header[8:])
	if r.version < 2 || r.version > 4 || count > maxIndexEntries {
		return index{}, errOddIndex
	}
	for range count {
		if err := r.entry(); err != nil {
			return index{}, errOddIndex
		}
	}
	if !extensionsBeginAt(file, size, hashBytes, r.at) || r.extensions(size-int64(hashBytes)) != nil {
		return index{}, errOddIndex
	}
	return r.index, nil
}

// take returns bytes that last until the next call.
func (r *indexReader) take(n int) ([]byte, error) {
	taken, err := r.in.Peek(n)
	if err != nil {
		return nil, err
	}
	r.at += int64(n)
	_, err = r.in.Discard(n)
	return taken, err
}

func (r *indexReader) entry() error {
	start := r.at
	fixed, err := r.take(entryStatBytes + r.hashBytes + 2)
	if err != nil {
		return err
	}
	kind, flags := binary.BigEndian.Uint32(fixed[modeOffset:])&typeMask, binary.BigEndian.Uint16(fixed[len(fixed)-2:])
	if flags&flagExtended != 0 {
		if _, err := r.take(2); err != nil {
			return err
		}
	}
	kept, err := r.keptOfName()
	if err != nil {
		return err
	}
	rest, err := r.in.ReadSlice(0)
	if err != nil {
		return err
	}
	r.at += int64(len(rest))
	r.name = append(r.name[:kept], rest[:len(rest)-1]...)
	if len(r.name) > maxNameBytes || min(len(r.name), nameLengthMask) != int(flags&nameLengthMask) {
		return errOddIndex
	}
	if r.version < 4 {
		if _, err := r.take(int((start - r.at) & 7)); err != nil {
			return err
		}
	}
	if kept > 0 {
		start = 0
	}
	r.starts = append(r.starts, uint32(start))
	return r.note(kind)
}

// keptOfName returns how much of the last name begins the next one. Only version 4 shares any.
func (r *indexReader) keptOfName() (int, error) {
	if r.version < 4 {
		return 0, nil
	}
	for dropped := -1; dropped <= len(r.name); {
		next, err := r.take(1)
		if err != nil {
			return 0, err
		}
		dropped = (dropped+1)<<7 | int(next[0]&0x7f)
		if next[0]&0x80 == 0 && dropped <= len(r.name) {
			return len(r.name) - dropped, nil
		}
	}
	return 0, errOddIndex
}

func (r *indexReader) note(kind uint32) error {
	if kind != typeGitlink && kind != typeFolder && !r.namesAll {
		return nil
	}
	name := string(r.name)
	switch {
	case name == "":
		r.replacesShared = true
		return nil
	case !filepath.IsLocal(name), len(r.gitlinks)+len(r.sparse) >= maxNamedPaths:
		return errOddIndex
	case kind == typeFolder:
		r.sparse = append(r.sparse, name)
	default:
		r.gitlinks = append(r.gitlinks, name)
	}
	return nil
}

func (r *indexReader) extensions(end int64) error {
	const maxExtensions, maxTableBytes = 64, 32 << 10
	for range maxExtensions {
		if r.at == end {
			return nil
		}
		header, err := r.take(8)
		if err != nil {
			return err
		}
		name, size := string(header[:4]), int(binary.BigEndian.Uint32(header[4:]))
		if name != "link" && name != "IEOT" {
			r.at += int64(size)
			if _, err := r.in.Discard(size); err != nil {
				return err
			}
			continue
		}
		body, err := r.take(min(size, maxTableBytes))
		switch {
		case err != nil, name == "IEOT" && (size > maxTableBytes || !r.agreesWith(body)), name == "link" && size < r.hashBytes:
			return errOddIndex
		case name == "link" && !bytes.Equal(body[:r.hashBytes], make([]byte, r.hashBytes)):
			r.shared = "sharedindex." + hex.EncodeToString(body[:r.hashBytes])
		}
		r.at += int64(size - len(body))
		if _, err := r.in.Discard(size - len(body)); err != nil {
			return err
		}
	}
	return errOddIndex
}

// agreesWith checks the table by which git's threads find their entries.
func (r *indexReader) agreesWith(table []byte) bool {
	if len(table)%8 != 4 {
		return false
	}
	next := 0
	for block := range slices.Chunk(table[4:], 8) {
		offset := binary.BigEndian.Uint32(block)
		if next >= len(r.starts) || offset == 0 || r.starts[next] != offset {
			return false
		}
		next += int(binary.BigEndian.Uint32(block[4:]))
	}
	return next == len(r.starts)
}

// extensionsBeginAt checks the record at an index's end, if there is one, by which git finds the extensions.
func extensionsBeginAt(file io.ReaderAt, size int64, hashBytes int, offset int64) bool {
	var record [12]byte
	for _, recordHashBytes := range []int{sha1Bytes, hashBytes} {
		_, err := file.ReadAt(record[:], size-int64(hashBytes+recordHashBytes+len(record)))
		if err == nil && string(record[:4]) == "EOIE" && int64(binary.BigEndian.Uint32(record[8:])) != offset {
			return false
		}
	}
	return true
}

// The lengths of object names.
const (
	sha1Bytes   = 20
	sha256Bytes = 32
)
