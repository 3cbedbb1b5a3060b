package cli

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/changes"
	"github.com/openshell/openshell/internal/text"
)

// maxDiffBytes is the largest file whose lines are compared.
const maxDiffBytes = 1 << 20

func (a *app) filesDiffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff [NAME]",
		Short: "Show changes line by line",
		Long: `Show how your private copy differs from the host's files. Caches are left out, unless
--path names one. What the host has in a file that is hidden from runs is never shown.`,
		Example: `  openshell files diff
  openshell files diff myproject --path ~/.bashrc`,
	}
	return a.onCopy(toShow, cmd, func(ctx context.Context, c *privateCopy) error {
		set, err := c.Compare(ctx)
		if err != nil {
			return err
		}
		files := []fileJSON{}
		for _, change := range set.Listed(set.Choose(func(change changes.Change) bool { return !c.isUnnamedCache(change) })) {
			file := toFileJSON(change)
			file.Diff = diffOf(ctx, set, change)
			if a.wantsJSON() {
				files = append(files, file)
			} else if a.write(file.Diff); a.writeErr != nil {
				return a.writeErr
			}
		}
		if a.wantsJSON() {
			return a.printJSON(filesJSON{files})
		}
		if len(set.Changes) == 0 {
			a.tellOfNoChange(c)
		}
		a.tellOfCaches(c, set)
		return nil
	})
}

// diffOf returns one change in the manner of diff -u, fit for a terminal. A remark stands where lines cannot be shown.
func diffOf(ctx context.Context, set *changes.Set, c changes.Change) string {
	var b strings.Builder
	line := func(format string, args ...any) { b.WriteString(text.Printable(fmt.Sprintf(format, args...)) + "\n") }
	label := func(item changes.Item, side string) string {
		if item.Type == "" {
			return "/dev/null"
		}
		return c.Path + " (" + side + ")"
	}
	line("--- %s", label(c.Host, "host"))
	line("+++ %s", label(c.Copy, "private copy"))
	if c.IsConflict {
		line("# the host has changed this too")
	}
	switch {
	case c.Copy.Type != changes.File:
	case c.Host.Type == changes.File && c.Host.Permissions != c.Copy.Permissions:
		line("# permissions %04o, were %04o", c.Copy.Permissions, c.Host.Permissions)
	case c.Host.Type != changes.File && c.Copy.Permissions&0o111 != 0:
		line("# permissions %04o", c.Copy.Permissions)
	}
	host, private := c.Host, c.Copy
	if c.IsSecret {
		line("# the host's file is hidden from runs, and is not shown")
		host = changes.Item{}
		if !private.IsInCopy() {
			private = changes.Item{}
		}
	}
	before, hostRemark := textOf(ctx, set, host)
	after, copyRemark := textOf(ctx, set, private)
	if hostRemark != "" {
		line("# on the host: %s", hostRemark)
	}
	if copyRemark != "" {
		line("# in the copy: %s", copyRemark)
	}
	// Whatever the host has, a planted text is shown.
	if copyRemark == "" || private.Type != changes.File {
		b.WriteString(hunksOf(before, after))
	}
	return b.String()
}

// textOf returns the content of a text file, or else says what the item is.
func textOf(ctx context.Context, set *changes.Set, item changes.Item) (content, remark string) {
	switch {
	case item.Type == "":
		return "", ""
	case item.Type == changes.Link:
		return "", "a link to " + item.Target
	case item.Type == changes.Folder:
		return "", "an empty folder"
	case item.Type == changes.TooDeep:
		return "", "a folder that is too deep to list"
	case item.Type == changes.Special:
		return "", "a FIFO, socket or device"
	case item.Size > maxDiffBytes:
		return "", "a file of " + byteSize(float64(item.Size)) + ", which is too large to show"
	}
	data, err := set.Content(ctx, item)
	switch {
	case err != nil:
		return "", "a file that cannot be read: " + messageOf(err)
	case bytes.IndexByte(data, 0) >= 0:
		return "", "a binary file of " + byteSize(float64(item.Size))
	}
	return string(data), ""
}

// hunksOf returns the lines that differ, with a few around them.
func hunksOf(before, after string) string {
	const around = 3
	// No text holds a NUL, so one can mark a last line that has no end.
	ended := func(content string) string {
		if content == "" || strings.HasSuffix(content, "\n") {
			return content
		}
		return content + "\x00\n"
	}
	lines := slices.Collect(strings.Lines(diffLines(ended(before), ended(after))))
	isShown := func(i int) bool {
		return slices.ContainsFunc(lines[max(0, i-around):min(len(lines), i+around+1)], func(line string) bool { return line[0] != ' ' })
	}
	var all, hunk strings.Builder
	var oldLine, newLine, oldCount, newCount int
	for i, line := range lines {
		inOld, inNew := 1, 1
		switch line[0] {
		case '+':
			inOld = 0
		case '-':
			inNew = 0
		}
		oldLine, newLine = oldLine+inOld, newLine+inNew
		if !isShown(i) {
			continue
		}
		oldCount, newCount = oldCount+inOld, newCount+inNew
		hunk.WriteString(printableLine(line))
		if i+1 == len(lines) || !isShown(i+1) {
			fmt.Fprintf(&all, "@@ -%d,%d +%d,%d @@\n%s", oldLine-max(0, oldCount-1), oldCount, newLine-max(0, newCount-1), newCount, hunk.String())
			hunk.Reset()
			oldCount, newCount = 0, 0
		}
	}
	return all.String()
}

// printableLine keeps tabs.
func printableLine(line string) string {
	content, hasNoEnd := strings.CutSuffix(strings.TrimSuffix(line, "\n"), "\x00")
	printable := strings.Join(listOf(strings.Split(content, "\t"), text.Printable), "\t") + "\n"
	if hasNoEnd {
		return printable + "\\ No newline at end of file\n"
	}
	return printable
}
