package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/cli/internal/fileflags"
	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/secretfiles"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const hostFilesVariable = "OPENSHELL_HOST_FILES"

// fileFlags say what a run sees of the host's files.
type fileFlags struct {
	paths     fileflags.Paths
	hostFiles bool
}

func (f *fileFlags) addFileFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.paths.Write, "write", nil, "let writes to `PATH` reach the host; the sandbox remembers it")
	flags.StringArrayVar(&f.paths.Read, "read", nil, "show the hidden file or folder at `PATH`; the sandbox remembers it")
	flags.StringArrayVar(&f.paths.Hide, "hide", nil, "hide the file or folder at `PATH`; the sandbox remembers it")
	flags.BoolVar(&f.hostFiles, "host-files", false, "give this run the host's files as they are, secrets too")
	for _, name := range []string{"write", "read", "hide"} {
		completeFlag(cmd, name, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	}
	bindEnv(flags, "host-files", hostFilesVariable)
}

// givenFiles returns the rules of the flags, or nil if there are none.
func (r *runner) givenFiles() (*sandboxv1.FileRules, error) {
	if r.hostFiles && len(r.paths.Hide) > 0 {
		return nil, errors.New("--host-files hides nothing, so it does not go with --hide")
	}
	directory, err := unix.Getwd()
	if err != nil {
		return nil, fmt.Errorf("find the working directory: %w", err)
	}
	given, err := r.paths.Rules(directory, callerHome())
	for _, path := range given.GetWrite() {
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			r.inform("%s does not exist, so it is made as a folder", path)
		}
	}
	return given, err
}

// callerHome returns the home folder of the user who called sudo, or else HOME.
func callerHome() string {
	if account, err := user.LookupId(sudoUser()); err == nil {
		return account.HomeDir
	}
	return os.Getenv("HOME")
}

// absolutePath returns a path that was typed as an absolute one.
func absolutePath(path string) string {
	directory, _ := unix.Getwd()
	return fileflags.Absolute(path, directory, callerHome())
}

// prepareFiles returns what the agent must know of this caller's files. It has the opening remember the flags, unless the run is locked.
func (r *runner) prepareFiles(o opening, args []string) (*agentv1.FileSettings, error) {
	if r.hostFiles && len(args) == 0 && os.Getenv(hostFilesVariable) == "" {
		return nil, errors.New("--host-files is for one run, and is not stored; give a command after --")
	}
	given, err := r.givenFiles()
	if err != nil {
		return nil, err
	}
	if !r.locked {
		o.Files = given
	}
	settings, err := r.fileSettings()
	if err != nil {
		return nil, err
	}
	settings.Given = given
	return settings, nil
}

// tellOfHostFiles is not silenced by --quiet.
func (r *runner) tellOfHostFiles() {
	if r.hostFiles {
		r.notice("warning: this run has the host's files as they are: secrets are not hidden, and what it writes is not checked")
	}
}

// fileSettings tells the agent where this caller's home and secrets are.
func (r *runner) fileSettings() (*agentv1.FileSettings, error) {
	path := configPath(secretfiles.UsersList)
	more, err := readUpTo(path, secretfiles.MaxBytes+1)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
		return nil, fmt.Errorf("read your list of secrets: %w", err)
	}
	list, err := secretfiles.Load(more)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Dir(path), err)
	}
	env := r.environment(nil)
	settings := &agentv1.FileSettings{
		HostFiles: r.hostFiles, Home: []byte(env["HOME"]), TempDir: []byte(env["TMPDIR"]),
		MoreSecrets: more, SettingsFolder: []byte(configPath()), Variables: map[string][]byte{},
	}
	for _, name := range list.Variables() {
		values := slices.Compact([]string{os.Getenv(name), env[name]}) // --env may point the command elsewhere
		if value := strings.Trim(strings.Join(values, ":"), ":"); value != "" {
			settings.Variables[name] = []byte(value)
		}
	}
	return settings, nil
}

func readUpTo(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit))
}

// tellOfFiles names what the run has left in its private copy. The warnings are not silenced by --quiet.
func (r *runner) tellOfFiles(summary *agentv1.RunSummary, sandbox string, hasFailed bool) {
	r.tellOfFileWarnings(summary.GetFileWarnings())
	if paths := summary.GetPrivateChanges(); len(paths) > 0 {
		const shown = 5
		names := strings.Join(paths[:min(shown, len(paths))], ", ")
		if more := int(summary.GetPrivateChangeCount()) - min(shown, len(paths)); more > 0 {
			names += fmt.Sprintf(" and %d more", more)
		}
		r.inform("changed in the sandbox's private copy, and not on the host: %s", names)
		r.inform("see them with: %s; take them out with: %s", r.filesCommand("diff", sandbox), r.filesCommand("take", sandbox))
	} else if summary.GetPrivateChangesIncomplete() {
		r.inform("the private copy is too large to search for this run's changes; see what it holds with: %s", r.filesCommand("list", sandbox))
	}
	if hasFailed {
		r.tellOfQuietDenials(summary.GetAttempts(), sandbox)
	}
}

// filesCommand returns the command line that acts on this run's private copy.
func (r *runner) filesCommand(verb, sandbox string) string {
	if r.account != "" && (r.user != "" || sudoUser() == "") {
		return r.commandLine("files", verb, sandbox, "--user", r.account)
	}
	return r.commandLine("files", verb, sandbox)
}

// tellOfQuietDenials names the hidden files, sockets and inner sandboxes that a command tried before it failed.
func (r *runner) tellOfQuietDenials(attempts []*agentv1.Denial, sandbox string) {
	const shown = 5
	attempts = slices.DeleteFunc(slices.Clone(attempts), func(d *agentv1.Denial) bool {
		return d.GetOutcome() != access.Hidden || (!d.GetProposed() && d.GetKind() != apiconst.Capability)
	})
	// The last ones are the nearest to the failure.
	for _, d := range attempts[max(0, len(attempts)-shown):] {
		r.inform("denied %s (%s)%s", present.Attempt(d), d.GetReason(), r.remedyFor(d, sandbox))
	}
	if more := len(attempts) - shown; more > 0 {
		r.inform("%s before those; see: %s", text.Count(more, "more denial"), r.commandLine("denials", sandbox))
	}
}

// remedyFor returns the end of a quiet denial's notice.
func (r *runner) remedyFor(d *agentv1.Denial, sandbox string) string {
	agentSocket, err := sshAgentSocket()
	switch {
	case !d.GetProposed():
		return ""
	case err == nil && d.GetKind() == apiconst.Socket && d.GetPath() == agentSocket: // its path changes with each login
		return "; that is your ssh agent, so if it needs that, run it with --ssh-agent"
	case d.GetChunkId() == "":
		return "; review with: " + r.commandLine("rule", "get", sandbox)
	}
	return "; if it needs that: " + r.commandLine("rule", "approve", sandbox, "--"+proposalIDFlag, present.ShortID(d.GetChunkId()))
}
