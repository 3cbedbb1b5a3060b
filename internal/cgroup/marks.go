package cgroup

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// markPrefix starts the extended attributes that tell every instance which cgroups are attached to a sandbox.
// Anyone can read a "security." attribute, but to remove it takes CAP_SYS_ADMIN, even for the cgroup's owner.
const markPrefix = "security.openshell.attached."

// markOf returns the attribute of g that marks a cgroup. Its value is the way there.
func (g Group) markOf(attached Group) (name, value string) {
	value = "/" + strings.Join(g.NamesTo(attached), "/")
	return fmt.Sprintf("%s%.8x", markPrefix, sha256.Sum256([]byte(value))), value
}

// Mark records on g that it, or a cgroup below it, is attached. That one need not exist.
func (g Group) Mark(attached Group) error {
	name, value := g.markOf(attached)
	return unix.Setxattr(string(g), name, []byte(value), 0)
}

// Unmark undoes Mark.
func (g Group) Unmark(attached Group) {
	name, _ := g.markOf(attached)
	_ = unix.Removexattr(string(g), name)
}

// Marked returns the cgroups that Mark has recorded on g.
func (g Group) Marked() (attached []Group) {
	names := readAttribute(func(into []byte) (int, error) { return unix.Listxattr(string(g), into) })
	for name := range strings.SplitSeq(names, "\x00") {
		if !strings.HasPrefix(name, markPrefix) {
			continue
		}
		if way := readAttribute(func(into []byte) (int, error) { return unix.Getxattr(string(g), name, into) }); way != "" {
			attached = append(attached, g.Child(way))
		}
	}
	return attached
}

// readAttribute calls read with a buffer that is large enough, and returns "" for an error.
func readAttribute(read func(into []byte) (int, error)) string {
	for size := 256; ; size *= 16 {
		buffer := make([]byte, size)
		if length, err := read(buffer); !errors.Is(err, unix.ERANGE) {
			return string(buffer[:max(length, 0)])
		}
	}
}

// IsAttached reports whether g is a marked cgroup, or below one.
func (g Group) IsAttached() bool {
	for above := g; len(above) > 1; above = Group(filepath.Dir(string(above))) {
		if slices.ContainsFunc(above.Marked(), func(attached Group) bool { return attached.Holds(g) }) {
			return true
		}
	}
	return false
}
