package privatecopy

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// MaxAge is how long a temporary layer keeps a file that nothing uses.
const MaxAge = 10 * 24 * time.Hour

// Age removes from an owner's temporary layers what has not been read, written or moved for MaxAge.
// It unmounts the copy only if there is something to remove. It returns how many entries it removed.
func (s Store) Age(owner Owner, mounts Mounts, now time.Time) (count int, _ error) {
	layers, err := s.Layers(owner)
	if err != nil {
		return 0, err
	}
	for _, l := range layers {
		if !l.IsTemporary {
			continue
		}
		var old []string
		err := l.Walk(Selection{}, func(entry Entry) error {
			if entry.status.isOld(now) {
				old = append(old, entry.Path)
			}
			return nil
		})
		if err == nil && len(old) > 0 {
			old, err = l.removeOld(old, mounts, owner, now)
		}
		if err != nil {
			return count, err
		}
		count += len(old)
	}
	return count, nil
}

// removeOld takes paths in the order of Walk, and returns those that it has removed.
func (l Layer) removeOld(paths []string, mounts Mounts, owner Owner, now time.Time) (removed []string, _ error) {
	err := mounts.WhileUnmounted(owner, func() error {
		upper, err := l.openUpper()
		if err != nil {
			return err
		}
		defer upper.Close()
		defer l.forgetRemoved()
		for _, path := range slices.Backward(paths) {
			err := upper.removeBelow(path, func(parent folder, name string) error {
				entry, err := l.describe(parent, name, path)
				switch {
				case err != nil:
				case entry.Kind == Folder: // its times have just changed, if it has been emptied
					err = parent.unlink(name)
				case entry.status.isOld(now):
					err = parent.removeAll(name)
				default:
					return nil
				}
				if err == nil {
					removed = append(removed, path)
				}
				return err
			})
			if err != nil && !errors.Is(err, unix.ENOTEMPTY) {
				return err
			}
		}
		return nil
	})
	return removed, err
}

// isOld ignores times in the future, which a command can set.
func (s status) isOld(now time.Time) bool {
	uses := []unix.StatxTimestamp{s.Mtime, s.Ctime}
	if !s.isFolder() { // listing a folder is no use of it
		uses = append(uses, s.Atime)
	}
	return !slices.ContainsFunc(uses, func(use unix.StatxTimestamp) bool {
		age := now.Sub(timeOf(use))
		return age < MaxAge && age > -24*time.Hour
	})
}
