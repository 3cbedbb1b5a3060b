package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A report is what became of one run. It leaves out the command's arguments, which may hold secrets.
type report struct {
	Sandbox     string `json:"sandbox"`
	Command     string `json:"command"`
	Mode        string `json:"mode"`
	StartedAtMs int64  `json:"started_at_ms"`
	DurationMs  int64  `json:"duration_ms"`
	ExitCode    int    `json:"exit_code"`
	// Complete is false if the agent was gone at the end, so that the rest is unknown.
	Complete   bool         `json:"complete"`
	Total      uint64       `json:"total_denials"`
	Unexpected uint64       `json:"unexpected_denials"`
	Unlisted   uint64       `json:"unlisted_denials"`
	Proposals  uint32       `json:"pending_proposals"`
	Denials    []denialJSON `json:"denials"`
	Learned    []denialJSON `json:"learned"`
	Audited    []denialJSON `json:"audited"`
	// Unreachable lists what was allowed, but did not answer.
	Unreachable []denialJSON `json:"unreachable"`
	// FilesToAdd is set for a locked run: what its policy would need under the key files.
	FilesToAdd *sandboxv1.FileRules `json:"files_to_add,omitempty"`
	// RulesToAdd is the same for the key network_policies, as lines of YAML.
	RulesToAdd string `json:"rules_to_add,omitempty"`
}

func newReport(sandbox, command string, mode *agentv1.RunMode, summary *agentv1.RunSummary) report {
	r := report{
		Sandbox: sandbox, Command: command, Mode: modeName(mode), Complete: summary != nil, Denials: []denialJSON{}, Learned: []denialJSON{}, Audited: []denialJSON{},
		Unreachable: []denialJSON{},
		Total:       summary.GetDenials(), Unexpected: summary.GetUnexpected(), Unlisted: summary.GetDenials(), Proposals: summary.GetProposals(),
	}
	for _, attempt := range summary.GetAttempts() {
		switch attempt.GetOutcome() {
		case access.Held: // in the end it was allowed, or is listed as denied
		case access.Sending, access.Undelivered, access.Stray:
		case access.Unreachable:
			r.Unreachable = append(r.Unreachable, toDenialJSON(attempt))
		case access.Learned:
			r.Learned = append(r.Learned, toDenialJSON(attempt))
		case access.Audited:
			r.Audited = append(r.Audited, toDenialJSON(attempt))
		default:
			r.Denials, r.Unlisted = append(r.Denials, toDenialJSON(attempt)), r.Unlisted-attempt.GetCount()
		}
	}
	return r
}

// filesToAdd returns the entries that would have let a locked run use the files that it was refused, or nil.
// Tools look for secrets that they do not need, so a hidden file counts only if the command has failed.
func (r report) filesToAdd(from anchors) *sandboxv1.FileRules {
	if r.Mode != "locked" {
		return nil
	}
	var grants []*sandboxv1.FileGrant
	for _, d := range r.Denials {
		isNeeded := d.Outcome == access.Denied || (d.Outcome == access.Hidden && r.ExitCode != 0)
		if apiconst.IsFileKind(d.Kind) && d.Proposed && isNeeded {
			grants = append(grants, &sandboxv1.FileGrant{Kind: d.Kind, Access: d.Access, Path: policy.PortablePath(d.Path, from.home, from.project)})
		}
	}
	return policy.MergeFiles(nil, grants)
}

func modeName(mode *agentv1.RunMode) string {
	switch {
	case mode.GetLockedPolicy() != nil:
		return "locked"
	case runmode.Learns(mode):
		return "learn"
	case mode.GetAskMs() > 0:
		return "ask"
	}
	return "enforce"
}

// A job summary may have 1 MiB, and the sandbox chooses how long its paths are.
const markdownRows, markdownCellLength = 100, 300

func (r report) markdown() string {
	var b strings.Builder
	headline := text.Count(r.Unexpected, "denial")
	if !r.Complete {
		headline = "denials unknown, because the daemon stopped"
	}
	fmt.Fprintf(&b, "### openshell: %s\n\n%s exited with status %d in sandbox %s, in %s mode.\n", headline, codeSpan(r.Command), r.ExitCode, codeSpan(r.Sandbox), r.Mode)
	if r.Mode == "learn" {
		b.WriteString("\n**This run was not confined.**\n")
	}
	var loud, quiet, hidden []denialJSON
	for _, d := range r.Denials {
		switch d.Outcome {
		case access.Denied:
			loud = append(loud, d)
		case access.Hidden:
			hidden = append(hidden, d)
		default:
			quiet = append(quiet, d)
		}
	}
	b.WriteString(markdownTable("Denied", loud) + markdownTable("Denied, as expected", quiet) + markdownTable("Learned", r.Learned) + markdownTable("Audited", r.Audited))
	b.WriteString(markdownTable("Hidden files that were opened", hidden) + markdownTable("Allowed, but did not answer", r.Unreachable))
	b.WriteString(markdownRulesToAdd(r.RulesToAdd) + markdownFilesToAdd(r.FilesToAdd))
	if r.Unlisted > 0 {
		fmt.Fprintf(&b, "\nCounted, but too many to list: %s.\n", text.Count(r.Unlisted, "denial"))
	}
	return b.String()
}

// markdownFilesToAdd writes a code block. Each path is on an indented line, where it cannot end the block.
func markdownFilesToAdd(files *sandboxv1.FileRules) string {
	grants := grantsIn(files)
	shown := slices.DeleteFunc(grantsIn(files), func(grant *sandboxv1.FileGrant) bool { return len(grant.GetPath()) > markdownCellLength })
	shown = shown[:min(len(shown), markdownRows)]
	lines, err := present.FilesYAML(policy.MergeFiles(nil, shown))
	if len(shown) == 0 || err != nil {
		return ""
	}
	section := "\n#### Lines to add\n\nThe command chose these paths. Add to the policy only those that it should have.\n\n```yaml\n" + lines + "```\n"
	if len(shown) < len(grants) {
		section += fmt.Sprintf("\nThe JSON report has %d more.\n", len(grants)-len(shown))
	}
	return section
}

func markdownTable(title string, rows []denialJSON) string {
	if len(rows) == 0 {
		return ""
	}
	var b strings.Builder
	fmt.Fprintf(&b, "\n#### %s\n\n| Destination | Program | Count | Reason |\n|---|---|--:|---|\n", title)
	for _, d := range rows[:min(len(rows), markdownRows)] {
		what := strings.TrimSpace(d.Method+" "+text.Endpoint(d.Host, d.Port)) + d.Path
		if apiconst.IsFileKind(d.Kind) {
			what = ruletext.File(d.Kind, d.Access, d.Path)
		} else if d.Kind == apiconst.Capability {
			what = ruletext.Capability(d.Access)
		}
		fmt.Fprintf(&b, "| %s | %s | %d | %s |\n", codeSpan(what), codeSpan(d.Binary), d.Count, codeSpan(d.Reason))
	}
	if len(rows) > markdownRows {
		fmt.Fprintf(&b, "\nThe JSON report has %d more.\n", len(rows)-markdownRows)
	}
	return b.String()
}

// Renderers differ on what ends a code span inside a table, so none of these is left in one.
var markdownEscapes = strings.NewReplacer("`", `\x60`, "|", `\x7c`, "<", `\x3c`, ">", `\x3e`, "](", `]\x28`)

// codeSpan keeps text from becoming a link, a mention, an image or a new cell.
func codeSpan(s string) string {
	if s == "" {
		return "unknown"
	}
	if len(s) > markdownCellLength {
		s = s[:markdownCellLength] + "..."
	}
	return "`" + markdownEscapes.Replace(text.Printable(s)) + "`"
}
