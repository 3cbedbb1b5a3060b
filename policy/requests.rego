# The judge of requests, on a connection that policy.rego has allowed.
#
# Answers are kept by class, so request_class.go must mark each test of a path or a query here.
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

request_verdict := {"reason": request_reason, "inspection": request_inspection, "rules": deciding} if {
	input.request
	count(inspected) > 0
}

selected := [c | some c in inspected; covers(c.selector, input.request.path)]

covers(selector, path) if glob.match(selector, ["/"], path)

covers(selector, path) if selector == concat("", [path, "/**"])

enforcing := [c | some c in selected; c.inspection == "enforce"; not c.unenforceable]

# Beside a rule that enforces, one that audits adds no allowance.
pooled := enforcing if {
	count(enforcing) > 0
} else := [c | some c in selected; not c.unenforceable]

needs_filter if {
	most := max([c.specificity | some c in selected])
	some c in selected
	c.specificity == most
	c.unenforceable
}

default request_inspection := "enforce"

request_inspection := "audit" if {
	count(enforcing) == 0
	request_reason in {"allowed", "request_not_listed", "deny_rule"}
}

default request_reason := "request_not_listed"

request_reason := "no_endpoint" if {
	count(selected) == 0
} else := "unenforceable" if {
	needs_filter
} else := "encoded_slash" if {
	input.request.encoded_slash
	every c in pooled {
		not c.encoded_slash
	}
} else := "deny_rule" if {
	count(denying) > 0
} else := "allowed" if {
	count(allowing) > 0
}

deciding := denying if {
	count(denying) > 0
} else := allowing if {
	count(allowing) > 0
} else := {c.id | some c in pooled}

allowing contains c.id if {
	some c in pooled
	some rule in c.allows
	method_matches(rule.method)
	glob.match(rule.path, ["/"], input.request.path)
	query_allowed(rule.query)
}

# A server may read an encoded slash as a real one, so a deny rule sees both readings.
denying contains c.id if {
	some c in inspected
	not c.unenforceable
	some rule in c.denies
	method_matches(rule.method)
	some path in input.request.readings
	covers(c.selector, path)
	glob.match(rule.path, ["/"], path)
	query_denied(rule.query)
}

method_matches("*")

method_matches(method) if method == input.request.method

method_matches("GET") if input.request.method == "HEAD"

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
