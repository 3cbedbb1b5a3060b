// Package access has the types for what a sandboxed process attempts, and what becomes of that.
// They are shared by the packages that decide, carry and report, so that those need not import
// each other. It is not part of the module's Go API.
package access

import (
	"net/netip"
	"regexp"
	"strings"
)

// Subject is the process that makes an attempt, as the kernel saw it at that moment.
type Subject struct {
	// Chain is the same for two subjects only if their run, program, ancestors and scripts are.
	Chain uint64
	// Cgroup is the id of its own cgroup. In an attached workload that tells one container from another, and is part of Chain.
	Cgroup uint64
	// Program is the path of the executable, or empty if it has none.
	Program string
	// Ancestors are the executables of its living parents in the run, nearest first.
	Ancestors []string
	// Scripts are the paths by which it and they were started, where those were scripts.
	Scripts []string
	// Script is the program's own among those, or empty.
	Script string
	// GrantedBy is the one among all these that a rule has listed. It is set only for the log.
	GrantedBy string
	// Unverified is set for a program in an inner sandbox that is not the file at its path outside. It is
	// that path, and only for people to read. The other fields are then those of its nearest ancestor.
	Unverified string
}

// Access is what a subject attempts: a connection, some requests on one, the use of a file, or a capability.
type Access struct {
	// File is set for a file or a Unix socket. Of the other fields, only Stage is set then.
	File File
	// Capability is set for something that a run may do, such as apiconst.Nested. Only Stage is set beside it.
	Capability string
	// Host is a normalised name, or an address.
	Host string
	Port uint16
	UDP  bool
	// Stage is where the attempt is judged.
	Stage Stage
	// Addresses are all of the host's, if a rule would have to list them.
	Addresses []netip.Addr
	Requests  []Request
}

// IsNetwork reports whether the access is a connection, or requests on one.
func (a Access) IsNetwork() bool { return !a.File.IsSet() && a.Capability == "" }

// File is the use of a file or a Unix socket. The zero value is none.
type File struct {
	// Path is absolute, and has no links.
	Path string
	Use  Use
}

// Use is what is done with a file.
type Use string

// The uses.
const (
	Read  Use = "read"
	Write Use = "write"
	// Reach is connecting or sending to a Unix socket.
	Reach Use = "reach"
	// Rewrite is no use of a file. It marks a confirmation that secrets may go outside headers, whose path says where.
	Rewrite Use = "rewrite"
)

// Stage is a point at which attempts are judged.
type Stage string

// The stages.
const (
	Connect      Stage = "connect"    // the proxy's CONNECT, by rule
	Forward      Stage = "forward"    // a plain request to the proxy, by rule
	Socket       Stage = "socket"     // the hook or the relay, by rule
	SSRF         Stage = "ssrf"       // any of them, by address
	L7           Stage = "l7"         // what was sent over an allowed connection
	Files        Stage = "file"       // the run's view of the files, or the guard on Unix sockets
	Inbound      Stage = "inbound"    // the hook, for a call from the network. Host and Port are the listener's.
	Capabilities Stage = "capability" // the guard on user namespaces
)

// Depth orders the stages by how much a rule needs beside the host: nothing, request rules, or addresses.
func (s Stage) Depth() int {
	switch s {
	case L7:
		return 1
	case SSRF:
		return 2
	}
	return 0
}

// Key is what one proposal is about: a file, a capability, or else the other fields.
type Key struct {
	File       File
	Capability string
	Host       string
	Port       uint16
	Program    string
	// Operation is set if the proposal is about one, and Path is then its general path.
	Operation Operation
	Path      string
}

// Request is a method and a path that were asked of an inspected endpoint.
type Request struct {
	Method, Path string
	// Operation is set if it is judged or proposed in the terms of another protocol than REST.
	Operation Operation
}

var (
	numberOrHash = regexp.MustCompile(`^(\d{2,}|[[:xdigit:]]{16,})$`)
	hexDigit     = regexp.MustCompile(`[[:xdigit:]]`)
)

func looksLikeAnID(segment string) bool {
	const uuidDigits = 24
	isUUID := strings.Contains(segment, "-") && len(hexDigit.FindAllString(segment, uuidDigits)) == uuidDigits
	return isUUID || numberOrHash.MatchString(segment)
}

// General returns the rule for a request: no query, and a wildcard for an id at the end
// of its path. There is none for a request that would itself read as a pattern.
func (r Request) General() (_ Request, ok bool) {
	const maxPathBytes = 512 // twenty of these fit into the largest rule that a gateway takes
	r.Path, _, _ = strings.Cut(r.Path, "?")
	if strings.ContainsAny(r.Method+r.Path, `*[]{}\`) || !r.Operation.isLiteral() {
		return Request{}, false
	}
	r.Path = withoutID(r.Path)
	return r, len(r.Path) <= maxPathBytes
}

// withoutID puts a wildcard in place of an id at the end of a path.
func withoutID(path string) string {
	last := strings.LastIndex(path, "/") + 1
	if looksLikeAnID(path[last:]) {
		return path[:last] + "*"
	}
	return path
}
