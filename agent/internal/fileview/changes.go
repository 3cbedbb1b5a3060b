package fileview

import (
	"errors"
	"path/filepath"
	"slices"
	"time"

	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/project"
)

// Changes are what a run has done in its private copy, other than to caches and tools' state.
type Changes struct {
	// Paths are the first of Count.
	Paths        []string
	Count        int
	IsIncomplete bool
}

// Changes searches the private copy after a run. It takes a small share of the run's own time at most.
// shared are the paths that have had shares, whose mount points may have been made there.
func (v *View) Changes(began time.Time, shared []string) (changes Changes) {
	const leastTime, shareOfRun, mostTime = 8 * time.Millisecond, 20, 2 * time.Second
	deadline := time.Now().Add(min(leastTime+time.Since(began)/shareOfRun, mostTime))
	for _, a := range v.layout {
		if a.kind == writable {
			shared = append(shared, a.path)
		}
	}
	if v.login != nil && v.login.isCopied { // it holds the coding agent's state, wherever a variable has put it
		shared = append(shared, filepath.Dir(v.login.path))
	}
	for _, layer := range v.layers {
		shared = append(shared, copiesOfPlaceholders(layer, v.masked)...)
	}
	skip := func(path string) bool {
		isShared := slices.ContainsFunc(shared, func(top string) bool { return project.Holds(top, path) })
		return isShared || privatecopy.IsWellKnown(path, v.Home)
	}
	for _, layer := range v.layers {
		paths, count, isComplete := layer.ChangedSince(began, deadline, skip)
		changes.Paths = append(changes.Paths, paths...)
		changes.Count += count
		changes.IsIncomplete = changes.IsIncomplete || !isComplete
	}
	return changes
}

// Settle is [privatecopy.Layer.Settle] for each layer. Call it after Changes.
func (v *View) Settle() (err error) {
	for _, layer := range v.layers {
		err = errors.Join(err, layer.Settle(v.inUseSince, func(path string) bool { return privatecopy.IsWellKnown(path, v.Home) }))
	}
	return err
}
