package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/changes"
	"github.com/openshell/openshell/internal/text"
)

func (a *app) filesCommand() *cobra.Command {
	return parent(&cobra.Command{
		Use:   "files",
		Short: "See, take or drop what runs wrote outside the project",
		Long: `What a run writes in the home folder, /tmp or /var/tmp goes into a private copy, which
belongs to the sandbox and to you. Later runs see it, and the host does not.`,
		Example: `  openshell files list
  openshell files diff --path ~/.bashrc
  openshell files take --path ~/report.txt`,
	},
		a.filesListCommand(),
		a.filesDiffCommand(),
		a.filesTakeCommand(),
		a.filesDropCommand(),
	)
}

// copyFlags choose a part of a private copy.
type copyFlags struct {
	paths []string
	user  string
}

// onCopy completes a command that acts on a private copy. run has the rights of the copy's user.
func (a *app) onCopy(purpose intent, cmd *cobra.Command, run func(context.Context, *privateCopy) error) *cobra.Command {
	var f copyFlags
	cmd.Flags().StringArrayVar(&f.paths, "path", nil, "only the file or folder at `PATH`; may be repeated")
	cmd.Flags().StringVar(&f.user, "user", "", "the copy of runs as `USER`; for root only")
	completeFlag(cmd, "path", a.completeCopyPaths(purpose, &f))
	return a.onSandbox(purpose, cmd, func(ctx context.Context, sandbox target) error {
		return a.withCopy(ctx, sandbox, f, func(c *privateCopy) error { return run(ctx, c) })
	})
}

// selectedPaths returns each path as it is written, and with the links on the way to it followed.
// The copy may have a folder where the host has a link.
func selectedPaths(written []string) (forms [][]string, _ error) {
	for _, path := range written {
		if path == "" {
			return nil, errors.New("--path is empty")
		}
		path = filepath.Clean(absolutePath(path))
		existing, rest := filepath.Dir(path), filepath.Base(path)
		real, err := filepath.EvalSymlinks(existing)
		for ; err != nil && existing != filepath.Dir(existing); real, err = filepath.EvalSymlinks(existing) {
			existing, rest = filepath.Dir(existing), filepath.Join(filepath.Base(existing), rest)
		}
		forms = append(forms, slices.Compact([]string{path, filepath.Join(real, rest)}))
	}
	return forms, nil
}

// completeCopyPaths offers the next name on the way to each change.
func (a *app) completeCopyPaths(purpose intent, f *copyFlags) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (offers []cobra.Completion, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		sandbox, _, err := a.lookUpTarget(ctx, args, purpose)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		start := typed
		if typed != "" {
			start = absolutePath(typed)
		}
		directive := cobra.ShellCompDirectiveNoFileComp
		_ = a.withCopy(ctx, sandbox, copyFlags{user: f.user}, func(c *privateCopy) error {
			set, err := c.Compare(ctx)
			if err != nil {
				return err
			}
			for _, change := range set.Changes {
				rest, matches := strings.CutPrefix(change.Path, start)
				if !matches || change.Below > 0 || text.Printable(rest) != rest {
					continue
				}
				if i := strings.Index(rest[min(1, len(rest)):], "/"); i >= 0 {
					rest = rest[:i+2]
					directive |= cobra.ShellCompDirectiveNoSpace
				}
				offers = append(offers, typed+rest)
			}
			return nil
		})
		return slices.Compact(offers), directive
	}
}

type fileJSON struct {
	Path   string         `json:"path"`
	Change changes.Action `json:"change"`
	Size   int64          `json:"size"`
	Type   changes.Type   `json:"type"`
	Target string         `json:"target,omitempty"`
	Cache  bool           `json:"cache"`
	// Conflict and Secret are what take needs --force for.
	Conflict bool   `json:"conflict"`
	Secret   bool   `json:"secret"`
	Diff     string `json:"diff,omitempty"`
}

type filesJSON struct {
	Files []fileJSON `json:"files"`
}

func toFileJSON(c changes.Change) fileJSON {
	return fileJSON{
		Path: asUTF8(c.Path), Change: c.Action, Size: c.Copy.Size, Type: c.Item().Type, Target: asUTF8(c.Copy.Target),
		Cache: c.Cache != "", Conflict: c.IsConflict, Secret: c.IsSecret,
	}
}

func (a *app) filesListCommand() *cobra.Command {
	var showsAll bool
	cmd := &cobra.Command{
		Use:     "list [NAME]",
		Aliases: []string{"ls"},
		Short:   "List what differs from the host",
		Long: `List what a sandbox's runs have added, changed or deleted in your private copy. The table
gives each cache and each large folder one line. JSON has every file.`,
		Example: `  openshell files list
  openshell files list myproject --path /tmp --all
  openshell files list -o json`,
	}
	cmd.Flags().BoolVar(&showsAll, "all", false, "give every file a line of its own")
	return a.onCopy(toShow, cmd, func(ctx context.Context, c *privateCopy) error {
		set, err := c.Compare(ctx)
		if err != nil {
			return err
		}
		all := set.Choose(everyChange)
		switch {
		case a.wantsJSON():
			return a.printJSON(filesJSON{listOf(set.Listed(all), toFileJSON)})
		case len(set.Changes) == 0:
			a.tellOfNoChange(c)
		default:
			a.write(changesTable(c, set, all, !showsAll))
		}
		return nil
	})
}

func everyChange(changes.Change) bool { return true }

func (a *app) tellOfNoChange(c *privateCopy) {
	if len(c.Paths) > 0 {
		a.notice("the private copy of %q has no change there", c.sandbox.name)
		return
	}
	a.notice("the private copy of %q has no change", c.sandbox.name)
	if os.Getuid() == 0 && c.flags.user == "" {
		a.notice("it is that of %s; for runs as another user, add --user", userName(c.named.GetUid()))
	}
}

// changesTable lists the chosen changes.
func changesTable(c *privateCopy, set *changes.Set, chosen changes.Choice, folds bool) string {
	t := newTable("CHANGE", "SIZE", "PATH")
	for i := 0; i < len(set.Changes); {
		change, end := set.Changes[i], i+1
		if folds {
			end = foldEnd(c, set.Changes, i)
		}
		var files []changes.Change
		for ; i < end; i++ {
			if chosen[i] && set.Changes[i].Below == 0 {
				files = append(files, set.Changes[i])
			}
		}
		switch {
		case len(files) == 0:
		case c.isUnnamedCache(change) && folds:
			t.add("cache", sizeOf(files), describeFolded(change.Cache, files))
		case len(files) > 1:
			t.add(string(change.Action), sizeOf(files), describeFolded(change.Path, files))
		default:
			t.add(string(files[0].Action), sizeOf(files), describeChange(files[0]))
		}
	}
	return t.String()
}

// foldEnd returns where the changes end that share a line with the one at start.
func foldEnd(c *privateCopy, all []changes.Change, start int) int {
	const maxUnfolded = 10
	first, end := all[start], start+1
	// A new home for settings is not folded, since it is where something would be planted.
	holdsSettings := slices.Contains([]string{".config", ".local"}, filepath.Base(first.Path))
	switch {
	case c.isUnnamedCache(first):
		for end < len(all) && all[end].Cache == first.Cache {
			end++
		}
	case first.Below > maxUnfolded && !c.LeadsToSelected(first.Path) && !holdsSettings:
		// The way to a cache is no large folder for that.
		below := all[end : end+first.Below]
		if countOf(below, func(inner changes.Change) bool { return inner.Below == 0 && !c.isUnnamedCache(inner) }) > maxUnfolded {
			end += first.Below
		}
	}
	return end
}

func countOf(all []changes.Change, counts func(changes.Change) bool) (count int) {
	for _, change := range all {
		if counts(change) {
			count++
		}
	}
	return count
}

func describeFolded(path string, files []changes.Change) string {
	if len(files) == 1 && files[0].Path == path {
		return describeChange(files[0])
	}
	notes := []string{text.Count(len(files), "file")}
	if count := countOf(files, func(c changes.Change) bool { return c.IsConflict }); count > 0 {
		notes = append(notes, fmt.Sprint(count, " changed on the host too"))
	}
	if count := countOf(files, func(c changes.Change) bool { return c.IsSecret }); count > 0 {
		notes = append(notes, fmt.Sprint(count, " hidden from runs"))
	}
	return fmt.Sprintf("%s/ (%s)", path, strings.Join(notes, ", "))
}

func describeChange(c changes.Change) string {
	line := c.Path
	switch c.Item().Type {
	case changes.Folder:
		line += "/"
	case changes.Link:
		line += " -> " + c.Item().Target
	case changes.Special:
		line += " (a FIFO, socket or device)"
	case changes.TooDeep:
		line += "/ (too deep to list)"
	}
	switch {
	case c.IsSecret:
		line += " (hidden from runs)"
	case c.IsConflict:
		line += " (changed on the host too)"
	}
	return line
}

func sizeOf(files []changes.Change) string {
	var bytes float64 // sparse files could overflow an integer
	for _, file := range files {
		bytes += float64(file.Copy.Size)
	}
	if !slices.ContainsFunc(files, func(c changes.Change) bool { return c.Copy.Type == changes.File }) {
		return "-"
	}
	return byteSize(bytes)
}

func byteSize(bytes float64) string {
	if bytes < 1024 {
		return fmt.Sprintf("%.0f B", bytes)
	}
	units := "KMGTPE"
	for bytes /= 1024; bytes >= 1024 && len(units) > 1; bytes /= 1024 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %ciB", bytes, units[0])
}
