package cli

import (
	"bufio"
	"fmt"
	"strings"

	"golang.org/x/term"

	"github.com/openshell/openshell/internal/text"
)

// canAsk reports whether a person is there to answer.
func (a *app) canAsk() bool { return term.IsTerminal(int(a.stdin.Fd())) }

// confirm asks a question. Anything but a whole line that says yes is a no.
func (a *app) confirm(question string) bool {
	if a.answers == nil {
		a.answers = bufio.NewReader(a.stdin)
	}
	fmt.Fprintf(a.stderr, "%s [y/N] ", text.Printable(question))
	answer, err := a.answers.ReadString('\n')
	if err != nil {
		fmt.Fprintln(a.stderr)
		return false
	}
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}
