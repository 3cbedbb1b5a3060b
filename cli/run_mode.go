package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/runmode"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const reportFlag = "report"

// sandboxNameVariable is for shell prompts. Unlike OPENSHELL_NAME, no flag reads it.
const sandboxNameVariable = "OPENSHELL_SANDBOX_NAME"

// modeFlags say what one run does about denials.
type modeFlags struct {
	ask                             span
	learn, locked, failOnDenial     bool
	stepSummary                     bool
	learnPrivate, expected, reports []string
}

func (m *modeFlags) addModeFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var(&m.ask, "ask", "hold a denied connection for up to `DURATION` while a person decides")
	flags.Lookup("ask").NoOptDefVal = "60s"
	flags.BoolVar(&m.learn, "learn", false, "let public destinations through, and propose each; the run is not confined")
	flags.StringSliceVar(&m.learnPrivate, "learn-private", nil,
		"like --learn, and let `CIDR` or localhost:PORT through too")
	flags.BoolVar(&m.locked, "locked", false,
		"enforce exactly the --policy files: ignore approvals and rejections, and store no base")
	flags.StringSliceVar(&m.expected, "expect-denied", nil, "deny `HOST[:PORT]` with no notice and no failure")
	flags.BoolVar(&m.failOnDenial, "fail-on-denial", false, "exit 3 if the command succeeded but something was denied")
	flags.StringArrayVar(&m.reports, reportFlag, nil,
		"write what was denied to `FILE`: Markdown for .md, else JSON; may repeat")
	flags.BoolVar(&m.stepSummary, "step-summary", false, "put the report at the top of this step's summary on GitHub Actions")
	completeFlag(cmd, reportFlag, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	for _, name := range []string{
		"ask", "learn", "learn-private", "locked", "expect-denied", "fail-on-denial", reportFlag, "step-summary",
	} {
		bindEnv(flags, name, "OPENSHELL_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_")))
	}
}

func (m *modeFlags) learns() bool { return m.learn || len(m.learnPrivate) > 0 }

// prepareMode takes the policy out of the opening of a locked run, so that none is stored.
func (r *runner) prepareMode(o opening, args []string) (*agentv1.RunMode, error) {
	mode := &agentv1.RunMode{
		AskMs: r.ask.milliseconds(), Learn: r.learn, LearnPrivate: r.learnPrivate, ExpectDenied: r.expected,
	}
	switch {
	case len(args) == 0 && (r.ask != 0 || r.learns() || r.locked || r.failOnDenial || r.stepSummary || len(r.expected)+len(r.reports) > 0):
		return nil, errors.New("--ask, --learn, --locked and the flags for CI are for one run, and are not stored; give a command after --")
	case r.ask != 0 && len(args) > 1 && strings.HasPrefix(args[1], "-") && new(span).Set(args[0]) == nil:
		return nil, fmt.Errorf("write the time to wait with an equals sign: --ask=%s", args[0])
	case r.locked && o.Policy == nil:
		return nil, errors.New("--locked enforces policy files; give one with --policy FILE")
	case r.locked:
		mode.LockedPolicy, o.Policy = o.Policy, nil
	case r.learns():
		mode.UnstableFolders = unstableFolders(o.GetPlace().GetDirectory())
	}
	_, err := runmode.Parse(mode, r.network())
	return mode, err
}

// unstableFolders hold programs whose paths differ in the next build, or in another checkout.
func unstableFolders(project string) (folders []string) {
	home, _ := os.UserHomeDir()
	cache, _ := os.UserCacheDir()
	for _, folder := range []string{
		project, "/tmp", "/var/tmp", os.TempDir(), os.Getenv("GOTMPDIR"), os.Getenv("GOCACHE"),
		filepath.Join(cache, "go-build"),
	} {
		// The programs of a home folder and of the system stay where they are.
		path := realPath(folder)
		isShared := slices.Contains([]string{"/", "/usr", "/usr/bin", "/usr/local", "/opt", "/home", realPath(home)}, path)
		if filepath.IsAbs(path) && !isShared {
			folders = append(folders, asUTF8(path))
		}
	}
	return folders
}

// tellOfMode warns even with --quiet.
func (r *runner) tellOfMode() {
	if r.ask != 0 && r.isOnTerminal() {
		r.inform("a denied connection waits for your answer here; over a full-screen program, press Ctrl-] when the bell rings")
	}
	if r.learns() {
		r.notice("warning: this run is learning, and is NOT CONFINED: it can reach and send data to %s",
			strings.Join(append([]string{"any public host"}, r.learnPrivate...), ", "))
	}
}
