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
)
