package secretfiles

import (
	"path/filepath"
	"slices"
	"strings"
)

// Matcher returns a function that is like [Hides] for some secrets, and quick enough to ask of every file in a large folder.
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
