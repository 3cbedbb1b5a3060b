// Package ruletext puts rules into words. It is not part of the module's Go API.
package ruletext

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Summary writes which endpoints a rule opens, and for which programs.
func Summary(rule *sandboxv1.NetworkPolicyRule) string {
	return strings.Join(Endpoints(rule), ", ") + " for " + strings.Join(Programs(rule), ", ")
}

// Endpoints lists a normalised rule's hosts and ports.
func Endpoints(rule *sandboxv1.NetworkPolicyRule) (endpoints []string) {
	for _, endpoint := range rule.GetEndpoints() {
		for _, port := range policy.PortsOf(endpoint) {
			endpoints = append(endpoints, Endpoint(cmp.Or(endpoint.GetHost(), "any host"), port))
		}
	}
	return endpoints
}

// Endpoint writes a host with a port, or with a range of ports.
func Endpoint(host string, ports policy.PortRange) string {
	if ports.Len() == 1 {
		return text.Endpoint(host, ports.First)
	}
	return text.Endpoint(host, ports.First) + "-" + strconv.Itoa(int(ports.Last))
}

// Programs lists a rule's paths.
func Programs(rule *sandboxv1.NetworkPolicyRule) (programs []string) {
	for _, binary := range rule.GetBinaries() {
		programs = append(programs, binary.GetPath())
	}
	return programs
}

// Inspection says what a rule does about requests, as the end of a sentence. It is empty if it does nothing.
func Inspection(rule *sandboxv1.NetworkPolicyRule) string {
	var requests []string
	allowsNone := false
	for _, endpoint := range rule.GetEndpoints() {
		switch {
		case policy.InspectionOf(endpoint) == policy.NotInspected:
			continue
		case policy.InspectionOf(endpoint) == policy.Audited:
			return ", in audit mode"
		case endpoint.GetTls() == "skip":
			return ", with requests over TLS not judged"
		case endpoint.GetAccess() == "none":
			allowsNone = true
		}
		requests = append(requests, Requests(endpoint)...)
	}
	if len(requests) == 0 && allowsNone {
		return ", with no request allowed yet"
	}
	if len(requests) == 0 {
		return ""
	}
	return ", only " + text.Abridged(requests)
}

// Requests lists what an endpoint's access and rules allow.
func Requests(e *sandboxv1.NetworkEndpoint) (requests []string) {
	at := ""
	if e.GetPath() != "" {
		at = " at " + e.GetPath()
	}
	if e.GetAccess() != "" && e.GetAccess() != "none" {
		return []string{e.GetAccess() + " access" + at}
	}
	if e.GetMcp().GetAllowAllKnownMcpMethods() {
		requests = append(requests, "MCP's methods"+at)
	}
	for _, operation := range access.OperationsOf(e) {
		requests = append(requests, operation.String()+at)
	}
	for _, rule := range e.GetRules() {
		allow := rule.GetAllow()
		switch {
		case policy.HasMessages(policy.ProtocolOf(e)) || allow.GetOperationType() != "":
		case allow.GetMethod() == policy.WebSocketText:
			requests = append(requests, "WebSocket messages at "+allow.GetPath())
		default:
			requests = append(requests, allow.GetMethod()+" "+allow.GetPath())
		}
	}
	return requests
}

// File says what is done with a file or a socket, from the kind, access and path of its proposal or denial.
func File(kind, access, path string) string {
	switch {
	case kind == apiconst.Socket:
		return "the socket " + path
	case access == apiconst.Read:
		return "reading " + path
	case access == apiconst.Hide:
		return "hiding " + path
	}
	return "writing " + path
}

// Capability says what a capability lets a run do.
func Capability(name string) string {
	if name == apiconst.Nested {
		return "making inner sandboxes"
	}
	return "the capability " + name
}

// IsSingle reports whether a rule has no more than one program and one port, so that a proposal's key says all of it.
func IsSingle(rule *sandboxv1.NetworkPolicyRule) bool {
	isWide := func(e *sandboxv1.NetworkEndpoint) bool { return len(e.GetPorts()) > 1 || len(e.GetPortRanges()) > 0 }
	return len(rule.GetBinaries()) <= 1 && !slices.ContainsFunc(rule.GetEndpoints(), isWide)
}
