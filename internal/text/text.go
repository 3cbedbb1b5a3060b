// Package text makes what a sandbox chose safe to show. It is not part of the
// module's Go API.
package text

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Printable escapes every character that could move a terminal's cursor, start a
// new line, or reorder or hide what is around it.
func Printable(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&b, `\x%02x`, s[0])
		case unicode.IsPrint(r):
			b.WriteRune(r)
		default:
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
		s = s[size:]
	}
	return b.String()
}

// Endpoint writes HOST:PORT, with brackets around an IPv6 address.
func Endpoint[Port uint16 | uint32](host string, port Port) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// Count writes a number and a noun with a regular plural.
func Count[N int | int64 | uint32 | uint64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Rule writes which endpoints a rule opens, and for which programs.
func Rule(rule *sandboxv1.NetworkPolicyRule) string {
	return strings.Join(Endpoints(rule), ", ") + " for " + strings.Join(Programs(rule), ", ")
}

// Endpoints lists a normalised rule's hosts and ports.
func Endpoints(rule *sandboxv1.NetworkPolicyRule) (endpoints []string) {
	for _, endpoint := range rule.GetEndpoints() {
		for _, port := range endpoint.GetPorts() {
			endpoints = append(endpoints, Endpoint(cmp.Or(endpoint.GetHost(), "any host"), port))
		}
	}
	return endpoints
}

// Programs lists a rule's paths.
func Programs(rule *sandboxv1.NetworkPolicyRule) (programs []string) {
	for _, binary := range rule.GetBinaries() {
		programs = append(programs, binary.GetPath())
	}
	return programs
}

// RuleName returns the name of a rule that is written for one endpoint.
func RuleName(host string, port uint16) string {
	return fmt.Sprintf("allow_%s_%d", strings.NewReplacer(".", "_", "-", "_", ":", "", "*", "").Replace(host), port)
}

// Inspection says what a rule does about requests, as the end of a sentence. It is empty if it does nothing.
func Inspection(rule *sandboxv1.NetworkPolicyRule) string {
	var requests []string
	for _, endpoint := range rule.GetEndpoints() {
		switch {
		case endpoint.GetProtocol() == "" || endpoint.GetProtocol() == "tcp":
			continue
		case endpoint.GetEnforcement() != "enforce":
			return ", in audit mode"
		case endpoint.GetAccess() != "":
			requests = append(requests, endpoint.GetAccess()+" access")
		}
		for _, request := range endpoint.GetRules() {
			requests = append(requests, request.GetAllow().GetMethod()+" "+request.GetAllow().GetPath())
		}
	}
	if len(requests) == 0 {
		return ""
	}
	return ", only " + Abridged(requests)
}

// Abridged lists a few items, and counts the rest.
func Abridged(items []string) string {
	const shown = 4
	if len(items) > shown {
		return strings.Join(items[:shown], ", ") + " and " + Count(len(items)-shown, "other")
	}
	return strings.Join(items, ", ")
}
