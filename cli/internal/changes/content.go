package changes

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
)

const pieceBytes = 256 << 10

// read calls receive for each piece of a regular file, in order. What it leaves out is zeros.
func (c *Copy) read(ctx context.Context, item Item, receive func(offset int64, data []byte) error) error {
	switch {
	case item.Size == 0:
		return nil
	case item.entry != nil:
		return c.Source.Read(ctx, item.entry, receive)
	}
	file, err := item.openOnHost()
	if err != nil {
		return err
	}
	defer file.Close()
	return eachPiece(ctx, file, 0, item.Size, func(offset int64, data []byte) error {
		if isZero(data) {
			return nil
		}
		return receive(offset, data)
	})
}

func eachPiece(ctx context.Context, file *os.File, from, to int64, receive func(offset int64, data []byte) error) error {
	buffer := make([]byte, min(to-from, pieceBytes))
	for offset := from; offset < to && ctx.Err() == nil; offset += pieceBytes {
		data := buffer[:min(to-offset, pieceBytes)]
		if _, err := file.ReadAt(data, offset); errors.Is(err, io.EOF) {
			return errHostChanged
		} else if err != nil {
			return err
		}
		if err := receive(offset, data); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func isZero(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }

// Content returns all of a regular file, whose size the caller has checked.
func (s *Set) Content(ctx context.Context, item Item) ([]byte, error) {
	return s.copy.content(ctx, item)
}

func (c *Copy) content(ctx context.Context, item Item) ([]byte, error) {
	content := make([]byte, item.Size)
	err := c.read(ctx, item, func(offset int64, data []byte) error {
		copy(content[min(offset, item.Size):], data)
		return nil
	})
	return content, err
}

// hasSameContent compares two regular files of one size. If either cannot be read, they count as different.
func (c *Copy) hasSameContent(ctx context.Context, view, host Item) bool {
	file, err := host.openOnHost()
	if err != nil {
		return false
	}
	defer file.Close()
	errDiffers, compared := errors.New("the files differ"), int64(0)
	expectHole := func(end int64) error {
		return eachPiece(ctx, file, compared, end, func(_ int64, data []byte) error {
			if !isZero(data) {
				return errDiffers
			}
			return nil
		})
	}
	err = c.read(ctx, view, func(offset int64, data []byte) error {
		if err := expectHole(offset); err != nil {
			return err
		}
		theirs := make([]byte, len(data))
		if _, err := file.ReadAt(theirs, offset); err != nil || !bytes.Equal(theirs, data) {
			return errDiffers
		}
		compared = offset + int64(len(data))
		return nil
	})
	return err == nil && expectHole(host.Size) == nil
}
