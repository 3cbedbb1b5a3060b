package access

import (
	"path"
	"strings"

	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
)

// FileOf returns the use that the API names by a kind, an access and a path.
// It returns the zero value for the network, and for a hide, which is no use.
func FileOf(kind, access, path string) File {
	switch {
	case kind == apiconst.Socket:
		return File{path, Reach}
	case kind == apiconst.File && access == apiconst.Read:
		return File{path, Read}
	case kind == apiconst.File && access == apiconst.Write:
		return File{path, Write}
	}
	return File{}
}

// IsSet reports whether f is the use of something.
func (f File) IsSet() bool { return f != File{} }

// Kind returns the kind of the proposal for f.
func (f File) Kind() string {
	if f.Use == Reach {
		return apiconst.Socket
	}
	return apiconst.File
}

// Access returns the access of the proposal for f. To reach a socket counts as writing.
func (f File) Access() string {
	if f.Use == Read {
		return apiconst.Read
	}
	return apiconst.Write
}

// WhyNotGrantable says why no grant can be written for exactly this file, or returns "".
func WhyNotGrantable(file string) string {
	switch {
	case !IsStorable(file):
		return "its path is over the limit of 2048 bytes, or is not UTF-8"
	case text.Printable(file) != file:
		return "its path has characters that are not printable"
	case !path.IsAbs(file) || path.Clean(file) != file:
		return "its path is not absolute and clean"
	case file == "/":
		return "it is the root folder"
	case strings.Contains(file, "*"):
		return "the * in its path would read as a pattern"
	}
	return ""
}
