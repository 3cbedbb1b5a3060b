package fileview

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/confine"
)

func exampleLayout() layout {
	return sorted([]area{
		{path: "/h", kind: copied, staged: "/overlay"},
		{path: "/h/.ssh", kind: hidden, staged: "/mask/.ssh", isMasked: true, kept: []string{"/h/.ssh/config"}},
		{path: "/h/.config/gh/hosts.yml", kind: hidden, staged: "/mask/hosts.yml", isMasked: true},
		{path: "/h/.config/openshell", kind: internal, staged: "/mask/openshell", isMasked: true},
		{path: "/h/.aws", kind: hidden},
		{path: "/h/src/shop", kind: writable},
		{path: "/h/src/shop-2", kind: guarded},
		{path: "/var/lib/postgresql", kind: guarded},
		{path: "/h/src/shop/.git", kind: pinned},
		{path: "/h/src/shop/.git/hooks", kind: guarded},
		{path: "/h/src/shop/deploy/.env", kind: hidden, staged: "/mask/.env", isMasked: true},
		{path: "/etc/shadow", kind: hidden, staged: "/covers/shadow"},
		{path: "/run", kind: ephemeral, staged: "/tmpfs"},
	})
}

// describe gives each mount as its path, its source if that is staged, and "ro" if it is read-only.
func describe(mounts []confine.Mount) string {
	var lines []string
	for _, m := range mounts {
		line := m.Path
		if m.Source == confine.FromStaging {
			line += "=" + m.From
		}
		if m.Attributes&unix.MOUNT_ATTR_RDONLY != 0 {
			line += " ro"
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, ", ")
}

func TestOnlyWhatTheMaskCannotHideIsCovered(t *testing.T) {
	const want = "/etc/shadow=/covers/shadow ro, /h=/overlay, /h/src/shop, /h/src/shop-2 ro, /h/src/shop/.git, /h/src/shop/.git/hooks ro, " +
		"/h/src/shop/deploy, /h/src/shop/deploy/.env=/mask/.env ro, /run=/tmpfs"
	if got := describe(exampleLayout().inEffect().mounts()); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestAGrantOpensOnlyItsOwnPath(t *testing.T) {
	read := func(path string) access.File { return access.File{Path: path, Use: access.Read} }
	write := func(path string) access.File { return access.File{Path: path, Use: access.Write} }
	for _, c := range []struct {
		grants []access.File
		want   []string
	}{
		{[]access.File{read("/h"), read("/usr"), read("/h/.ssh/config"), write("/h/src/shop/out")}, nil},
		{[]access.File{read("/h/.ssh/id"), read("/run/x")}, []string{"/h/.ssh/id ro", "/run/x ro"}},
		{[]access.File{read("/h/.ssh/id"), read("/h/.ssh"), write("/h/.ssh")}, []string{"/h/.ssh"}},
		{[]access.File{write("/h/.ssh/known_hosts"), read("/h/.ssh")}, []string{"/h/.ssh ro", "/h/.ssh/known_hosts"}},
		{
			[]access.File{write("/h/.config"), read("/h/.config/gh/hosts.yml")},
			[]string{
				"/h/.config, /h/.config/gh, /h/.config/gh/hosts.yml=/mask/hosts.yml ro, /h/.config/openshell=/mask/openshell ro",
				"/h/.config/gh/hosts.yml ro",
			},
		},
		{
			[]access.File{write("/h/src")},
			[]string{"/h/src, /h/src/shop, /h/src/shop-2 ro, /h/src/shop/.git, /h/src/shop/.git/hooks ro, /h/src/shop/deploy, /h/src/shop/deploy/.env=/mask/.env ro"},
		},
	} {
		shares, _ := exampleLayout().shares(c.grants)
		var got []string
		for _, share := range shares {
			got = append(got, describe(share))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%v:\ngot  %q\nwant %q", c.grants, got, c.want)
		}
	}
}

func TestNoMountPointIsMadeOnTheHost(t *testing.T) {
	for path, want := range map[string]bool{"/h/.ssh/new": true, "/run/new": true, "/h/src/shop/new": false, "/opt/new": false} {
		if got := exampleLayout().inEffect().canMake(path); got != want {
			t.Errorf("%s: got %v", path, got)
		}
	}
}

func TestSomePathsAreNeverShared(t *testing.T) {
	for path, isRefused := range map[string]bool{
		"/": true, "/run": true, "/proc/sys": true, "/dev/sda": true, "/h/.config/openshell/policy.yaml": true,
		"/dev/shm": false, "/run/user/1": false, "/h/.config": false,
	} {
		if why := exampleLayout().whyNotShared(path); (why != "") != isRefused {
			t.Errorf("%s: got %q", path, why)
		}
	}
}
