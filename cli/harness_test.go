package cli

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"github.com/creack/pty"
)

const curlPath = "/usr/bin/curl"

// A shell runs commands in this process, with a home and a directory of its own.
type shell struct {
	*testing.T
	home, directory string
}

func newShell(t *testing.T) *shell {
	t.Helper()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OPENSHELL_") || name == "SUDO_UID" {
			t.Setenv(name, "")
		}
	}
	directory, err := filepath.EvalSymlinks(t.TempDir())
	s := &shell{t, t.TempDir(), directory}
	s.ok(err)
	t.Setenv("OPENSHELL_HOME", s.home)
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	t.Chdir(s.directory)
	return s
}

func (s *shell) ok(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *shell) file(name, content string) string {
	s.Helper()
	s.ok(os.MkdirAll(filepath.Dir(name), 0o755))
	s.ok(os.WriteFile(name, []byte(content), 0o644))
	return name
}

// allowing returns a policy file with one rule, called web, for port 443.
func allowing(host, program string) string {
	return "network_policies:\n  web:\n    endpoints: [{host: " + host + ", port: 443}]\n    binaries: [{path: " + program + "}]\n"
}

type outcome struct {
	*testing.T
	args           []string
	code           int
	stdout, stderr string
}

// run splits line at spaces, and passes more as it is. Nothing is on stdin.
func (s *shell) run(line string, more ...string) outcome {
	s.Helper()
	nothing, err := os.Open(os.DevNull)
	s.ok(err)
	defer nothing.Close()
	return s.runWith(nothing, append(strings.Fields(line), more...))
}

// answer runs a command on a terminal, with something typed ahead.
func (s *shell) answer(typed, line string, more ...string) outcome {
	s.Helper()
	keyboard, terminal, err := pty.Open()
	s.ok(err)
	defer keyboard.Close()
	defer terminal.Close()
	_, err = keyboard.WriteString(typed)
	s.ok(err)
	return s.runWith(terminal, append(strings.Fields(line), more...))
}

// runWith holds every command to the rule that its output is printable.
func (s *shell) runWith(stdin *os.File, args []string) outcome {
	s.Helper()
	stdout, stderr := s.capture(), s.capture()
	a := &app{stdin: stdin, stdout: stdout, stderr: stderr}
	defer a.close()
	o := outcome{s.T, args, a.execute(s.Context(), args), s.captured(stdout), s.captured(stderr)}
	shown := o.stdout + o.stderr
	if len(args) > 0 && strings.Contains(args[0], "complet") { // shells want tabs
		shown = strings.ReplaceAll(shown, "\t", " ")
	}
	if strings.ContainsFunc(shown, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		s.Errorf("%q prints a control character: %q", args, shown)
	}
	return o
}

func (s *shell) capture() *os.File {
	s.Helper()
	file, err := os.CreateTemp(s.TempDir(), "")
	s.ok(err)
	return file
}

func (s *shell) captured(file *os.File) string {
	s.Helper()
	s.ok(file.Close())
	content, err := os.ReadFile(file.Name())
	s.ok(err)
	return string(content)
}

func (o outcome) expect(holds bool, want string, values ...string) outcome {
	o.Helper()
	if !holds {
		o.Errorf("%q: want %s %q\nexit status %d\nstdout: %s\nstderr: %s", o.args, want, values, o.code, o.stdout, o.stderr)
	}
	return o
}

func (o outcome) exits(code int) outcome {
	o.Helper()
	return o.expect(o.code == code, exitError{code: code}.Error())
}

func containsAll(text string, parts []string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}

func (o outcome) prints(parts ...string) outcome {
	o.Helper()
	return o.expect(containsAll(o.stdout, parts), "on stdout", parts...)
}

func (o outcome) printsExactly(stdout string) outcome {
	o.Helper()
	return o.expect(o.stdout == stdout, "as all of stdout", stdout)
}

func (o outcome) says(parts ...string) outcome {
	o.Helper()
	return o.expect(containsAll(o.stderr, parts), "on stderr", parts...)
}

func (o outcome) omits(part string) outcome {
	o.Helper()
	return o.expect(!strings.Contains(o.stdout+o.stderr, part), "no", part)
}

// fails checks that a command says why it failed, and has no result.
func (o outcome) fails(code int, parts ...string) {
	o.Helper()
	o.exits(code).printsExactly("").says(parts...).omits("rpc error")
}

func decoded[T any](o outcome) (value T) {
	o.Helper()
	if err := json.Unmarshal([]byte(o.stdout), &value); err != nil {
		o.Fatalf("%q: %v\nstdout: %s\nstderr: %s", o.args, err, o.stdout, o.stderr)
	}
	return value
}
