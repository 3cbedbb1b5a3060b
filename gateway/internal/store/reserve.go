package store

import (
	"context"
	"database/sql"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Priority says how much of SQLite's reserved room a change may use once the disk is full.
type Priority int

// The priorities.
const (
	// Ordinary changes may use half of it.
	Ordinary Priority = iota
	// Deferrable changes are those that a sandbox can cause without end. They use none.
	Deferrable
	// Urgent changes may take access away. They can use all of it.
	Urgent
)

var errReserved = errors.New("what room is left is kept for revokes")

type priorityKey struct{}

// WithPriority gives a priority to the changes that are made under the context.
func WithPriority(ctx context.Context, priority Priority) context.Context {
	return context.WithValue(ctx, priorityKey{}, priority)
}

const (
	reservedBytes = 8 << 20
	// reserveStep is reserved on top, so that most changes need no allocation.
	reserveStep = 1 << 20
)

// A reserve is room on the disk past the end of SQLite's write-ahead log, which a sandbox cannot take by filling the disk.
// A commit needs only the log. If the database itself cannot grow, its checkpoints fail, and the log goes on growing.
type reserve struct {
	// holder keeps a connection open, since the last one to close deletes the log.
	holder *sql.DB
	// index is the log's shared memory. To close it would drop this process's locks on it.
	log, index *os.File
}

// openReserve takes over holder, a pool of its own on the database at path.
func openReserve(ctx context.Context, holder *sql.DB, path string) (*reserve, error) {
	r := &reserve{holder: holder}
	var tables int
	err := holder.QueryRowContext(ctx, `SELECT COUNT(*) FROM sqlite_schema`).Scan(&tables)
	if err == nil {
		r.log, err = os.OpenFile(path+"-wal", os.O_WRONLY, 0)
	}
	if err == nil {
		r.index, err = os.OpenFile(path+"-shm", os.O_WRONLY, 0)
	}
	if err != nil {
		return nil, errors.Join(err, r.close())
	}
	_, _ = r.renew() // each change tries again
	return r, nil
}

// close must come after that of all other connections. A nil reserve has nothing to close.
func (r *reserve) close() error {
	if r == nil {
		return nil
	}
	err := r.holder.Close()
	r.log.Close()
	r.index.Close()
	return err
}

// admit returns an error if a change must leave the room to more urgent ones. A nil reserve admits all.
func (r *reserve) admit(ctx context.Context) error {
	if r == nil {
		return nil
	}
	priority, _ := ctx.Value(priorityKey{}).(Priority)
	mustLeave := map[Priority]int64{Deferrable: reservedBytes, Ordinary: reservedBytes / 2}[priority]
	room, err := r.renew()
	if isFull := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT); isFull && room < mustLeave {
		return &UnavailableError{causeDiskFull, errReserved}
	}
	return nil // also where the file system cannot reserve
}

// renew tops up the reserve if it is short, and returns how much there is.
func (r *reserve) renew() (room int64, err error) {
	// The index has 32 KiB for each 4,096 pages of the log.
	const logBytesPerIndexByte, indexBlock = 512, 32 << 10
	size, room := extentOf(r.log)
	if room >= reservedBytes {
		return room, nil
	}
	end := size + reservedBytes + reserveStep
	err = unix.Fallocate(int(r.index.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, end/logBytesPerIndexByte+2*indexBlock)
	if err == nil {
		err = unix.Fallocate(int(r.log.Fd()), unix.FALLOC_FL_KEEP_SIZE, size, end-size)
	}
	_, room = extentOf(r.log)
	return room, err
}

// extentOf returns a file's size, and the room that it has past that.
func extentOf(file *os.File) (size, room int64) {
	const blockBytes = 512
	var status unix.Stat_t
	if unix.Fstat(int(file.Fd()), &status) != nil {
		return 0, 0
	}
	return status.Size, max(0, status.Blocks*blockBytes-status.Size)
}
