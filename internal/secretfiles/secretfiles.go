// Package secretfiles lists the files that runs do not see by default. It is not part of the module's Go API.
package secretfiles

import (
	_ "embed"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed secrets.txt
var builtIn string

// UsersList is the name of a user's own list, in their folder of settings. MaxBytes is how large it may be.
const (
	UsersList = "secrets.txt"
	MaxBytes  = 64 << 10
)

// Secret is a file or folder to hide.
type Secret struct {
	// Path is absolute. It may have links, and need not exist.
	Path string
	// Keep has patterns for the names directly in a folder that stay visible.
	Keep []string
	// Redact means that a file is shown without its secret lines.
	Redact bool
	// Holding is empty, or a text without which a file is no secret.
	Holding string
	// Format is empty, or that of a file whose tokens a run sees as placeholders.
	Format string
}

var formats = []string{"claude", "gh", "git", "netrc", "npm"}

// Keeps reports whether a path in a secret folder stays visible.
func (s Secret) Keeps(path string) bool {
	inside, isInside := strings.CutPrefix(path, s.Path+"/")
	name, _, _ := strings.Cut(inside, "/")
	return isInside && slices.ContainsFunc(s.Keep, func(pattern string) bool {
		matches, _ := filepath.Match(pattern, name)
		return matches
	})
}

// List is the built-in secrets and a user's own, with ~ and variables still in their paths.
type List []Secret

// Load returns the built-in list, with the text of a user's own added.
func Load(more []byte) (List, error) {
	if len(more) > MaxBytes {
		return nil, fmt.Errorf("%s is larger than %d KiB", UsersList, MaxBytes>>10)
	}
	own, err := parse(builtIn)
	if err != nil {
		return nil, err
	}
	added, err := parse(strings.TrimPrefix(string(more), "\ufeff"))
	return append(own, added...), err
}

func parse(text string) (list List, _ error) {
	for i, line := range strings.Split(text, "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		path, options, _ := strings.Cut(line, "|")
		secret, words := Secret{Path: strings.TrimSpace(path)}, strings.Fields(options)
		if len(words) >= 2 && words[0] == "placeholders" && slices.Contains(formats, words[1]) {
			secret.Format, words = words[1], words[2:]
		}
		switch {
		case !strings.HasPrefix(line, "~/") && line[0] != '$' && line[0] != '/':
			return nil, fmt.Errorf("%s, line %d: %q does not start with ~/, / or a $VARIABLE", UsersList, i+1, secret.Path)
		case strings.ContainsAny(path, "*?\x00"):
			return nil, fmt.Errorf("%s, line %d: %q is a pattern; name each file, or the folder that holds them", UsersList, i+1, secret.Path)
		case len(words) > 1 && words[0] == "keep":
			secret.Keep = words[1:]
		case slices.Equal(words, []string{"redact"}):
			secret.Redact = true
		case len(words) == 2 && words[0] == "holding":
			secret.Holding = words[1]
		case len(words) > 0:
			return nil, fmt.Errorf(`%s, line %d: after the | comes "redact", "keep" and some names, "holding" and a word, or "placeholders" and a format`, UsersList, i+1)
		}
		list = append(list, secret)
	}
	return list, nil
}

// xdgFolders are the folders in a home that a variable can move.
var xdgFolders = map[string]string{
	"XDG_CONFIG_HOME": "~/.config/", "XDG_DATA_HOME": "~/.local/share/",
	"XDG_STATE_HOME": "~/.local/state/", "XDG_CACHE_HOME": "~/.cache/",
}

// splitVariable takes a path that starts with $NAME or ${NAME}.
func splitVariable(path string) (name, rest string) {
	name, rest, _ = strings.Cut(path[1:], "/")
	return strings.Trim(name, "{}"), rest
}

// Variables returns the names of the variables that say where some of the secrets are.
func (l List) Variables() []string {
	names := slices.Collect(maps.Keys(xdgFolders))
	for _, secret := range l {
		if secret.Path[0] == '$' {
			name, _ := splitVariable(secret.Path)
			names = append(names, name)
		}
	}
	return names
}

// Expand returns the secrets with absolute paths. A variable's value may be
// a list with colons, and is relative to directory. getenv gives "" for one that is not set.
func (l List) Expand(homes []string, directory string, getenv func(name string) string) (secrets []Secret) {
	for _, secret := range l {
		add := func(folders []string, rest string) {
			for _, folder := range folders {
				if folder == "" {
					continue
				}
				if !filepath.IsAbs(folder) {
					folder = filepath.Join(directory, folder)
				}
				secrets = append(secrets, Secret{filepath.Join(folder, rest), secret.Keep, secret.Redact, secret.Holding, secret.Format})
			}
		}
		switch secret.Path[0] {
		case '/':
			add([]string{secret.Path}, "")
		case '$':
			name, rest := splitVariable(secret.Path)
			if name == "HOME" {
				add(homes, rest)
			} else {
				add(filepath.SplitList(getenv(name)), rest)
			}
		default:
			add(homes, secret.Path[1:])
			for name, folder := range xdgFolders {
				if rest, isInside := strings.CutPrefix(secret.Path, folder); isInside {
					add([]string{getenv(name)}, rest)
				}
			}
		}
	}
	return secrets
}

// hides takes a secret whose path has no links.
func (s Secret) hides(path string) bool {
	if s.Holding != "" && path == s.Path {
		content, err := os.ReadFile(path)
		return err == nil && strings.Contains(string(content), s.Holding)
	}
	if s.Redact && path == s.Path {
		content, err := os.ReadFile(path)
		return err != nil || Redact(string(content)) != string(content)
	}
	return strings.HasPrefix(path+"/", s.Path+"/") && !s.Keeps(path)
}
