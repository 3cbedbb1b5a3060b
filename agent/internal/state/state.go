// Package state reads and writes the records that an agent leaves for the next one.
package state

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"
)

// header begins each file. Its number is the version of the format. The CRC-32 of the record follows, and then the record.
const header = "openshell state 1\n"

// ErrUnreadable means that a record is damaged, or in a format that this version does not know.
var ErrUnreadable = errors.New("its record is damaged, or is from another version of openshell")

// Save replaces a file whole, so that a kill leaves the old record or the new.
func Save(path string, record proto.Message) error {
	content, err := encode(record)
	if err != nil {
		return err
	}
	return replace(path, content, func(*os.File) error { return nil })
}

func encode(record proto.Message) ([]byte, error) {
	encoded, err := proto.Marshal(record)
	return slices.Concat([]byte(header), checksum(encoded), encoded), err
}

// replace calls finish on the new file, before that takes the place of the old.
func replace(path string, content []byte, finish func(*os.File) error) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".new")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	if _, err := file.Write(content); err != nil {
		return err
	}
	if err := finish(file); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// Load reads a file into record.
func Load(path string, record proto.Message) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	content, isKnown := bytes.CutPrefix(content, []byte(header))
	// A record that has lost its end may still parse, and lack what restricts a run.
	if !isKnown || len(content) < crc32.Size || !bytes.HasPrefix(content, checksum(content[crc32.Size:])) {
		return ErrUnreadable
	}
	if err := proto.Unmarshal(content[crc32.Size:], record); err != nil {
		return fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return nil
}

func checksum(encoded []byte) []byte {
	return binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(encoded))
}

// Bytes converts paths for a record, whose strings must be UTF-8.
func Bytes(texts []string) [][]byte {
	var converted [][]byte
	for _, text := range texts {
		converted = append(converted, []byte(text))
	}
	return converted
}

// Strings undoes Bytes.
func Strings(stored [][]byte) []string {
	var converted []string
	for _, text := range stored {
		converted = append(converted, string(text))
	}
	return converted
}
