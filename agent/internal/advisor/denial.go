// Package advisor gathers denials, and maps them to proposed rules.
package advisor

import (
	"net/netip"
	"strings"
	"unicode/utf8"
)

// Stage is the point at which an attempt was refused.
type Stage string

// The stages.
const (
	Connect Stage = "connect" // the proxy's CONNECT, by rule
	Forward Stage = "forward" // a plain request to the proxy, by rule
	Socket  Stage = "socket"  // the hook or the relay, by rule
	SSRF    Stage = "ssrf"    // any of them, by address
	L7      Stage = "l7"      // what was sent over an allowed connection
)

func (s Stage) severity() int { return map[Stage]int{L7: 1, SSRF: 2}[s] }

// NeedsReasons reports whether a rule for the host alone would not fix the denial.
func (s Stage) NeedsReasons() bool { return s.severity() > 0 }

// Key is what one chunk is about.
type Key struct {
	Host    string
	Port    uint16
	Program string
}

// The sites that the agent serves itself.
const (
	PolicySite    = "policy.local"
	InferenceSite = "inference.local"
)

const maxProgramBytes = 2048

// WhyNotProposable says why no rule can be written for exactly this program, or returns "".
func WhyNotProposable(program string) string {
	switch {
	case strings.Contains(program, "*"):
		return "the * in the program's path would be a pattern"
	case !storable(program):
		return "the program's path is too long, or is not UTF-8"
	}
	return ""
}

func storable(path string) bool { return len(path) <= maxProgramBytes && utf8.ValidString(path) }

// Request is a sample of what was asked of an inspected endpoint.
type Request struct{ Method, Path string }

// Denial is one or more refused attempts that a rule could fix.
type Denial struct {
	Key
	Stage     Stage
	Count     int64
	Ancestors []string
	// Script is the one that the program runs, and Scripts are those of its ancestors too. They only help to name the job.
	Script  string
	Scripts []string
	// Addresses are all of the host's, if any of them was refused.
	Addresses []netip.Addr
	Requests  []Request
	// Replaceable means that the sandbox can overwrite the program.
	Replaceable bool
	// Unstable is the program that connected, if its path will be another elsewhere.
	// Program is then its nearest ancestor with a stable path, if it has one.
	Unstable string
}
