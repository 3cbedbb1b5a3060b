package apiconst

// The layers of an active policy.
const (
	BaseLayer       = "base"
	UserLayer       = "user"
	ApprovalLayer   = "approval"
	EverywhereLayer = "everywhere"
)

// IsNetworkKind reports whether proposals of a kind have a rule, a host and a port.
func IsNetworkKind(kind string) bool { return kind == "" || kind == Network }
