package privatecopy

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"
)

// Keeper removes from the copies what is no longer wanted: what was taken, what has aged, and all that
// belongs to a deleted sandbox. Where a running command is in the way, it waits. It is safe for concurrent use.
type Keeper struct {
	Store  Store
	Mounts Mounts
	// FindDeleted returns those of some sandboxes that are known to be deleted.
	FindDeleted func(ctx context.Context, ids []string) ([]string, error)
	Logger      *slog.Logger

	mu sync.Mutex
	// taken and deleted wait for commands to end.
	taken   map[Owner]map[Layer]Versions
	deleted map[Owner]bool
}

// Run does the Keeper's work in the background until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	retries, deletions, ageing := time.Tick(time.Second), time.Tick(time.Minute), time.Tick(time.Hour)
	k.warn(ctx, "private copies of deleted sandboxes not removed", k.RemoveDeleted(ctx))
	k.age(ctx)
	for {
		select {
		case <-retries:
			k.warn(ctx, "private copy not cleared", k.retry())
		case <-deletions:
			k.warn(ctx, "private copies of deleted sandboxes not removed", k.RemoveDeleted(ctx))
		case <-ageing:
			k.age(ctx)
		case <-ctx.Done():
			return
		}
	}
}

func (k *Keeper) warn(ctx context.Context, message string, err error) {
	if err != nil && ctx.Err() == nil {
		k.Logger.Warn(message, "error", err)
	}
}

func (k *Keeper) age(ctx context.Context) {
	owners, err := k.Store.Owners()
	k.warn(ctx, "temporary files not aged", err)
	for _, owner := range owners {
		if ctx.Err() != nil || !k.Mounts.InUseSince(owner).IsZero() {
			continue
		}
		count, err := k.Store.Age(owner, k.Mounts, time.Now())
		if !errors.Is(err, ErrInUse) {
			k.warn(ctx, "temporary files not aged", err)
		}
		if count > 0 {
			k.Logger.Info("temporary files aged out", "sandbox_id", owner.SandboxID, "uid", owner.UID, "entries", count)
		}
	}
}

// Release removes entries that the host now has. If a command is running, it returns ErrInUse, and removes them afterwards.
func (k *Keeper) Release(owner Owner, taken map[Layer]Versions, isCache func(path string) bool) error {
	for l, versions := range taken {
		// Without the record, as on a full disk, a second take only asks for more care than it needs.
		k.warn(context.Background(), "take not recorded", l.NoteTaken(versions, k.Mounts.InUseSince(owner), isCache))
	}
	return k.release(owner, taken)
}

func (k *Keeper) release(owner Owner, taken map[Layer]Versions) error {
	err := k.Mounts.WhileUnmounted(owner, func() (err error) {
		for l, versions := range taken {
			err = errors.Join(err, l.Release(versions))
			l.forgetRemoved()
		}
		return err
	})
	if !errors.Is(err, ErrInUse) {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.taken == nil {
		k.taken = map[Owner]map[Layer]Versions{}
	}
	for l, earlier := range k.taken[owner] {
		maps.Copy(earlier, taken[l])
		taken[l] = earlier
	}
	k.taken[owner] = taken
	return err
}

// Drop discards what a copy has at and below some of the host's paths. It returns ErrInUse while a command is running.
func (k *Keeper) Drop(owner Owner, paths []string) error {
	return k.Mounts.WhileUnmounted(owner, func() error {
		layers, err := k.Store.Layers(owner)
		for _, l := range layers {
			for _, path := range paths {
				err = errors.Join(err, l.Drop(path))
			}
			l.forgetRemoved()
		}
		return err
	})
}

// DropAll is like Drop for the whole copy.
func (k *Keeper) DropAll(owner Owner) error {
	return k.Mounts.WhileUnmounted(owner, func() error { return k.Store.Remove(owner) })
}

// RemoveDeleted removes the copies of the sandboxes that are known to be deleted. One that is in use goes when its commands have ended.
func (k *Keeper) RemoveDeleted(ctx context.Context) error {
	owners, err := k.Store.Owners()
	if err != nil || len(owners) == 0 {
		return err
	}
	var ids []string
	for _, owner := range owners {
		ids = append(ids, owner.SandboxID)
	}
	deleted, err := k.FindDeleted(ctx, slices.Compact(ids))
	for _, id := range deleted {
		for _, owner := range k.Store.OwnersIn(id) {
			err = errors.Join(err, k.removeDeleted(owner))
		}
	}
	return err
}

func (k *Keeper) removeDeleted(owner Owner) error {
	err := k.Mounts.WhileUnmounted(owner, func() error {
		usage, _ := k.Store.Usage(owner, CachesOf(owner, "")) // it is only for the log
		if usage.Files > 0 {
			k.Logger.Info("removing the private copy of a deleted sandbox", "sandbox_id", owner.SandboxID, "uid", owner.UID,
				"bytes", usage.Bytes, "files", usage.Files, "files_outside_caches", usage.Unique)
		}
		return k.Store.Remove(owner)
	})
	if !errors.Is(err, ErrInUse) {
		k.Store.removeSandbox(owner.SandboxID)
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.deleted == nil {
		k.deleted = map[Owner]bool{}
	}
	k.deleted[owner] = true
	return nil
}

// retry does what was waiting for commands that have now ended.
func (k *Keeper) retry() (failures error) {
	k.mu.Lock()
	taken, deleted := k.taken, k.deleted
	k.taken, k.deleted = nil, nil
	k.mu.Unlock()
	for owner, versions := range taken {
		if err := k.release(owner, versions); !errors.Is(err, ErrInUse) {
			failures = errors.Join(failures, err)
		}
	}
	for owner := range deleted {
		failures = errors.Join(failures, k.removeDeleted(owner))
	}
	return failures
}

// CachesOf returns [IsWellKnown] for an owner's account, and for another home folder if that is not empty.
func CachesOf(owner Owner, home string) func(path string) bool {
	homes := []string{home}
	if account, err := user.LookupId(strconv.FormatUint(uint64(owner.UID), 10)); err == nil {
		if real, err := filepath.EvalSymlinks(account.HomeDir); err == nil {
			homes = append(homes, real)
		}
	}
	return func(path string) bool {
		for _, home := range homes {
			if len(home) > 1 && isWithin(path, home) {
				return IsWellKnown(path, home)
			}
		}
		return IsWellKnown(path, "")
	}
}
