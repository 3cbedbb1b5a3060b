package keys

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
)

const (
	maxValueBytes = 64 << 10
	// commandTimeout leaves time to unlock a password manager.
	commandTimeout = time.Minute
	// How long a value is used before its source is read again, unless a server refuses it sooner.
	commandLifetime = 5 * time.Minute
	fileLifetime    = time.Second
)

// Caller is who sources are read as.
type Caller struct {
	Home string
	// Account is nil unless that is another user than this process's, as under sudo.
	Account *syscall.Credential
	Env     []string
}

// writable has the host's files and folders that a run can change.
type writable []string

func (w writable) holds(path string) bool {
	return slices.ContainsFunc(w, func(top string) bool { return project.Holds(top, path) })
}

// reaches reports whether a run can change a file, or a link on the way to it.
func (w writable) reaches(path string) bool {
	if w.holds(filepath.Clean(path)) {
		return true
	}
	if _, err := os.Lstat(path); err != nil {
		return false
	}
	real, err := confine.RealPath(path, w.holds)
	return err != nil || w.holds(real)
}

func readFile(path string, changeable writable) (string, error) {
	real, err := confine.RealPath(path, changeable.holds) // the file itself is hidden from runs, but a link to it is not
	if err != nil {
		return "", err
	}
	file, err := os.OpenFile(real, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	return readValue(file)
}

func readValue(from io.Reader) (string, error) {
	content, err := io.ReadAll(io.LimitReader(from, maxValueBytes+1))
	value := strings.TrimSpace(strings.TrimPrefix(string(content), "\uFEFF"))
	switch {
	case err != nil:
		return "", err
	case len(content) > maxValueBytes:
		return "", errors.New("it gives more than 64 KiB")
	case value == "":
		return "", errors.New("it gives nothing")
	case strings.ContainsFunc(value, unicode.IsControl):
		return "", errors.New("it gives more than one line, or a control character")
	}
	return value, nil
}

func (c Caller) searchPath() []string {
	var path string
	for _, entry := range c.Env {
		if value, isPath := strings.CutPrefix(entry, "PATH="); isPath {
			path = value
		}
	}
	return filepath.SplitList(path)
}

// checkCommand fails if any word of a command is a file that a run can change, or leads to one.
func (c Caller) checkCommand(command string, folders []string, changeable writable) error {
	expanded := strings.NewReplacer("~/", c.Home+"/", "$HOME", c.Home, "${HOME}", c.Home).Replace(command)
	isSeparator := func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("|&;<>()'\"`=", r) }
	// A path with spaces stands in quotes.
	words := slices.Concat(strings.FieldsFunc(expanded, isSeparator), strings.FieldsFunc(expanded, func(r rune) bool { return r == '"' || r == '\'' }))
	for _, word := range words {
		path := filepath.Join(c.Home, word)
		if filepath.IsAbs(word) {
			path = word
		} else if !strings.Contains(word, "/") {
			path = firstIn(append(slices.Clip(folders), c.Home), word)
		}
		if info, err := os.Stat(path); err == nil && !info.IsDir() && changeable.reaches(path) {
			return fmt.Errorf("it is not run, because the sandbox can change %s; move that out of the project", path)
		}
	}
	return nil
}

func firstIn(folders []string, name string) string {
	for _, folder := range folders {
		if _, err := os.Stat(filepath.Join(folder, name)); err == nil {
			return filepath.Join(folder, name)
		}
	}
	return ""
}

// runCommand runs a line of shell from the home folder. It leaves out of PATH the folders in which a run could plant a program.
func (c Caller) runCommand(ctx context.Context, command string, changeable writable) (string, error) {
	folders := slices.DeleteFunc(c.searchPath(), func(folder string) bool { return !filepath.IsAbs(folder) })
	if err := c.checkCommand(command, folders, changeable); err != nil {
		return "", err
	}
	folders = slices.DeleteFunc(folders, changeable.reaches)
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var output, complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	cmd.Dir, cmd.Env = c.Home, append(slices.Clip(c.Env), "HOME="+c.Home, "PWD="+c.Home, "PATH="+strings.Join(folders, ":"))
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &bounded{&output}, &bounded{&complaint}, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: c.Account}
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return "", &commandError{err, strings.TrimSpace(complaint.String())}
	}
	return readValue(&output)
}

// A commandError has what a command wrote to stderr. That is only for the caller's terminal, as it may hold the secret.
type commandError struct {
	error
	complaint string
}

// A bounded drops what is past the largest value.
type bounded struct{ to *bytes.Buffer }

func (b *bounded) Write(p []byte) (int, error) {
	b.to.Write(p[:min(len(p), maxValueBytes+1-b.to.Len())])
	return len(p), nil
}
