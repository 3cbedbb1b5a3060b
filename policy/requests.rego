# The judge of requests, on a connection that policy.rego has allowed.
#
# A request goes on as it was sent, so input.request.readings holds each method and path that a
# server might take it for. Each reading gets a verdict, and the worst is the request's.
package openshell

inspected := [c | some c in matching; c.inspection != ""]

default skips_tls := false

# One endpoint's tls: skip must not blind another that is as strict.
skips_tls if {
	count(inspected) > 0
	every c in inspected {
		yields_tls(c)
	}
}

yields_tls(c) if c.skips_tls

yields_tls(c) if c.inspection != inspection

default request_verdict := {}

# A reading without a verdict would be a fault in these rules, and must not pass.
request_verdict := object.union(worst, {"denied": denied}) if {
	input.request
	count(inspected) > 0
	count(verdicts) == count([r | some r in input.request.readings; r.needs_allow])
} else := object.union(refusal("unenforceable", []), {"inspection": "enforce", "protocol": "", "denied": []}) if {
	input.request
	count(inspected) > 0
}

failures := [v | some v in verdicts; v.reason != "allowed"]

refusals := [v | some v in failures; v.inspection == "enforce"]

# Among readings that are allowed, one whose content is judged says how the request is carried.
filtered := [v | some v in verdicts; v.protocol != "rest"]

worst := array.concat(array.concat(refusals, failures), array.concat(filtered, verdicts))[0]

denied := {match.reading | some match in deny_matches} if {
	worst.reason == "deny_rule"
	count(deny_matches) > 0
} else := {v.reading | some v in failures; v.reason == worst.reason; v.inspection == worst.inspection}

verdicts := [verdict |
	some i, reading in input.request.readings
	reading.needs_allow
	selected := [c | some c in inspected; selects_path(c, reading.path)]
	enforcing := [c | some c in selected; c.inspection == "enforce"; not c.unenforceable]
	pooled := pool(selected, enforcing)
	protocol := protocol_of(pooled)
	judges := [c | some c in pooled; c.roles[transport].protocol == protocol]
	outcome := outcome_for(protocol, reading, selected, judges)
	verdict := {
		"reading": i,
		"reason": outcome.reason,
		"inspection": inspection_for(enforcing, outcome.reason),
		"rules": deciding(judges, outcome.rules),
		"protocol": protocol,
		"operations": outcome.operations,
		"max_bytes": limit_for(protocol, selected),
	}
]

# An endpoint has one role for plain requests, and one for WebSockets.
transport := "http" if {
	input.request.transport == ""
} else := "websocket"

selects_path(c, path) if glob.match(c.selector, ["/"], path)

selects_path(c, path) if c.selector == concat("", [path, "/**"])

# Many servers take /GraphQL/ for /graphql, where a wider REST rule would let every message pass.
selects_path(c, path) if c.folded_selector == lower(trim_right(path, "/"))

# Beside a rule that enforces, one that audits adds no allowance.
pool(selected, enforcing) := enforcing if {
	count(enforcing) > 0
} else := [c | some c in selected; not c.unenforceable]

# The endpoint with the most specific path says how a request is read.
protocol_of(pooled) := max([[c.roles[transport].rank, c.roles[transport].protocol] | some c in pooled])[1] if {
	count(pooled) > 0
} else := "rest"

has_messages(protocol) if protocol in {"graphql", "json-rpc", "mcp"}

speakers_of(protocol, selected) := [c | some c in selected; c.roles[transport].protocol == protocol]

limit_for(protocol, selected) := message_limit(speakers_of(protocol, selected)) if {
	has_messages(protocol)
} else := 0

outcome_for(protocol, reading, selected, judges) := refusal("no_endpoint", []) if {
	count(selected) == 0
} else := refusal("unenforceable", []) if {
	needs_filter(selected)
} else := refusal("encoded_slash", []) if {
	contains(reading.path, "%2F")
	every c in judges {
		not c.encoded_slash
	}
} else := {"reason": "deny_rule", "operations": [], "rules": {match.id | some match in deny_matches}} if {
	count(deny_matches) > 0
} else := refusal("deny_rule", []) if {
	sends_text(protocol)
	denies_text(selected, reading)
} else := outcome if {
	allowing := {c.id | some c in judges; allows(c.roles[transport], reading)}
	count(allowing) > 0
	outcome := content_outcome(protocol, reading, selected, judges, allowing)
} else := refusal("request_not_listed", [])

sends_text(_) if input.request.transport == "message"

# After an upgrade on a REST endpoint, nothing more is judged.
sends_text("rest") if input.request.transport == "upgrade"

# content_outcome is for a request whose method and path are allowed.
content_outcome(protocol, reading, selected, judges, allowing) := outcome if {
	has_messages(protocol)
	outcome := message_verdict(protocol, reading, speakers_of(protocol, selected), judges)
} else := text_outcome(reading, judges) if {
	protocol == "websocket"
	input.request.transport == "message"
} else := {"reason": "allowed", "operations": [], "rules": allowing} if {
	not has_messages(protocol)
}

text_outcome(reading, judges) := {"reason": "allowed", "operations": [], "rules": allowing} if {
	allowing := {c.id | some c in judges; allows(c.roles.websocket, as_text(reading))}
	count(allowing) > 0
} else := refusal("request_not_listed", [])

as_text(reading) := {"method": "WEBSOCKET_TEXT", "path": reading.path}

denies_text(selected, reading) if {
	some c in selected
	some rule in c.denies
	request_denied(rule, as_text(reading))
}

needs_filter(selected) if {
	most := max([c.specificity | some c in selected])
	some c in selected
	c.specificity == most
	c.unenforceable
}

inspection_for(enforcing, why) := "audit" if {
	count(enforcing) == 0
	why in {"allowed", "request_not_listed", "deny_rule", "unregistered_query", "mcp_version"}
} else := "enforce"

deciding(judges, rules) := rules if {
	count(rules) > 0
} else := {c.id | some c in judges}

allows(role, reading) if {
	some rule in role.allows
	request_allowed(rule, reading)
}

request_allowed(rule, reading) if {
	method_matches(rule.method, reading.method)
	glob.match(rule.path, ["/"], reading.path)
	query_allowed(rule.query)
}

request_denied(rule, reading) if {
	method_matches(rule.method, reading.method)
	glob.match(rule.path, ["/"], reading.path)
	query_denied(rule.query)
}

# A deny rule sees every reading, also one that no rule needs to allow.
deny_matches contains {"id": c.id, "reading": i} if {
	some c in inspected
	not c.unenforceable
	some rule in c.denies
	some i, reading in input.request.readings
	selects_path(c, reading.path)
	request_denied(rule, reading)
}

method_matches("*", _)

method_matches(wanted, method) if wanted == method

method_matches("GET", "HEAD")

query_allowed(wanted) if count(wanted) == 0

query_allowed(wanted) if {
	input.request.query_is_clear
	every name, patterns in wanted {
		count(input.request.query[name]) > 0
		every value in input.request.query[name] {
			value_matches(patterns, value)
		}
	}
}

query_denied(_) if not input.request.query_is_clear

query_denied(wanted) if {
	every name, patterns in wanted {
		some value in input.request.query[name]
		value_matches(patterns, value)
	}
}

value_matches(patterns, value) if {
	some pattern in patterns
	glob.match(pattern, null, value)
}
