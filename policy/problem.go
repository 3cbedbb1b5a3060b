package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"google.golang.org/protobuf/proto"
)

// Problem is one error or warning about a policy.
type Problem struct {
	// File and Line are unset for a policy that did not come from a file.
	File    string
	Line    int
	Message string
	Warning bool
}

// String gives the problem as a compiler would.
func (p Problem) String() string {
	var b strings.Builder
	switch {
	case p.File != "" && p.Line > 0:
		fmt.Fprintf(&b, "%s:%d: ", p.File, p.Line)
	case p.File != "":
		b.WriteString(p.File + ": ")
	}
	if p.Warning {
		b.WriteString("warning: ")
	}
	return b.String() + p.Message
}

// Problems lists what was found in a policy, in the order of the file.
type Problems []Problem

// Error gives the errors, one to a line, without the warnings.
func (ps Problems) Error() string {
	var lines []string
	for _, p := range ps {
		if !p.Warning {
			lines = append(lines, p.String())
		}
	}
	return strings.Join(lines, "\n")
}

const maxErrors = 50

// A place is a message, one of its keys, or one entry of a list under a key.
type place struct {
	message proto.Message
	key     string
	entry   int // counted from 1
}

type report struct {
	file     string
	lines    map[place]int // nil if there is no file
	subject  string        // names the rule, where no line can
	problems Problems
	errors   int
}

func (r *report) add(line int, warning bool, message string) {
	if !warning {
		r.errors++
		if r.errors > maxErrors {
			return
		}
	}
	if r.file == "" {
		message = r.subject + message
	}
	r.problems = append(r.problems, Problem{File: r.file, Line: max(line, min(1, len(r.file))), Message: message, Warning: warning})
}

func (r *report) line(at place) int {
	return cmp.Or(r.lines[at], r.lines[place{message: at.message, key: at.key}], r.lines[place{message: at.message}])
}

func (r *report) fail(at place, message string) { r.add(r.line(at), false, message) }
func (r *report) warn(at place, message string) { r.add(r.line(at), true, message) }

// result returns every problem, and the same list as an error if any is one.
func (r *report) result() (Problems, error) {
	slices.SortStableFunc(r.problems, func(a, b Problem) int { return a.Line - b.Line })
	if r.errors > maxErrors {
		last := r.problems[len(r.problems)-1]
		r.problems = append(r.problems, Problem{File: last.File, Line: last.Line, Message: fmt.Sprintf("and %d more errors", r.errors-maxErrors)})
	}
	if r.errors > 0 {
		return r.problems, r.problems
	}
	return r.problems, nil
}

// quote keeps a value from a policy short and printable.
func quote(value string) string {
	const limit = 80
	if len(value) > limit {
		return fmt.Sprintf("%q...", value[:limit])
	}
	return fmt.Sprintf("%q", value)
}

// suggest ends a message about a wrong word with the right one, or with all of them.
func suggest(wrong string, choices []string) string {
	wrong = strings.ToLower(wrong[:min(len(wrong), 64)])
	best, bestDistance := "", max(2, len(wrong)/3)+1
	for _, choice := range choices {
		distance := levenshtein.ComputeDistance(wrong, choice)
		if len(wrong) > 3 && strings.HasPrefix(choice, wrong) {
			distance = min(distance, 2)
		}
		if distance < bestDistance {
			best, bestDistance = choice, distance
		}
	}
	if best != "" {
		return fmt.Sprintf("; did you mean %q?", best)
	}
	return "; want one of: " + strings.Join(choices, ", ")
}
