package cli

import (
	"fmt"
	"io"
	"os"
	"regexp"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"
)

// reportStart matches how a report begins, in Markdown or in JSON.
var reportStart = regexp.MustCompile(`^(### openshell: |\{\s*"sandbox":\s*".*",\s*"command":)`)

// removeOldReports removes the reports of an earlier run, so that none stands for this one if it fails.
// Any other file stays, since a mistyped command line may name one.
func removeOldReports(paths []string) error {
	for _, path := range paths {
		if isStream(path) || !isReport(path) {
			continue
		}
		if err := os.Remove(path); err != nil && !os.IsNotExist(err) {
			return fmt.Errorf("--report: an earlier run's report is in the way: %w", err)
		}
	}
	return nil
}

func isReport(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	const enough = 1024
	start, _ := io.ReadAll(io.LimitReader(file, enough))
	return reportStart.Match(start)
}

// reportsNamedIn returns the values of --report in a command line that was refused. It reads on
// past bad values and unknown flags, where the command's own parser has stopped.
func reportsNamedIn(root *cobra.Command, args []string) (paths []string) {
	cmd, rest, err := root.Find(args)
	if err != nil || cmd.Flags().Lookup(reportFlag) == nil {
		return nil
	}
	lenient := pflag.NewFlagSet("", pflag.ContinueOnError)
	lenient.SetOutput(io.Discard)
	lenient.SetInterspersed(false)
	lenient.ParseErrorsAllowlist.UnknownFlags = true
	lenient.StringArrayVar(&paths, reportFlag, nil, "")
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if flag.Name != reportFlag {
			lenient.StringP(flag.Name, flag.Shorthand, "", "")
			lenient.Lookup(flag.Name).NoOptDefVal = flag.NoOptDefVal
		}
	})
	lenient.Lookup(reportFlag).Annotations = cmd.Flags().Lookup(reportFlag).Annotations
	_ = lenient.Parse(rest) // it keeps what it has read by then
	_ = applyEnv(lenient)   // any text is a path
	return paths
}
