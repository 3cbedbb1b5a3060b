# The judge of messages: the operations of GraphQL, and the calls of JSON-RPC and MCP.
#
# requests.rego asks it for one reading of a request. speakers are the endpoints that have the
# reading's path and the message's protocol, and judges are those of them that can allow.
package openshell

message := input.request.message

message_verdict(protocol, reading, speakers, judges) := refusal("message_unread", []) if {
	message.protocol != protocol
} else := refusal("malformed_message", []) if {
	message.malformed
} else := refusal("tool_name", []) if {
	has_odd_tool_name(speakers)
} else := refusal("mcp_version", []) if {
	has_unlisted_version(speakers)
} else := refusal("request_not_listed", []) if {
	protocol == "graphql"
	count(message.operations) == 0
	every c in judges {
		count(c.operation_allows) == 0
	}
} else := operations_verdict(known_operations(speakers), reading, speakers, judges)

refusal(why, operations) := {"reason": why, "operations": operations, "rules": set()}

operations_verdict(operations, reading, speakers, judges) := verdict if {
	matches := [[c.id, operation] |
		some c in speakers
		some rule in c.operation_denies
		request_denied(rule, reading)
		some operation in operations
		operation_denied(rule, operation)
	]
	count(matches) > 0
	verdict := {
		"reason": "deny_rule",
		"operations": [operation | some [_, operation] in matches],
		"rules": {id | some [id, _] in matches},
	}
} else := refusal("unregistered_query", []) if {
	some operation in operations
	operation.persisted != ""
} else := verdict if {
	allowing := [{c.id | some c in judges; allows_operation(c, reading, operation)} | some operation in operations]
	unlisted := [operations[i] | some i, ids in allowing; count(ids) == 0]
	verdict := listed_verdict(unlisted, {id | some ids in allowing; some id in ids})
}

listed_verdict(unlisted, rules) := {"reason": "allowed", "operations": [], "rules": rules} if {
	count(unlisted) == 0
} else := refusal("request_not_listed", unlisted)

# A persisted query stands for each operation that is registered under its id.
known_operations(speakers) := [known |
	some operation in message.operations
	some known in registered(speakers, operation)
]

registered(speakers, operation) := entries if {
	operation.persisted != ""
	entries := [c.registry[operation.persisted] | some c in speakers]
	count(entries) > 0
} else := [operation]

# An approval adds an endpoint with no settings, so an endpoint that has one is not outvoted.
message_limit(speakers) := max(array.concat([0], [c.max_bytes | some c in speakers]))

has_odd_tool_name(speakers) if {
	message.protocol == "mcp"
	some operation in message.operations
	operation.call == "tools/call"
	not regex.match(`^[A-Za-z0-9_.-]{1,128}$`, operation.tool)
	every c in speakers {
		not c.any_tool_name
	}
}

has_unlisted_version(speakers) if {
	message.version != ""
	listed_versions := {version | some c in speakers; some version in c.versions}
	count(listed_versions) > 0
	not message.version in listed_versions
}

allows_operation(c, reading, operation) if {
	some rule in c.operation_allows
	operation_allowed(rule, operation)
	request_allowed(rule, reading)
}

allows_operation(c, _, operation) if {
	c.protocol == "mcp"
	operation.handshake
}

allows_operation(c, _, operation) if {
	c.all_methods
	not needs_tool_rule(c, operation)
}

needs_tool_rule(c, operation) if {
	c.names_tools
	operation.call == "tools/call"
}

operation_allowed(rule, operation) if {
	kind_matches(rule, operation)
	fields_allowed(rule.fields, operation.fields)
}

operation_allowed(rule, operation) if call_matches(rule, operation)

operation_denied(rule, operation) if {
	kind_matches(rule, operation)
	fields_denied(rule.fields, operation.fields)
}

operation_denied(rule, operation) if call_matches(rule, operation)

kind_matches(rule, operation) if {
	rule.type in {"*", operation.type}
	glob.match(rule.name, ["."], operation.name)
}

fields_allowed(patterns, _) if count(patterns) == 0

fields_allowed(patterns, fields) if {
	count(fields) > 0
	every field in fields {
		name_matches(patterns, field)
	}
}

fields_denied(patterns, _) if count(patterns) == 0

fields_denied(patterns, fields) if {
	some field in fields
	name_matches(patterns, field)
}

call_matches(rule, operation) if {
	call_is(rule.call, operation.call)
	tool_matches(rule.tools, operation)
}

call_is(wanted, call) if wanted in {"*", call}

call_is(wanted, call) if {
	message.protocol == "mcp"
	startswith(wanted, "tools/")
	glob.match(wanted, ["."], call)
}

tool_matches(patterns, _) if count(patterns) == 0

tool_matches(patterns, operation) if {
	operation.call == "tools/call"
	name_matches(patterns, operation.tool)
}

name_matches(patterns, name) if {
	some pattern in patterns
	glob.match(pattern, ["."], name)
}
