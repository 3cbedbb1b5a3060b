package secretfiles

import (
	"path/filepath"
	"slices"
	"strings"
)

// Matcher returns a function that reports whether runs see something other than the host's file at a path without links.
// It follows the secrets' own links only once, so it can be asked of every file in a large folder.
func Matcher(secrets []Secret) func(path string) bool {
	secrets = slices.Clone(secrets)
	for i, secret := range secrets {
		if real, err := filepath.EvalSymlinks(secret.Path); err == nil {
			secrets[i].Path = real
		}
	}
	return func(path string) bool {
		return slices.ContainsFunc(secrets, func(s Secret) bool { return strings.HasPrefix(path, s.Path) && s.hides(path) })
	}
}
