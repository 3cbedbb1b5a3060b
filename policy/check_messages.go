package policy

import (
	"fmt"
	"time"

	"github.com/gobwas/glob"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// messageOptions checks an endpoint's settings for GraphQL, JSON-RPC and MCP.
func (c checker) messageOptions(e *sandboxv1.NetworkEndpoint) {
	if max(e.GraphqlMaxBodyBytes, e.JsonRpcMaxBodyBytes) > MaxMessageBytes {
		c.warn(at(e, "protocol"), fmt.Sprintf("max_body_bytes is over the ceiling of %d, so a larger message is refused", MaxMessageBytes))
	}
	for i, version := range e.GetMcp().GetVersions() {
		if _, err := time.Parse(time.DateOnly, version); err != nil {
			c.fail(place{e.Mcp, "versions", i + 1}, quote(version)+" is not a revision of MCP, such as 2025-11-25")
		}
	}
}

// operationKeys checks the keys of a rule that are about a message.
func (c checker) operationKeys(e *sandboxv1.NetworkEndpoint, rule requestMatcher) {
	if ProtocolOf(e) == REST || unenforceable(e) {
		return
	}
	if !hasValidNames(rule) {
		c.warn(at(rule, ""), "a name in this rule is not a valid pattern, so every message that is held against it is refused")
	}
	key := unjudgedKey(e, rule)
	if key == "" {
		return
	}
	effect := "this rule allows nothing"
	if _, isDeny := rule.(*sandboxv1.L7DenyRule); isDeny {
		effect = "this rule denies as if that were left out"
	}
	c.warn(at(rule, key), fmt.Sprintf("protocol: %s does not judge what %s gives here, so %s", ProtocolOf(e), key, effect))
}

// hasValidNames reports whether the patterns for a rule's operation, fields and MCP method can be used.
func hasValidNames(rule requestMatcher) bool {
	for _, pattern := range append([]string{rule.GetOperationName(), rule.GetMethod()}, rule.GetFields()...) {
		if _, err := glob.Compile(pattern, '.'); err != nil {
			return false
		}
	}
	return true
}
