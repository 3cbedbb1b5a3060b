package e2e

import (
	"bufio"
	_ "embed"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/internal/kerneltest"
)

//go:embed testdata/probe.py
var probeSource string

// A probe is a Python process that stays in a sandbox, and tries what it is told to.
type probe struct {
	*lab
	cmd     *exec.Cmd
	input   io.WriteCloser
	output  *os.File
	answers *bufio.Reader
	errors  string // the file that has stderr
}

func (l *lab) probe(flags ...string) *probe {
	l.Helper()
	return l.startProbe(l.command(l.Context(), program, l.runArgs(append(flags, "--", python, "-c", probeSource)...)...))
}

// hostProbe is outside every sandbox. It shows that what a sandbox is refused would work.
func (l *lab) hostProbe() *probe {
	l.Helper()
	return l.startProbe(l.command(l.Context(), python, "-c", probeSource))
}

func (l *lab) startProbe(cmd *exec.Cmd) *probe {
	l.Helper()
	errors := must(os.CreateTemp(scratch, "stderr"))
	defer errors.Close()
	output, writer, err := os.Pipe()
	check(err)
	defer writer.Close()
	l.Cleanup(func() { output.Close() })
	p := &probe{l, cmd, must(cmd.StdinPipe()), output, bufio.NewReader(output), errors.Name()}
	cmd.Stdout, cmd.Stderr = writer, errors
	l.background(cmd)
	p.gets("1 + 1", "2")
	return p
}

func (p *probe) start(line string) { fmt.Fprintln(p.input, line) }

func (p *probe) answer() string {
	p.Helper()
	check(p.output.SetReadDeadline(time.Now().Add(2 * kerneltest.Timeout)))
	answer, err := p.answers.ReadString('\n')
	p.expect(err == nil, "the probe did not answer: %v\n%s", err, p.stderr())
	return strings.TrimSuffix(answer, "\n")
}

func (p *probe) try(format string, args ...any) string {
	p.Helper()
	p.start(fmt.Sprintf(format, args...))
	return p.answer()
}

// gets checks that a line has one of some answers.
func (p *probe) gets(line string, wanted ...string) {
	p.Helper()
	got := p.try("%s", line)
	p.expect(slices.Contains(wanted, got), "%s: got %s, want %q", line, got, wanted)
}

func (p *probe) hears(line string, parts ...string) {
	p.Helper()
	got := p.try("%s", line)
	p.expect(holdsAll(got, parts), "%s: got %s, want %q in it", line, got, parts)
}

func (p *probe) stderr() string { return string(must(os.ReadFile(p.errors))) }

func (p *probe) awaitNotice(parts ...string) {
	p.Helper()
	p.eventually(fmt.Sprintf("a notice with %q", parts), func() bool { return holdsAll(p.stderr(), parts) })
}

// end lets the command exit, and waits for the run.
func (p *probe) end() outcome {
	p.input.Close()
	_ = p.cmd.Wait()
	return outcome{p.TB, []string{"the probe"}, p.cmd.ProcessState.ExitCode(), "", p.stderr()}
}
