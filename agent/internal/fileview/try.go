package fileview

import (
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/privatecopy"
)

// Try makes a view that no run uses, and returns what a run would be warned of. It leaves nothing behind.
// Its private copy is on the disk that holds store, which need not exist yet.
func Try(store string, setup Setup) (warnings []string, noOpens, _ error) {
	for _, err := os.Stat(store); err != nil && store != "/"; _, err = os.Stat(store) {
		store = filepath.Dir(store)
	}
	folder, err := os.MkdirTemp(store, ".openshell-trial")
	if err != nil {
		return nil, nil, err
	}
	defer os.RemoveAll(folder)
	defer unix.Unmount(folder, unix.MNT_DETACH) //nolint:errcheck // it is a mount only in an overlay
	vs := New(privatecopy.Store(folder), func(int, string) {}, slog.New(slog.DiscardHandler))
	defer vs.Close()
	if err := vs.Start(); err != nil {
		return nil, vs.NoOpens, err
	}
	setup.RunID = "trial"
	v, err := vs.Open(setup)
	if err != nil {
		return nil, vs.NoOpens, err
	}
	return v.Warnings, vs.NoOpens, nil
}
