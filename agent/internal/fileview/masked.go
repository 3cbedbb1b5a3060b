package fileview

import (
	"errors"
	"slices"

	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/project"
)

// A maskedFile is one of the host's that a run sees with placeholders for its tokens. Its path has no links.
type maskedFile struct{ path, format string }

func (s *survey) isMasked(path string) bool {
	return slices.ContainsFunc(s.masked, func(m maskedFile) bool { return m.path == path })
}

// withPlaceholders returns what a run sees of a file that tools need, if it has tokens. Each secret that holds
// the file must agree on its format. One where a run can write is left hidden, as a run could have named its hosts.
func (s *survey) withPlaceholders(path string) (content string, isMasked bool) {
	var format string
	for _, secret := range s.secrets {
		if !project.Holds(secret.Path, path) {
			continue
		}
		if secret.Path != path || secret.Format == "" || (format != "" && format != secret.Format) {
			return "", false
		}
		format = secret.Format
	}
	if format == "" || slices.ContainsFunc(s.changeable, func(top string) bool { return project.Holds(top, path) }) {
		return "", false
	}
	real, _ := readUpTo(path, s.maxSearched) // then it has no entries
	content, entries := credential.MaskFile(format, path, real)
	if len(entries) > 0 && !s.isMasked(path) {
		s.masked = append(s.masked, maskedFile{path, format})
	}
	return content, len(entries) > 0
}

// copiesOfPlaceholders returns the files that a run has written back with nothing but their placeholders.
// They would hide what the host has added since.
func copiesOfPlaceholders(layer privatecopy.Layer, masked []maskedFile) (paths []string) {
	for _, file := range masked {
		if layer.Holds(file.path, credential.IsOnlyPlaceholders) {
			paths = append(paths, file.path)
		}
	}
	return paths
}

// FileSecret is a token in a file that the run sees with placeholders.
type FileSecret struct {
	credential.Entry
	// Read returns its value as the host's file has it now, or "" if that no longer does.
	Read func() (string, error)
}

// FileSecrets reads the host's files that the run sees with placeholders.
func (v *View) FileSecrets() (found []FileSecret) {
	for _, file := range v.masked {
		entries, _ := v.entriesOf(file) // its placeholders then stand for nothing
		for _, entry := range entries {
			found = append(found, FileSecret{entry, func() (string, error) {
				now, err := v.entriesOf(file)
				if at := slices.IndexFunc(now, func(e credential.Entry) bool { return e.ID == entry.ID }); at >= 0 {
					return now[at].Value, nil
				}
				return "", err
			}})
		}
	}
	return found
}

func (v *View) entriesOf(file maskedFile) (entries []credential.Entry, err error) {
	var content string
	viewErr := v.viewer.As(func() { content, err = readUpTo(file.path, maxSettingsBytes) })
	_, entries = credential.MaskFile(file.format, file.path, content)
	return entries, errors.Join(viewErr, err)
}

// WritableOnHost returns the host's files and folders that the run can change without a grant.
func (v *View) WritableOnHost() (paths []string) {
	for _, a := range v.layout {
		if a.kind == writable || a.kind == listed {
			paths = append(paths, a.path)
		}
	}
	return paths
}
