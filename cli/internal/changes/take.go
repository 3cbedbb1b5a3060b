package changes

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	// parallelReads hides the time that each call to the agent takes.
	parallelReads = 8
	// Past maxSyncedOneByOne files, syncing their whole file system is quicker.
	maxSyncedOneByOne = 64
)

// Check returns why the chosen changes cannot all be written, or nil. Conflicts and secrets are left to the caller.
// whole returns the changes of the whole copy, and is called only if they matter.
func (s *Set) Check(chosen Choice, whole func() (*Set, error)) error {
	if _, err := s.plan(chosen); err != nil {
		return err
	}
	return s.checkRenames(chosen, whole)
}

// checkRenames guards the files of a renamed folder, which only the host has, under the old name.
// They may go from there only if the whole folder reaches its new name, and leaves the copy at once.
func (s *Set) checkRenames(chosen Choice, whole func() (*Set, error)) error {
	taken, lost := map[string]bool{}, map[string]bool{}
	for i, change := range s.Changes {
		taken[change.Path] = chosen[i]
		if chosen[i] && change.Action != Added && change.PartOf != "" {
			lost[change.Path] = true
		}
	}
	if len(lost) == 0 {
		return nil
	}
	all, err := whole()
	if err != nil {
		return err
	}
	sources := map[string]string{} // one for each renamed folder that needs some of what is lost
	for _, change := range all.Changes {
		if lost[change.Copy.hostPath] {
			sources[change.PartOf] = change.Copy.hostPath
		}
	}
	for _, change := range all.Changes {
		switch source, isNeeded := sources[change.PartOf]; {
		case !isNeeded:
		case !s.copy.Selects(change.PartOf):
			return fmt.Errorf("a run moved %s into %s; take that folder too, or drop it first", source, change.PartOf)
		case !taken[change.Path]:
			return fmt.Errorf("a run renamed a folder to %s, which must be taken whole; name %s with --path too, or drop it first",
				change.PartOf, cmp.Or(change.Cache, change.Path))
		case s.copy.isInUse:
			return fmt.Errorf("a run renamed a folder to %s, which can be taken only when no command is running", change.PartOf)
		}
	}
	return nil
}

// step is one change to write.
type step struct {
	Change
	// anchor is the nearest folder above it that the host has already.
	anchor string
	// staged is where the new file or link waits, or empty.
	staged string
}

func (s *Set) plan(chosen Choice) (steps []step, _ error) {
	anchorOfNew, deleted, writable, written := map[string]string{}, map[string]bool{}, map[string]bool{}, map[string]bool{}
	for i, change := range s.Changes {
		if !chosen[i] {
			continue
		}
		anchor, isInNew := anchorOfNew[filepath.Dir(change.Path)]
		if !isInNew {
			anchor = filepath.Dir(change.Path)
		}
		switch {
		case slices.ContainsFunc(s.unlisted, func(folder string) bool { return IsWithin(change.Path, folder) }):
			return nil, fmt.Errorf("%s comes from a folder of the host that this user cannot read", change.Path)
		case change.Action == Deleted:
			deleted[change.Path] = true
		case change.isBlocked && !deleted[change.Path]:
			return nil, fmt.Errorf("the host has something else at %s; take that path as a whole", change.Path)
		case written[change.Path]:
			return nil, fmt.Errorf("runs that saw different folders have each written %s", change.Path)
		case change.Copy.Type == Folder:
			anchorOfNew[change.Path] = anchor
		default:
			written[change.Path] = true
		}
		if !writable[anchor] {
			if err := mayWriteIn(anchor); err != nil {
				return nil, err
			}
			writable[anchor] = true
		}
		steps = append(steps, step{Change: change, anchor: anchor})
	}
	return steps, nil
}

// ErrPartlyTaken marks an error that came after the first change was written.
var ErrPartlyTaken = errors.New("some of the changes have been written")

// Take writes the chosen changes to the host. It first fetches every file to a hidden folder near its place,
// and checks that the host is as it was compared. Only then does it delete, and rename each file into place.
func (s *Set) Take(ctx context.Context, chosen Choice) error {
	steps, err := s.plan(chosen)
	if err != nil {
		return err
	}
	staging := map[string]string{}
	defer func() {
		for _, folder := range staging {
			_ = os.RemoveAll(folder) // it is empty, unless an error is being returned
		}
	}()
	if err := s.stage(ctx, steps, staging); err != nil {
		return err
	}
	for _, step := range steps {
		if err := step.checkHost(); err != nil {
			return fmt.Errorf("%s: %w", step.Path, err)
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := commit(steps); err != nil {
		return fmt.Errorf("%w; %w", err, ErrPartlyTaken)
	}
	return syncFolders(staging, len(steps) > maxSyncedOneByOne)
}

// stage notes in staging the folder that it makes in each anchor.
func (s *Set) stage(ctx context.Context, steps []step, staging map[string]string) error {
	for i, step := range steps {
		if step.Copy.Type != File && step.Copy.Type != Link {
			continue
		}
		if staging[step.anchor] == "" {
			folder := filepath.Join(step.anchor, ".openshell-take-"+rand.Text()[:8])
			if err := inParent(folder, func(parent int, name string) error { return unix.Mkdirat(parent, name, 0o700) }); err != nil {
				return fmt.Errorf("write in %s: %w", step.anchor, err)
			}
			staging[step.anchor] = folder
		}
		steps[i].staged = filepath.Join(staging[step.anchor], strconv.Itoa(i))
	}
	areMany := len(steps) > maxSyncedOneByOne
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelReads)
	for _, step := range steps {
		if step.staged == "" {
			continue
		}
		group.Go(func() error {
			if err := s.fetch(ctx, step, !areMany); err != nil {
				return fmt.Errorf("%s: %w", step.Path, withoutPath(err))
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil || !areMany {
		return err
	}
	return syncFolders(staging, true)
}

// withoutPath leaves out the name of a staged file, which means nothing to the user.
func withoutPath(err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return failure.Err
	}
	return err
}

func (s *Set) fetch(ctx context.Context, step step, wantsSync bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if step.Copy.Type == Link {
		return inParent(step.staged, func(folder int, name string) error { return unix.Symlinkat(step.Copy.Target, folder, name) })
	}
	file, err := open(step.staged, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	err = s.copy.read(ctx, step.Copy, func(offset int64, data []byte) error {
		_, err := file.WriteAt(data, offset)
		return err
	})
	if err != nil {
		return err
	}
	if err := file.Truncate(step.Copy.Size); err != nil {
		return err
	}
	if err := file.Chmod(fs.FileMode(step.Copy.Permissions)); err != nil {
		return err
	}
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(step.Copy.modified.UnixNano())}
	err = inParent(step.staged, func(folder int, name string) error {
		return unix.UtimesNanoAt(folder, name, times, unix.AT_SYMLINK_NOFOLLOW)
	})
	if err == nil && wantsSync {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

// syncFolders puts the anchors on the disk, or their whole file systems. What is taken then leaves the copy, so no crash may lose it.
func syncFolders(staging map[string]string, wholeFileSystems bool) error {
	synced := map[uint64]bool{}
	for anchor := range staging {
		folder, err := open(anchor, unix.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		var status unix.Stat_t
		switch err = unix.Fstat(int(folder.Fd()), &status); {
		case err != nil, synced[status.Dev]:
		case wholeFileSystems:
			err, synced[status.Dev] = unix.Syncfs(int(folder.Fd())), true
		default:
			err = folder.Sync()
		}
		folder.Close()
		if err != nil && !errors.Is(err, unix.EINVAL) { // some file systems cannot sync a folder
			return fmt.Errorf("sync %s: %w", anchor, withoutPath(err))
		}
	}
	return nil
}

// checkHost returns an error if the host no longer has at the step's path what was compared.
func (s step) checkHost() error {
	if s.isBlocked || s.anchor != filepath.Dir(s.Path) { // another step answers for it
		return nil
	}
	now, err := onHost(s.Path)
	if err == nil && !now.isStill(s.Host) && (now.Type != Folder || s.Host.Type != Folder) {
		return errHostChanged
	}
	return err
}

func commit(steps []step) error {
	for _, step := range slices.Backward(steps) {
		if step.Action != Deleted {
			continue
		}
		if err := inParent(step.Path, step.delete); err != nil {
			return fmt.Errorf("delete %s: %w", step.Path, err)
		}
	}
	for _, step := range steps {
		if step.Action == Deleted {
			continue
		}
		if err := inParent(step.Path, step.write); err != nil {
			return fmt.Errorf("write %s: %w", step.Path, err)
		}
	}
	return nil
}

func (s step) delete(folder int, name string) error {
	if s.Host.Type == Folder {
		return unix.Unlinkat(folder, name, unix.AT_REMOVEDIR)
	}
	return unix.Unlinkat(folder, name, 0)
}

func (s step) write(folder int, name string) error {
	if s.Copy.Type == Folder {
		return unix.Mkdirat(folder, name, s.Copy.Permissions|0o700)
	}
	return inParent(s.staged, func(staging int, staged string) error {
		if s.Action == Added {
			if err := unix.Renameat2(staging, staged, folder, name, unix.RENAME_NOREPLACE); !errors.Is(err, unix.EINVAL) { // as on NFS
				return err
			}
		}
		return unix.Renameat(staging, staged, folder, name)
	})
}
