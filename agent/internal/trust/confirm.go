package trust

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
)

func (s *Store) confirmationsFile(uid uint32, projectRoot string) string {
	return filepath.Join(s.folder, "confirmed", fmt.Sprintf("%d-%x", uid, sha256.Sum256([]byte(projectRoot))))
}

// confirmations returns none if they cannot be read.
func (s *Store) confirmations(uid uint32, projectRoot string) []*state.Confirmation {
	record := &state.Confirmations{}
	if state.Load(s.confirmationsFile(uid, projectRoot), record) != nil {
		return nil
	}
	return record.GetPaths()
}

// Confirm lets a user's policies open some paths in a project, in place of those that one policy file had.
func (s *Store) Confirm(uid uint32, projectRoot, policyFile string, files []access.File) error {
	s.confirming.Lock()
	defer s.confirming.Unlock()
	paths := slices.DeleteFunc(s.confirmations(uid, projectRoot), func(c *state.Confirmation) bool {
		return string(c.GetPolicyFile()) == policyFile
	})
	for _, file := range files {
		paths = append(paths, &state.Confirmation{PolicyFile: []byte(policyFile), Path: []byte(file.Path), Use: string(file.Use)})
	}
	return state.SaveLasting(s.confirmationsFile(uid, projectRoot), &state.Confirmations{Paths: paths})
}

// Confirms reports whether a user has confirmed just this path in a project. Writing includes reading.
// It reads the agent's own files, so it must not be called with a user's rights.
func (s *Store) Confirms(uid uint32, projectRoot string, file access.File) bool {
	return slices.ContainsFunc(s.confirmations(uid, projectRoot), func(c *state.Confirmation) bool {
		use := access.Use(c.GetUse())
		return string(c.GetPath()) == file.Path && (use == file.Use || (use == access.Write && file.Use == access.Read))
	})
}
