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

request_verdict := {"reason": worst.reason, "inspection": worst.inspection, "rules": worst.rules, "denied": denied} if {
	input.request
	count(inspected) > 0
}

failures := [v | some v in verdicts; v.reason != "allowed"]

refusals := [v | some v in failures; v.inspection == "enforce"]

worst := array.concat(array.concat(refusals, failures), verdicts)[0]

denied := {match.reading | some match in deny_matches} if {
	worst.reason == "deny_rule"
} else := {v.reading | some v in failures; v.reason == worst.reason; v.inspection == worst.inspection}

verdicts := [verdict |
	some i, reading in input.request.readings
	reading.needs_allow
	selected := [c | some c in inspected; covers(c.selector, reading.path)]
	enforcing := [c | some c in selected; c.inspection == "enforce"; not c.unenforceable]
	pooled := pool(selected, enforcing)
	allowing := {c.id | some c in pooled; allows(c, reading)}
	why := reason_for(reading, selected, pooled, allowing)
	verdict := {
		"reading": i,
		"reason": why,
		"inspection": inspection_for(enforcing, why),
		"rules": deciding(pooled, allowing),
	}
]

covers(selector, path) if glob.match(selector, ["/"], path)

covers(selector, path) if selector == concat("", [path, "/**"])

# Beside a rule that enforces, one that audits adds no allowance.
pool(selected, enforcing) := enforcing if {
	count(enforcing) > 0
} else := [c | some c in selected; not c.unenforceable]

reason_for(reading, selected, pooled, allowing) := "no_endpoint" if {
	count(selected) == 0
} else := "unenforceable" if {
	needs_filter(selected)
} else := "encoded_slash" if {
	contains(reading.path, "%2F")
	every c in pooled {
		not c.encoded_slash
	}
} else := "deny_rule" if {
	count(deny_matches) > 0
} else := "allowed" if {
	count(allowing) > 0
} else := "request_not_listed"

needs_filter(selected) if {
	most := max([c.specificity | some c in selected])
	some c in selected
	c.specificity == most
	c.unenforceable
}

inspection_for(enforcing, why) := "audit" if {
	count(enforcing) == 0
	why in {"allowed", "request_not_listed", "deny_rule"}
} else := "enforce"

deciding(pooled, allowing) := {match.id | some match in deny_matches} if {
	count(deny_matches) > 0
} else := allowing if {
	count(allowing) > 0
} else := {c.id | some c in pooled}

allows(c, reading) if {
	some rule in c.allows
	method_matches(rule.method, reading.method)
	glob.match(rule.path, ["/"], reading.path)
	query_allowed(rule.query)
}

# A deny rule sees every reading, also one that no rule needs to allow.
deny_matches contains {"id": c.id, "reading": i} if {
	some c in inspected
	not c.unenforceable
	some rule in c.denies
	some i, reading in input.request.readings
	method_matches(rule.method, reading.method)
	covers(c.selector, reading.path)
	glob.match(rule.path, ["/"], reading.path)
	query_denied(rule.query)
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
