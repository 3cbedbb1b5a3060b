package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/proto"
)

// syncDelay keeps the wait for the disk out of the start of a run, and spares it for a record that is soon removed.
const syncDelay = 250 * time.Millisecond

// ErrNotSaved is in each error of SaveLasting.
var ErrNotSaved = errors.New("the record is not saved")

// SaveLasting is like Save, for a record that should outlast a loss of power. It makes the record's folder.
func SaveLasting(path string, record proto.Message) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return fmt.Errorf("%w: %w", ErrNotSaved, err)
	}
	if err := Save(path, record); err != nil {
		return fmt.Errorf("%w: %w", ErrNotSaved, err)
	}
	time.AfterFunc(syncDelay, func() {
		for _, name := range []string{path, filepath.Dir(path)} {
			file, err := os.Open(name)
			if err != nil {
				return
			}
			_ = file.Sync() // the kernel writes it later in any case
			file.Close()
		}
	})
	return nil
}

// SaveDurably is like SaveLasting, but returns only once the record is on the disk.
func SaveDurably(path string, record proto.Message) error {
	content, err := encode(record)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return WriteDurably(path, content, 0o600)
}

// WriteDurably replaces a file whole, and returns once that is on the disk.
func WriteDurably(path string, content []byte, mode fs.FileMode) error {
	err := replace(path, content, func(file *os.File) error { return errors.Join(file.Chmod(mode), file.Sync()) })
	if err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}
