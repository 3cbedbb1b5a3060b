// Package apiconst has the words that the API sends as plain strings. It is not part of the module's Go API.
package apiconst

// A proposal's statuses.
const (
	Pending  = "pending"
	Approved = "approved"
	Rejected = "rejected"
)

// A proposal's origins. An empty one means FromDenial.
const (
	FromDenial  = "denial"
	Suggested   = "suggested"
	FromProgram = "program"
	Offered     = "offer"
	FromFlag    = "flag"
	FromPreset  = "preset"
	// FromElsewhere is a copy of an approval that was made in another sandbox, for all of its user's.
	FromElsewhere = "everywhere"
)

// A proposal's kinds. An empty one means Network.
const (
	Network = "network"
	File    = "file"
	Socket  = "socket"
	// Capability is something that a run may do, and is keyed by its name.
	Capability = "capability"
)

// Nested is the capability to make inner sandboxes.
const Nested = "nested"

// What a proposal of the kind File gives. One of the kind Socket always has Write.
const (
	Read  = "read"
	Write = "write"
	Hide  = "hide"
)

// IsFileKind reports whether a kind is keyed by a path.
func IsFileKind(kind string) bool { return kind == File || kind == Socket }
