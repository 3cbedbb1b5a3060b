package cli

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/access"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	summaryVariable = "GITHUB_STEP_SUMMARY"
	// maxSummaryBytes is GitHub's limit for a step. It drops a larger summary whole.
	maxSummaryBytes = 1 << 20
)

var (
	// resultVariables name the runner's files that take a step's results.
	resultVariables = []string{"GITHUB_OUTPUT", summaryVariable}
	// steeringVariables name those that set variables and PATH for later steps, which may not be confined.
	steeringVariables = []string{"GITHUB_ENV", "GITHUB_PATH"}
	// runnerCredentials are in the runner's own folder, two above RUNNER_TEMP.
	runnerCredentials = []string{".credentials", ".credentials_rsaparams"}
)

// A githubStep is the step of GitHub Actions that a run is part of. Outside one it is empty.
type githubStep struct {
	// rules are for this run alone, since each step has other files.
	rules    sandboxv1.FileRules
	steering []steeringFile
	// summary is nil unless the report goes there. It is opened first, so that the command cannot put another file in its place.
	summary *os.File
}

type steeringFile struct {
	variable, path string
	sizeBefore     int64
}

// runnerFile returns the real path and the size of the file that a variable names, or "".
func runnerFile(variable string) (path string, size int64) {
	info, err := os.Stat(os.Getenv(variable))
	if err != nil || !info.Mode().IsRegular() || !filepath.IsAbs(os.Getenv(variable)) {
		return "", 0
	}
	return realPath(os.Getenv(variable)), info.Size()
}

// findGitHubStep takes the runner's files out of --write, so that the sandbox does not remember them.
func (r *runner) findGitHubStep() (step *githubStep, err error) {
	step = &githubStep{}
	if r.stepSummary {
		if step.summary, err = os.OpenFile(os.Getenv(summaryVariable), os.O_RDWR, 0); err != nil {
			return nil, fmt.Errorf("--step-summary needs the file that %s names: %w", summaryVariable, err)
		}
	}
	if os.Getenv("GITHUB_ACTIONS") != "true" {
		return step, nil
	}
	for _, variable := range slices.Concat(resultVariables, steeringVariables) {
		path, size := runnerFile(variable)
		if path == "" {
			continue
		}
		// The runner starts a step's shell line with no shell, so a variable there is not expanded.
		namesFile := func(given string) bool { return given == "$"+variable || realPath(given) == path }
		isSteering := slices.Contains(steeringVariables, variable)
		if isSteering {
			step.steering = append(step.steering, steeringFile{variable, path, size})
		}
		if isSteering && !slices.ContainsFunc(r.paths.Write, namesFile) {
			step.rules.Hide = append(step.rules.Hide, path)
		} else {
			step.rules.Write = append(step.rules.Write, path)
		}
		r.paths.Write = slices.DeleteFunc(r.paths.Write, namesFile)
	}
	for _, name := range runnerCredentials {
		path := filepath.Join(os.Getenv("RUNNER_TEMP"), "..", "..", name)
		if _, err := os.Stat(path); err == nil && filepath.IsAbs(path) {
			step.rules.Hide = append(step.rules.Hide, realPath(path))
		}
	}
	return step, nil
}

func (s *githubStep) close() {
	if s.summary != nil {
		s.summary.Close()
	}
}

// addTo returns some rules, which may be nil, with the step's own.
func (s *githubStep) addTo(given *sandboxv1.FileRules) *sandboxv1.FileRules {
	return &sandboxv1.FileRules{
		Write: slices.Concat(given.GetWrite(), s.rules.GetWrite()), Read: given.GetRead(),
		Hide: slices.Concat(given.GetHide(), s.rules.GetHide()), Sockets: given.GetSockets(),
	}
}

func (s *githubStep) isSteering(path string) bool {
	return slices.ContainsFunc(s.steering, func(file steeringFile) bool { return file.path == path })
}

// amend has the use of a closed steering file count as a denial that is not quiet, since later steps will miss what was written.
// What the private copy has kept of it is not worth taking. summary may be nil.
func (s *githubStep) amend(summary *agentv1.RunSummary) {
	for _, attempt := range summary.GetAttempts() {
		if attempt.GetOutcome() == access.Hidden && s.isSteering(attempt.GetPath()) {
			attempt.Outcome, attempt.Reason = access.Denied, "it steers the later steps"
			summary.Unexpected += attempt.GetCount()
		}
	}
	for _, file := range s.steering {
		isFile := func(changed string) bool { return filepath.Base(changed) == filepath.Base(file.path) }
		if at := slices.IndexFunc(summary.GetPrivateChanges(), isFile); at >= 0 {
			summary.PrivateChanges = slices.Delete(summary.PrivateChanges, at, at+1)
			summary.PrivateChangeCount--
		}
	}
}

// steeringNotes says which of the steering files the command has written, or has tried to.
func (s *githubStep) steeringNotes(r report) (notes []string) {
	for _, file := range s.steering {
		if _, size := runnerFile(file.variable); size != file.sizeBefore {
			notes = append(notes, fmt.Sprintf("the command wrote to %s, which steers the later steps", file.variable))
		} else if slices.ContainsFunc(r.Denials, func(denial denialJSON) bool { return denial.Path == file.path }) {
			notes = append(notes, fmt.Sprintf("%[1]s steers the later steps, so it is closed; to open it, add: --write $%[1]s", file.variable))
		}
	}
	return notes
}

// writeSummary puts the report before what the command has written, which could otherwise hide it in a comment.
func (s *githubStep) writeSummary(r report, notes []string) error {
	var b strings.Builder
	fmt.Fprintf(&b, "## Step %s\n\n%s", codeSpan(os.Getenv("GITHUB_ACTION")), r.markdown())
	for _, note := range notes {
		fmt.Fprintf(&b, "\n%s\n", codeSpan(note))
	}
	b.WriteString("\n")
	if _, err := io.Copy(&b, io.LimitReader(s.summary, int64(maxSummaryBytes-b.Len()))); err != nil {
		return err
	}
	if _, err := s.summary.WriteAt([]byte(b.String()), 0); err != nil {
		return err
	}
	return s.summary.Truncate(int64(b.Len()))
}
