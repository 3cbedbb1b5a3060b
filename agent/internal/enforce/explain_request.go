package enforce

import (
	"net/http"
	"slices"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// addRequests names what was denied of a request: its operations if it has any, and else its readings.
// It names nothing if the request only keeps a session up, and has passed an audit.
func addRequests(d *access.Denial, request *policy.Request, decision policy.Decision) {
	d.Stage, d.Rule = access.L7, decision.Rule
	readings := decision.Denied
	if len(readings) == 0 { // its connection was denied
		readings = []policy.Request{*request}
	}
	if d.Cause == policy.MalformedMessage {
		d.Reason += ": " + request.Message.Flaw
	}
	operations, isInItsTerms := deniedOperations(request, decision)
	if isInItsTerms && len(readings) == 1 {
		for _, operation := range operations {
			d.Requests = append(d.Requests, access.Request{Method: readings[0].Method, Path: readings[0].Path, Operation: operation})
		}
		d.Proposable = d.Cause == policy.RequestNotListed && len(operations) > 0
	} else {
		for _, reading := range readings {
			d.Requests = append(d.Requests, access.Request{Method: reading.Method, Path: reading.Path})
		}
		d.Proposable = d.Cause == policy.RequestNotListed && decision.Protocol == policy.REST && canEndAudit(decision)
	}
	if !d.Proposable {
		return
	}
	if _, ok := d.Requests[0].General(); !ok {
		d.Reason += "; it is too long for a proposal, or has a * or the like that would be a pattern"
		d.Proposable = false
	}
}

// deniedOperations returns those that a decision is about. ok is false if it is about the method and the path.
func deniedOperations(request *policy.Request, decision policy.Decision) (operations []access.Operation, ok bool) {
	message, denied := request.Message, decision.Operations
	isWebSocket := request.Transport != policy.PlainHTTP && !policy.HasMessages(decision.Protocol)
	isDetected := isUnlistedREST(decision) && message != nil && message.Flaw == ""
	switch {
	case isDetected:
		isHandshake := func(o policy.Operation) bool { return message.Protocol == policy.MCP && policy.IsHandshake(o.Method) }
		denied = slices.DeleteFunc(slices.Clone(message.Operations), isHandshake)
		if len(denied) == 0 && decision.Audit == "" {
			return []access.Operation{access.Opening(message.Protocol)}, true
		}
	case isWebSocket && request.Method == http.MethodGet:
		return []access.Operation{access.Opening(policy.WebSocket)}, true
	case len(denied) == 0 && decision.Protocol == policy.GraphQL && isUnlisted(decision):
		if decision.Audit != "" {
			return nil, true
		}
		return []access.Operation{access.Opening(policy.GraphQL)}, true
	case len(denied) == 0:
		return nil, false
	}
	for _, operation := range denied {
		if named := access.OperationOf(message.Protocol, operation); !slices.Contains(operations, named) {
			operations = append(operations, named)
		}
	}
	return operations, true
}

// canEndAudit reports whether one REST endpoint can stand for those that audit, as a proposal must.
func canEndAudit(decision policy.Decision) bool {
	hasOwnPath := func(e *sandboxv1.NetworkEndpoint) bool {
		return policy.InspectionOf(e) == policy.Audited && !slices.Contains([]string{"", "**", "/**"}, e.GetPath())
	}
	return decision.Audit == "" || !slices.ContainsFunc(decision.Granting, hasOwnPath)
}
