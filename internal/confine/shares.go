package confine

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Share is a mount that can come and go during a run, and then the mounts that must be repeated inside it.
type Share []Mount

func (s Share) path() string { return s[0].Path }

type mountedShare struct {
	Share
	mount *os.File
}

// SetShares replaces the run's shares. Each must come after those that hold it.
// It returns why some could not be mounted. An error means that one which should go may still be there.
func (r *Mounts) SetShares(wanted []Share) (problems []string, err error) {
	r.sharing.Lock()
	defer r.sharing.Unlock()
	changed := changedPaths(r.shares, wanted)
	if len(changed) == 0 {
		return nil, nil
	}
	isAffected := func(s Share) bool {
		return slices.ContainsFunc(changed, func(path string) bool { return isWithin(s.path(), path) })
	}
	for i, s := range slices.Backward(r.shares) {
		if !isAffected(s.Share) {
			continue
		}
		if err := r.do(func() error { return r.unmountShare(s.mount) }); err != nil {
			return nil, fmt.Errorf("take %s away: %w", s.path(), err)
		}
		r.shares = slices.Delete(r.shares, i, i+1)
	}
	for _, s := range wanted {
		if !isAffected(s) {
			continue
		}
		if err := r.mountShare(s); err != nil {
			problems = append(problems, fmt.Sprintf("%s is not shared: %v", s.path(), err))
		}
	}
	_ = r.do(r.coverResolverFiles) // a share may be over /etc. Look-ups are captured even then.
	return problems, nil
}

// changedPaths returns the paths of the shares that are only in one of two lists.
func changedPaths(mounted []mountedShare, wanted []Share) (paths []string) {
	for _, m := range mounted {
		if !slices.ContainsFunc(wanted, func(s Share) bool { return slices.Equal(s, m.Share) }) {
			paths = append(paths, m.path())
		}
	}
	for _, s := range wanted {
		if !slices.ContainsFunc(mounted, func(m mountedShare) bool { return slices.Equal(s, m.Share) }) {
			paths = append(paths, s.path())
		}
	}
	return paths
}

func (r *Mounts) sharedMounts() (mounts []Mount) {
	for _, s := range r.shares {
		mounts = append(mounts, s.Share...)
	}
	return mounts
}

// unmountShare also removes what has been mounted on top of the share since.
func (r *Mounts) unmountShare(mount *os.File) error {
	_ = makeReadOnly(mount) // for processes that are inside it. It fails while a file is open for writing.
	for {
		err := r.detach(mount)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) { // it is mounted no more
			return mount.Close()
		} else if err != nil {
			return err
		}
	}
}

func (r *Mounts) mountShare(s Share) error {
	sources, err := r.cloneSources(s)
	defer CloseAll(sources)
	if err != nil {
		return err
	}
	tree := sources[0]
	if tree == nil {
		return errors.New("it is missing, or out of the user's reach")
	}
	if len(s) > 1 {
		if tree, err = r.assemble(s, sources); err != nil {
			return err
		}
	} else {
		sources[0] = nil
	}
	if err := r.do(func() error { return r.attachSource(s[0], tree) }); err != nil {
		tree.Close()
		return err
	}
	r.shares = append(r.shares, mountedShare{s, tree})
	return nil
}

// assemble puts a share together in a namespace of its own, so that the run never sees it without its covers.
func (r *Mounts) assemble(s Share, sources []*os.File) (tree *os.File, err error) {
	err = r.do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := r.attachAll(s, sources); err != nil {
			return err
		}
		tree, err = cloneTree(s.path())
		return err
	})
	return tree, err
}
