package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestEveryCommandHasExamples(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		if cmd.Short == "" || !strings.Contains(cmd.Example, "openshell ") {
			t.Errorf("%s lacks a summary or an example", cmd.CommandPath())
		}
		for _, child := range cmd.Commands() {
			if !child.Hidden {
				visit(child)
			}
		}
	}
	visit((&app{}).rootCommand())
}

func TestHelpAndVersion(t *testing.T) {
	s := newShell(t)
	s.run("--help").exits(0).prints("Review:", "OPENSHELL_HOME")
	s.run("rl").exits(0).prints("approve-all")
	s.run("pol").exits(0).prints("export")
	s.run("-V").exits(0).printsExactly(s.run("--version").prints("openshell ").stdout)
	s.run("completion bash").exits(0).prints("__start_openshell")
}

func TestUsageErrors(t *testing.T) {
	s := newShell(t)
	for line, want := range map[string]string{
		"rlue":                           "did you mean rule or run",
		"rule aprove":                    "did you mean approve",
		"rule get --nope":                "for usage: openshell rule get --help",
		"rule get a b":                   "at most 1 arg",
		"rule get --status open":         "pending, approved, rejected",
		"rule get -o yaml":               "table, json",
		"rule approve":                   "chunk-id",
		"policy get --full --base":       "base full",
		"policy set":                     "--policy FILE",
		"policy lint":                    "at least 1 arg",
		"sandbox delete":                 "at least 1 arg",
		"rule get --stand-in-range ::/0": "an IPv4 range",
		"rule approve-all --include-security-flagged --skip-security-flagged": "none of the others",
	} {
		s.run(line).fails(exitUsage, want)
	}
}

func TestAFlagWinsOverItsVariable(t *testing.T) {
	s := newShell(t)
	s.file("p.yaml", allowing("198.18.0.1", curlPath))
	s.run("policy lint p.yaml").exits(1)
	t.Setenv("OPENSHELL_STAND_IN_RANGE", "10.99.0.0/16")
	s.run("policy lint p.yaml").exits(0)
	s.run("policy lint p.yaml --stand-in-range 198.18.0.0/16").exits(1)

	t.Setenv("OPENSHELL_PUBLIC_CIDRS", "203.0.113.0/24, nonsense")
	s.run("policy lint p.yaml").fails(exitUsage, "OPENSHELL_PUBLIC_CIDRS", `"nonsense" is not a range`)
	s.run("policy lint p.yaml --public-cidrs 203.0.113.0/24,2001:db8::/32").exits(0)
}

func TestWithNoDaemon(t *testing.T) {
	s := newShell(t)
	for _, line := range []string{"rule get", "rule approve-all x", "policy export", "sandbox list", "sandbox delete x"} {
		s.run(line).fails(exitFailure, "no daemon is running", "sudo openshell up --detach --home "+shellWord(s.home))
	}
	s.run("policy check --binary /x a.test:1").fails(exitCheckError, "no daemon is running")
	s.run("__complete rule get", "").exits(0).printsExactly(":4\n")
}

func TestExitStatus(t *testing.T) {
	s := newShell(t)
	refusal := fmt.Errorf("start: %w", status.Error(codes.NotFound, "no\n\x1bthing"))
	for _, c := range []struct {
		usageAccepted bool
		err           error
		code          int
		stderr        string
	}{
		{true, nil, 0, ""},
		{true, exitError{code: 7}, 7, ""},
		{true, exitError{127, errors.New("gone")}, 127, "openshell: gone\n"},
		{true, refusal, 125, `openshell: start: no\n\x1bthing` + "\n"},
		{false, errors.New("bad flag"), 125, "openshell: bad flag\nopenshell: for usage: wrap --help\n"},
	} {
		a := &app{stderr: s.capture(), usageAccepted: c.usageAccepted}
		code := a.finish(failsWith(125, &cobra.Command{Use: "wrap"}), c.err)
		if stderr := s.captured(a.stderr); code != c.code || stderr != c.stderr {
			t.Errorf("%v: got %d and %q, want %d and %q", c.err, code, stderr, c.code, c.stderr)
		}
	}
}

func TestAResultThatCannotBeWrittenIsAFailure(t *testing.T) {
	s := newShell(t)
	a := &app{stdout: s.capture(), stderr: s.capture()}
	s.ok(a.stdout.Close())
	code := a.execute(t.Context(), []string{"policy", "lint", "-o", "json", s.file("p.yaml", "version: 1")})
	if stderr := s.captured(a.stderr); code != exitFailure || !strings.Contains(stderr, "write") {
		t.Errorf("got %d and %q", code, stderr)
	}
}

func TestCallerProject(t *testing.T) {
	s := newShell(t)
	s.file("api/.git", "gitdir: elsewhere")
	s.file("api/src/deep/x", "")
	s.file("plain/src/x", "")
	s.file("caf\xe9/x", "")
	s.ok(os.Symlink("api/src", "link"))
	for directory, want := range map[string]string{
		"api": "api", "api/src/deep": "api", "link": "api", "plain/src": "plain/src", "caf\xe9": `caf\xe9`,
	} {
		t.Chdir(filepath.Join(s.directory, directory))
		if place, err := callerProject(); err != nil || place.GetDirectory() != filepath.Join(s.directory, want) {
			t.Errorf("in %q: got %v, %v; want %q", directory, place, err, want)
		}
	}

	t.Setenv("SUDO_UID", "4321")
	want := uint32(os.Getuid()) // only root is believed
	if want == 0 {
		want = 4321
	}
	if uid, err := callerUID(); uid != want || err != nil {
		t.Errorf("got uid %d, %v; want %d", uid, err, want)
	}
}
