package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// A reportFile is where a report will go. The sandbox can write there too, so the
// folder is held from before the run, and whatever has the file's name is replaced, never followed.
type reportFile struct {
	path   string
	folder *os.Root // nil for a device, such as /dev/stdout
	// inherited is set for a path in /dev/fd. It is a copy, because the original goes to the command.
	inherited *os.File
}

func openReports(paths []string) (files []reportFile, err error) {
	for _, path := range paths {
		file := reportFile{path: path}
		if err := file.open(); err != nil {
			return files, fmt.Errorf("--report %q: %w", path, err)
		}
		files = append(files, file)
	}
	return files, nil
}

func (f *reportFile) open() (err error) {
	if filepath.Dir(f.path) == "/dev/fd" {
		f.inherited, err = os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
		return err
	}
	if isStream(f.path) {
		return nil
	}
	info, err := os.Lstat(f.path)
	if f.path == "" || strings.HasSuffix(f.path, "/") || (err == nil && !info.Mode().IsRegular() && info.Mode().Type() != fs.ModeSymlink) {
		return errors.New("want the name of a file")
	}
	if err := unix.Access(filepath.Dir(f.path), unix.W_OK); err != nil {
		return fmt.Errorf("its folder cannot be written to: %w", err)
	}
	f.folder, err = os.OpenRoot(filepath.Dir(f.path))
	return err
}

// isStream reports whether a report at a path is appended to something that is open, and replaces no file.
func isStream(path string) bool {
	devices := []string{"/dev/stdout", "/dev/stderr", "/dev/null", "/dev/tty"}
	return slices.Contains(devices, path) || filepath.Dir(path) == "/dev/fd"
}

// discardReports removes whatever has the reports' names.
func discardReports(files []reportFile) (failures error) {
	for _, file := range files {
		if file.folder == nil {
			continue
		}
		if err := file.remove(); err != nil {
			failures = errors.Join(failures, fmt.Errorf("remove %s: %w", file.path, err))
		}
	}
	return failures
}

func closeReports(files []reportFile) {
	for _, file := range files {
		if file.folder != nil {
			file.folder.Close()
		}
		if file.inherited != nil {
			file.inherited.Close()
		}
	}
}

// publish writes a run's report wherever it was asked for.
func (r *runner) publish(ctx context.Context, written report, mode *agentv1.RunMode, files []reportFile, step *githubStep) error {
	notes := step.steeringNotes(written)
	for _, note := range notes {
		r.notice("warning: %s", note)
	}
	if len(files) == 0 && step.summary == nil {
		return nil
	}
	r.addLinesToAdd(ctx, &written, mode.GetLockedPolicy(), step)
	failures := writeReports(files, written)
	if step.summary == nil {
		return failures
	}
	if err := step.writeSummary(written, notes); err != nil {
		return errors.Join(failures, fmt.Errorf("write the step's summary: %w", err))
	}
	return failures
}

func writeReports(files []reportFile, r report) (failures error) {
	for _, file := range files {
		content, err := r.markdown(), error(nil)
		if !slices.Contains([]string{".md", ".markdown"}, strings.ToLower(filepath.Ext(file.path))) {
			content, err = encodeJSON(r, "  ")
		}
		if err == nil {
			err = file.write(content)
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("write the report %s: %w", file.path, err))
		}
	}
	return failures
}

func (f reportFile) write(content string) error {
	file, err := f.create()
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.WriteString(content); err != nil {
		return err
	}
	uid, _ := callerUID()
	if f.folder != nil && sudoUser() != "" {
		if err := file.Chown(int(uid), -1); err != nil {
			return err
		}
	}
	return file.Close()
}

func (f reportFile) create() (*os.File, error) {
	if f.inherited != nil {
		return f.inherited, nil
	}
	if f.folder == nil {
		return os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	}
	held, heldErr := f.folder.Stat(".")
	if now, err := os.Stat(filepath.Dir(f.path)); heldErr != nil || err != nil || !os.SameFile(held, now) {
		return nil, errors.New("its folder was moved or replaced during the run; name one that the command leaves alone")
	}
	if err := f.remove(); err != nil {
		return nil, err
	}
	return f.folder.OpenFile(filepath.Base(f.path), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
}

func (f reportFile) remove() error {
	if err := f.folder.Remove(filepath.Base(f.path)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
