// Manual writes the man pages and the shells' completions below a prefix, such as /usr.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"

	"github.com/openshell/openshell/cli"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: manual PREFIX")
		os.Exit(2)
	}
	if err := write(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "manual:", err)
		os.Exit(1)
	}
}

func write(prefix string) error {
	const pages, bash, zsh, fish = "man/man1", "bash-completion/completions", "zsh/site-functions", "fish/vendor_completions.d"
	in := func(folder, name string) string { return filepath.Join(prefix, "share", folder, name) }
	for _, folder := range []string{pages, bash, zsh, fish} {
		if err := os.MkdirAll(in(folder, ""), 0o755); err != nil {
			return err
		}
	}
	root := cli.Commands()
	root.DisableAutoGenTag = true
	escape(root)
	header := &doc.GenManHeader{Source: "openshell", Manual: "openshell manual"}
	if err := doc.GenManTree(root, header, in(pages, "")); err != nil {
		return err
	}
	if err := root.GenBashCompletionFileV2(in(bash, "openshell"), true); err != nil {
		return err
	}
	if err := root.GenZshCompletionFile(in(zsh, "_openshell")); err != nil {
		return err
	}
	return root.GenFishCompletionFile(in(fish, "openshell.fish"), true)
}

// escape keeps help as it is written: the generator takes it for Markdown.
func escape(cmd *cobra.Command) {
	literal := strings.NewReplacer("[", `\[`, "*", `\*`, "_", `\_`, "<", `\<`).Replace
	cmd.Use, cmd.Short, cmd.Long = literal(cmd.Use), literal(cmd.Short), literal(cmd.Long)
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) { flag.Usage = literal(flag.Usage) })
	for _, child := range cmd.Commands() {
		escape(child)
	}
}
