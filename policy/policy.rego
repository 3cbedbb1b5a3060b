# The only judge of connections. Their requests are in requests.rego.
#
# input.candidates holds the endpoints that an index found for the host, each with
# its rule's programs. The index only narrows the search: every condition is here.
package openshell

# METADATA
# description: The verdict on one connection.
# entrypoint: true
decision := {
	"reason": reason,
	"listed": {c.id | some c in listed},
	"granting": {c.id | some c in granting},
	"refused": refused,
	"inspection": inspection,
	"learnable": learnable,
	"skips_tls": skips_tls,
	"request": request_verdict,
}

# METADATA
# description: The ports of input.host that some program might be allowed to reach, each range as [first, last].
# entrypoint: true
ports contains range if {
	some c in input.candidates
	host_matches(c)
	some range in c.ports
}

ports contains [80, 80] if input.host == "policy.local"

default reason := "no_rule"

reason := "not_tcp" if {
	input.udp
} else := "allowed" if {
	needs_no_rule
} else := "forbidden" if {
	forbidden
} else := "unknown_program" if {
	not input.identified
} else := "no_rule" if {
	count(listed) == 0
} else := "program_not_listed" if {
	count(matching) == 0
} else := "unenforceable" if {
	unenforceable
} else := "address" if {
	count(refused) > 0
} else := "allowed" if {
	count(granting) > 0
}

# The hook lets a sandbox reach its own servers, so the proxy must too.
needs_no_rule if input.own_listener

needs_no_rule if {
	input.host == "policy.local"
	input.port == 80
}

# The agent serves these itself. No wildcard covers them, as one would lend a program the daemon's key.
local_site if input.host in {"policy.local", "inference.local"}

forbidden if input.forbidden

forbidden if input.port == 0

forbidden if {
	some address in input.addresses
	not address.class in {"public", "private"}
}

listed := [c |
	not needs_no_rule
	some c in input.candidates
	has_port(c.ports)
	host_matches(c)
]

matching := [c | some c in listed; program_matches(c)]

granting := [c | some c in matching; not c.unenforceable]

has_port(ranges) if {
	some [first, last] in ranges
	first <= input.port
	input.port <= last
}

host_matches(c) if c.host == input.host

host_matches(c) if {
	c.wildcard
	not local_site
	input.kind == "name"
	glob.match(c.host, ["."], input.host)
}

# The host's loopback is only ever granted by name.
host_matches(c) if {
	c.host == ""
	input.kind != "localhost"
	not local_site
}

program_matches(c) if {
	some program in input.programs
	c.programs[program]
}

program_matches(c) if {
	some link in input.links
	c.programs[link]
}

program_matches(c) if {
	some pattern in c.patterns
	some program in input.programs
	glob.match(pattern, ["/"], program)
}

program_matches(c) if {
	some alias in input.aliases
	c.programs[alias]
}

# Only a pattern that itself starts with ~/ or ./ is about aliases.
program_matches(c) if {
	some alias in input.aliases
	some pattern in c.patterns
	startswith(pattern, substring(alias, 0, 2))
	glob.match(pattern, ["/"], alias)
}

unenforceable if count(granting) == 0

# A plain rule must not open what another wants filtered. An endpoint with a path
# leaves the other paths to the rules that are inspected beside it.
unenforceable if {
	some c in matching
	c.unenforceable
	not c.partial
}

unenforceable if {
	some middleware in input.middlewares
	selects(middleware.include)
	not selects(middleware.exclude)
}

selects(patterns) if {
	some pattern in patterns
	glob.match(pattern, ["."], input.host)
}

refused contains address.ip if {
	input.kind != "localhost"
	some address in input.addresses
	not permitted(address)
}

permitted(address) if {
	some c in granting
	permits(c, address)
}

permits(c, address) if {
	address.class == "public"
	not c.pinned
}

permits(c, address) if {
	address.class == "private"
	c.host == address.ip
}

permits(c, address) if c.ranges[address.alone]

# A wide range never implies loopback.
permits(c, address) if {
	not address.loopback
	some range in c.ranges
	net.cidr_contains(range, address.ip)
}

default inspection := ""

inspection := "enforce" if {
	some c in matching
	c.inspection == "enforce"
} else := "audit" if {
	some c in matching
	c.inspection == "audit"
}

default learnable := false

learnable if {
	input.learning
	not local_site
	reason in {"no_rule", "program_not_listed", "address", "allowed"}
	learnable_destination
}

learnable_destination if {
	input.kind == "localhost"
	has_port(input.learning.ports)
}

learnable_destination if {
	input.kind != "localhost"
	every address in input.addresses {
		learnable_address(address)
	}
}

learnable_address(address) if address.class == "public"

learnable_address(address) if address.alone in input.learning.ranges

learnable_address(address) if {
	not address.loopback
	some range in input.learning.ranges
	net.cidr_contains(range, address.ip)
}
