package systemd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// daemonUnits are the package's units that run an agent.
var daemonUnits = []string{"openshell.service", "openshell-agent.service"}

// A DropIn has a unit start after the daemon, and only if its hooks are in place.
type DropIn struct {
	Unit
	// Key tells it from the unit's other drop-ins.
	Key string
}

// Path returns its file.
func (d DropIn) Path() string {
	return filepath.Join("/etc/systemd/system", d.Name+".d", "zz-openshell-"+d.Key+".conf") // the last one has its way
}

func (d DropIn) text(receipt string) string {
	lines := []string{
		`# Made by "openshell sandbox attach", and removed by "openshell sandbox detach".`,
		"[Unit]",
		"After=" + strings.Join(daemonUnits, " "),
		"AssertPathIsSymbolicLink=" + strings.ReplaceAll(receipt, "%", "%%"),
	}
	if path.Ext(d.Name) == ".service" {
		lines = append(lines, "[Service]", "# In another slice it would have another cgroup, which is not attached.", "Slice="+d.Slice)
	}
	return strings.Join(lines, "\n") + "\n"
}

// Install takes the symbolic link that exists while the hooks do, and a function that writes a file durably.
func (d DropIn) Install(ctx context.Context, receipt string, write func(path string, content []byte, mode fs.FileMode) error) error {
	text := d.text(receipt)
	if installed, _ := os.ReadFile(d.Path()); string(installed) == text {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(d.Path()), 0o755); err != nil {
		return err
	}
	if err := write(d.Path(), []byte(text), 0o644); err != nil {
		return err
	}
	_, err := systemctl(ctx, "daemon-reload")
	return err
}

// Remove undoes Install, if that was called.
func (d DropIn) Remove(ctx context.Context) error {
	err := os.Remove(d.Path())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	_ = os.Remove(filepath.Dir(d.Path())) // it may have others
	if err == nil && IsRunning() {
		_, err = systemctl(ctx, "daemon-reload")
	}
	return err
}

// CheckOrder fails for a unit that the daemon waits for at boot. If each waited for the other, systemd would start only one.
func (u Unit) CheckOrder(ctx context.Context) error {
	earlier := append([]string{"basic.target", "network.target"}, daemonUnits...)
	for asked := 0; asked < len(earlier); {
		shown, err := systemctl(ctx, append([]string{"show", "--property=After", "--value", "--"}, earlier[asked:]...)...)
		if err != nil {
			return err
		}
		asked = len(earlier)
		for name := range strings.FieldsSeq(shown) {
			name = unquote(name)
			if !slices.Contains(earlier, name) {
				earlier = append(earlier, name)
			}
		}
	}
	if slices.Contains(earlier, u.Name) {
		return fmt.Errorf("%s starts before the daemon at boot, so it cannot be held back until its hooks are in place", u.Name)
	}
	return nil
}

// unquote undoes what systemctl does to a name with a backslash in a list.
func unquote(name string) string { return strings.ReplaceAll(strings.Trim(name, `"`), `\\`, `\`) }

// StartsDaemon reports whether a unit starts the daemon at boot.
func StartsDaemon(ctx context.Context) bool {
	return slices.ContainsFunc(daemonUnits, func(unit string) bool {
		_, err := systemctl(ctx, "is-enabled", "--quiet", unit)
		return err == nil
	})
}
