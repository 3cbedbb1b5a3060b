package gitguard

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/filewatch"
)

// maxSparseEntries bounds the search of the folders that a sparse index does not list, and that exist all the same.
const maxSparseEntries = 200_000

type indexKey struct {
	stamp     filewatch.Stamp
	hashBytes int
	namesAll  bool
}

type cachedIndex struct {
	index  index
	err    error
	readAt filewatch.Cursor
}

// submodules guards the repositories that a git folder's index names in a work tree.
func (s *sweep) submodules(gitDir, workTree string, hashBytes int) {
	path, stamp, found := s.enter(filepath.Join(gitDir, "index"))
	// The index of a work tree that no run can write matters only once a run may have changed it.
	if !found || (!s.canWrite(workTree) && stamp.Latest() < s.record.GetBegan()) {
		return
	}
	trees, err := s.namedRepositories(path, workTree, hashBytes)
	switch {
	case errors.Is(err, errOddIndex), errors.Is(err, filewatch.ErrNotRegular):
		if s.judge(path, stamp, stampIdentity(stamp)) == planted {
			s.undoFile(path, "an index that may hide repositories")
		}
	case err != nil:
		s.fail(path, err)
	}
	for _, tree := range trees {
		s.workTree(tree)
	}
}

// namedRepositories returns the folders that an index names and that a run can write.
func (s *sweep) namedRepositories(path, workTree string, hashBytes int) (trees []string, _ error) {
	own, err := s.loadIndex(path, hashBytes, false)
	if err != nil {
		return nil, err
	}
	var shared index
	if own.shared != "" {
		sharedPath, _, found := s.enter(filepath.Join(filepath.Dir(path), own.shared))
		if !found { // git refuses such an index
			return nil, nil
		}
		if shared, err = s.loadIndex(sharedPath, hashBytes, own.replacesShared); err != nil {
			return nil, err
		}
	}
	for _, name := range slices.Concat(own.gitlinks, shared.gitlinks) {
		if tree := filepath.Join(workTree, name); s.isOwnFolder(tree) {
			trees = append(trees, tree)
		}
	}
	left := maxSparseEntries
	for _, name := range slices.Concat(own.sparse, shared.sparse) {
		if folder := filepath.Join(workTree, name); s.isOwnFolder(folder) {
			trees = append(trees, s.searchRepositories(folder, &left)...)
		}
	}
	if left < 0 || len(trees)+len(s.visited) > maxFolders {
		return trees[:min(len(trees), max(0, maxFolders-len(s.visited)))], errOddIndex
	}
	return trees, nil
}

// isOwnFolder reports whether a path is a folder that a run can write. Git follows no link to a submodule.
func (s *sweep) isOwnFolder(path string) bool {
	return s.canWrite(path) && s.openFolder(path) == nil
}

func (s *sweep) searchRepositories(folder string, left *int) (trees []string) {
	var entries []fs.DirEntry
	isWhole := true
	err := s.retry(folder, func() (err error) {
		entries, isWhole, err = filewatch.List(folder, max(*left, 0))
		return err
	})
	*left -= len(entries)
	if !isWhole || (err != nil && !filewatch.IsAbsent(err)) {
		*left = -1
		return nil
	}
	for _, entry := range entries {
		if entry.Name() == ".git" {
			trees = append(trees, folder)
		} else if entry.IsDir() {
			trees = append(trees, s.searchRepositories(filepath.Join(folder, entry.Name()), left)...)
		}
	}
	return trees
}

// loadIndex parses an index only if it has changed.
func (s *sweep) loadIndex(path string, hashBytes int, namesAll bool) (parsed index, _ error) {
	service := s.service
	err := s.retry(path, func() error {
		file, stamp, err := filewatch.OpenRegular(path, unix.O_RDONLY)
		if err != nil {
			return err
		}
		defer file.Close()
		key := indexKey{stamp, hashBytes, namesAll}
		cached, found := service.indexes.Get(key)
		if !found || service.watcher.RunWrote(stamp.ID, cached.readAt) {
			isSettled := stamp.IsSettled()
			cached.index, cached.err = readIndex(file, stamp.Size, hashBytes, namesAll)
			cached.readAt = s.cursor
			if isSettled && len(cached.index.gitlinks)+len(cached.index.sparse) <= maxFolders {
				service.indexes.Add(key, cached)
			}
		}
		parsed = cached.index
		return cached.err
	})
	return parsed, err
}
