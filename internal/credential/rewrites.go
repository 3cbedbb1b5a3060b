package credential

import (
	"strings"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Rewrite is an endpoint's wish to have secrets put into more than headers. The caller must confirm it.
type Rewrite struct {
	// Place is InBody or InWebSocket.
	Place string
	// Text is what the caller is shown, and confirms.
	Text string
}

// RewritesOf returns those of an endpoint.
func RewritesOf(e *sandboxv1.NetworkEndpoint) (rewrites []Rewrite) {
	if !e.GetRequestBodyCredentialRewrite() && !e.GetWebsocketCredentialRewrite() {
		return nil
	}
	var endpoints []string
	for _, ports := range policy.PortsOf(e) {
		endpoints = append(endpoints, ruletext.Endpoint(e.GetHost(), ports)+e.GetPath())
	}
	where := strings.Join(endpoints, ", ")
	if e.GetRequestBodyCredentialRewrite() {
		rewrites = append(rewrites, Rewrite{InBody, "in bodies that are sent to " + where})
	}
	if e.GetWebsocketCredentialRewrite() {
		rewrites = append(rewrites, Rewrite{InWebSocket, "in WebSocket messages that are sent to " + where})
	}
	return rewrites
}
