package present

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Destination says where an attempt was aimed.
func Destination(d *agentv1.Denial) string {
	if d.GetKind() == apiconst.Capability {
		return d.GetAccess() + " (capability)"
	}
	if apiconst.IsFileKind(d.GetKind()) {
		return pathAndUse(d.GetKind(), d.GetAccess(), d.GetPath())
	}
	if d.GetUdp() {
		return "UDP to " + text.Endpoint(d.GetHost(), d.GetPort())
	}
	return text.Endpoint(d.GetHost(), d.GetPort())
}

// Request gives the method or operation, and the path, or nothing for a connection or a file.
func Request(d *agentv1.Denial) string {
	if apiconst.IsFileKind(d.GetKind()) {
		return ""
	}
	return strings.TrimSpace(verb(d) + " " + d.GetPath())
}

// verb is what stands before the place in a request: its method, or its operation.
func verb(d *agentv1.Denial) string {
	if d.GetOperation() != "" {
		return d.GetOperation() + " at"
	}
	return d.GetMethod()
}

// Wanted says what an attempt on the network was for.
func Wanted(d *agentv1.Denial) string {
	return strings.TrimSpace(verb(d)+" "+Destination(d)) + d.GetPath()
}

// Attempt says which program tried to reach what.
func Attempt(d *agentv1.Denial) string {
	what := Wanted(d)
	if apiconst.IsFileKind(d.GetKind()) {
		what = ruletext.File(d.GetKind(), d.GetAccess(), d.GetPath())
	} else if d.GetKind() == apiconst.Capability {
		what = ruletext.Capability(d.GetAccess())
	}
	return what + " for " + cmp.Or(d.GetBinary(), "an unknown program")
}

// Denial says what was denied, why, and how often if more than once.
func Denial(d *agentv1.Denial) string {
	line := fmt.Sprintf("denied %s (%s)", Attempt(d), d.GetReason())
	if d.GetOutcome() == access.Audited {
		line = fmt.Sprintf("audited %s (it passed, but %s)", Attempt(d), d.GetReason())
	}
	if d.GetOutcome() == access.Stray {
		line = fmt.Sprintf("sent to %s, but %s", Attempt(d), d.GetReason())
	}
	if d.GetCount() > 1 {
		line += fmt.Sprintf(", %d times", d.GetCount())
	}
	return line
}
