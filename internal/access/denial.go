package access

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// Outcome is what became of an attempt that its user is told of.
type Outcome = string

// What became of an attempt that no rule allowed.
const (
	Denied   Outcome = "denied"
	Rejected Outcome = "rejected" // denied quietly, because a reviewer has said no
	Expected Outcome = "expected" // denied quietly, because the caller has said so
	Hidden   Outcome = "hidden"   // denied quietly: a hidden file was opened
	Held     Outcome = "held"     // it waits for a reviewer
	Learned  Outcome = "learned"
	Audited  Outcome = "audited"
)

// What became of a connection that a rule allowed.
const (
	// Unreachable means that its server did not answer.
	Unreachable Outcome = "unreachable"
	// Sending means that the server had not taken all of its bytes when the command ended.
	Sending Outcome = "sending"
	// Stray means that a request had a placeholder where its secret may not go, which went out unchanged.
	Stray Outcome = "placeholder"
	// Undelivered means that it was reset after that, with bytes left.
	Undelivered Outcome = "undelivered"
)

// Denial is one or more equal attempts that no rule allowed, or that failed although one did.
// It does not change once it has been reported.
type Denial struct {
	Subject
	Access
	Count   int64
	Outcome Outcome
	// Reason is a few words for a person. Cause is empty unless it was the policy's verdict.
	Reason string
	Cause  policy.Reason
	// Rule is the key of the rule that refused a request.
	Rule string
	// Proposable means that a rule can fix it. WasHeld means that its proposal has been counted already.
	Proposable, WasHeld bool
	// Replaceable means that the sandbox can overwrite the program.
	Replaceable bool
	// Unstable is the program that connected, if its path will be another elsewhere.
	// Program is then its nearest ancestor with a stable path, if it has one.
	Unstable string
	// Interpreter is the program that connected, if Program is its script.
	Interpreter string
	// Packages are those whose install script may have made the attempt, by their own account.
	Packages []string
	// Container describes the one that the program ran in, as printable text, or is empty.
	Container string
	// Secrets are the names of those that its requests would carry.
	Secrets []string
	// SecretsAt is nil, or returns the same for another host and port, which its job may need next.
	SecretsAt func(host string, port uint16) []string
	// Caveat is a sentence on what granting a capability costs on this host. It becomes a warning.
	Caveat string
}

// Key returns what the denial's proposal is about. Only the network's has a program, as other grants are for the whole sandbox.
func (d *Denial) Key() Key {
	if !d.IsNetwork() {
		return Key{File: d.File, Capability: d.Capability}
	}
	key := Key{Host: d.Host, Port: d.Port, Program: d.Program}
	if len(d.Requests) > 0 {
		return key.For(d.Requests[0])
	}
	return key
}

// Blocks reports whether the attempt was refused. It is false for nil.
func (d *Denial) Blocks() bool {
	return d != nil && (d.Outcome == Denied || d.Outcome == Rejected || d.Outcome == Expected || d.Outcome == Hidden)
}

// Aggregate is the denials of one key, merged for a proposal. Its requests are in their general form.
type Aggregate struct {
	Denial
	First, Last time.Time
	// Common holds the ancestors that were there every time.
	Common []string
	// Runs are the ids of the runs that were refused.
	Runs []string
}

// Error is the error for an attempt that is refused.
type Error struct {
	Denial
	// Message is nil unless the attempt is a request that has been read as GraphQL, JSON-RPC or MCP.
	Message *l7.Message
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s is denied: %s", text.Endpoint(e.Host, e.Port), e.Reason)
}

// IsStorable reports whether a gateway takes a program's path.
func IsStorable(path string) bool {
	const maxBytes = 2048
	return len(path) <= maxBytes && utf8.ValidString(path)
}

// WhyNotProposable says why no rule can be written for exactly this program, or returns "".
func WhyNotProposable(program string) string {
	switch {
	case strings.Contains(program, "*"):
		return "the * in the program's path would be a pattern"
	case !IsStorable(program):
		return "the program's path is too long, or is not UTF-8"
	}
	return ""
}
