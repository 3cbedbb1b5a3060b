package cli

import (
	"errors"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

type lintJSON struct {
	Errors   int           `json:"errors"`
	Warnings int           `json:"warnings"`
	Problems []problemJSON `json:"problems"`
}

type problemJSON struct {
	File     string `json:"file"`
	Line     int    `json:"line"`
	Severity string `json:"severity"`
	Message  string `json:"message"`
}

func (a *app) policyLintCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "lint FILE...",
		Short: "Find errors and warnings in policy files",
		Long: `Print the errors and warnings of policy files, each with its file and line. Errors
make the exit status 1. This needs neither root nor a daemon.`,
		Example: `  openshell policy lint policy.yaml
  openshell policy lint policies/*.yaml -o json`,
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: completePolicyFiles,
		RunE:              func(_ *cobra.Command, files []string) error { return a.lint(files) },
	}
}

func (a *app) lint(files []string) error {
	var problems policy.Problems
	for _, file := range files {
		problems = append(problems, a.lintFile(file)...)
	}
	var summary lintJSON
	summary.Problems = listOf(problems, func(p policy.Problem) problemJSON {
		if p.Warning {
			summary.Warnings++
			return problemJSON{p.File, p.Line, "warning", p.Message}
		}
		summary.Errors++
		return problemJSON{p.File, p.Line, "error", p.Message}
	})
	if a.wantsJSON() {
		if err := a.printJSON(summary); err != nil {
			return err
		}
	} else {
		for _, problem := range problems {
			a.result("%s", problem)
		}
		a.notice("%s and %s in %s", text.Count(summary.Errors, "error"), text.Count(summary.Warnings, "warning"),
			text.Count(len(files), "file"))
	}
	if summary.Errors > 0 {
		return exitError{code: exitFailure}
	}
	return nil
}

func (a *app) lintFile(file string) policy.Problems {
	data, err := readPolicyFile(file)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err // the problem names the file
	}
	if err != nil {
		return policy.Problems{{File: file, Message: "cannot be read: " + err.Error()}}
	}
	_, problems, _ := policy.Parse(file, data, a.network())
	return problems
}
