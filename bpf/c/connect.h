// Decides where a socket may be aimed: connect, sendto and bind.
#pragma once

#include "direct.h"
#include "foreign.h"
#include "identity.h"
#include "listeners.h"
#include "report.h"

static __always_inline bool is_routed(__u64 sandbox, const struct flow_key *to)
{
	struct route route = { .sandbox = sandbox, .address = to->server, .port = to->server_port };

	if (bpf_map_lookup_elem(&routes, &route) || bpf_map_lookup_elem(&fallbacks, &route.sandbox))
		return true;
	route.address = (struct address){};
	return !is_localhost(&to->server) && bpf_map_lookup_elem(&routes, &route);
}

// Sends a socket to one of the agent's services. With the agent gone, whoever has taken its port gets nothing.
// In a foreign namespace there is only the relay, and the agent begins to listen when it hears of the SYN.
static __always_inline int redirect(struct bpf_sock_addr *ctx, struct socket_state *state, struct flow_key *to, enum service service)
{
	state->original = to->server;
	state->original_port = to->server_port;
	to->server_port = is_foreign(state) ? FOREIGN_RELAY_PORT : service_port(state, service, &to->server);
	to->server = localhost_like(&to->server);
	if (!is_foreign(state) && owner_of(ctx, service != RESOLVER_UDP, to, state->sandbox) != AGENT)
		return fail_with(ECONNREFUSED);
	state->redirected = true;
	state->relayed = service == RELAY || is_foreign(state);
	return ALLOW;
}

// Judges a destination, and may change it. sending tells sendto from connect.
static __always_inline int aim(struct bpf_sock_addr *ctx, struct flow_key *to, bool sending)
{
	bool tcp = !sending && ctx->type == SOCK_STREAM, unspecified = is_unspecified(&to->server);
	enum service service = RELAY;
	struct socket_state *state;
	struct attempt *attempt;
	struct run *run;
	__u64 run_id;

	if (tcp)
		forget_conn(bpf_get_socket_cookie(ctx));
	if (is_unattached(ctx->sk)) {
		if (tcp) // it may have been attached when it last connected
			bpf_sk_storage_delete(&sockets, ctx->sk);
		return ALLOW;
	}
	run_id = run_of(current_task());
	run = bpf_map_lookup_elem(&runs, &run_id);
	if (!run)
		return DENY;
	if (!run->attached && is_in_inner_network(ctx->sk)) // egress keeps it to that namespace's loopback
		return ALLOW;
	if (tcp && !unspecified && !is_loopback(&to->server) && take_shortcut(ctx, run_id, run, to))
		return ALLOW;
	state = claim_socket(ctx->sk, run_id, run);
	if (!state)
		return DENY;
	state->network = bpf_get_netns_cookie(ctx);
	state->foreign_network = for_attached ? foreign_network_of(ctx->sk) : 0;
	if (!sending) {
		state->redirected = false;
		state->has_sent = false;
		state->to_peer = false;
	}
	if (!tcp && to->server_port == DNS_PORT)
		return is_foreign(state) ? aim_at_itself(ctx, state, to, sending) : redirect(ctx, state, to, RESOLVER_UDP);
	if (tcp && is_foreign(state) && to->server_port != DNS_PORT) {
		if (is_dockers_resolver(&to->server))
			return fail_with(ECONNREFUSED);
		if (may_connect_freely(ctx->sk, state, &to->server))
			return ALLOW;
	}
	// Resolver libraries connect UDP sockets only to sort addresses. What is sent meets egress.
	if (!tcp && (!sending || run->attached || unspecified || is_loopback(&to->server)))
		return ALLOW;

	if (tcp && is_localhost(&to->server) && to->server_port == run->proxy_port) {
		service = PROXY;
	} else if (tcp && to->server_port == DNS_PORT) {
		service = RESOLVER_TCP;
	} else if (tcp && (unspecified || is_loopback(&to->server))) {
		struct address asked = to->server;
		enum owner owner;

		if (unspecified)
			to->server = localhost_like(&asked);
		owner = owner_of(ctx, true, to, run->sandbox);
		if (owner == SAME_SANDBOX)
			return ALLOW;
		// To let this pass would race with a listener, and reach ports that NAT forwards.
		if (owner == NOBODY && !is_routed(run->routes, to))
			return fail_with(ECONNREFUSED);
		to->server = asked;
	}

	attempt = identify(state, run->attached, &to->server, to->server_port, tcp ? IPPROTO_TCP : IPPROTO_UDP);
	if (tcp && (service != RELAY || run->relay_all || is_routed(run->routes, to)))
		return may_call_agent(run_id) ? redirect(ctx, state, to, service) : fail_with(ENOBUFS);
	report(run_id, attempt);
	return DENY;
}

// With SO_REUSEPORT a sandbox could share a port with a server of the host, and
// take its clients.
static __always_inline int check_bind(struct bpf_sock_addr *ctx, struct flow_key *to)
{
	__u64 run_id = cgroup_of(current_task());
	struct run *run = bpf_map_lookup_elem(&runs, &run_id);
	bool tcp = ctx->type == SOCK_STREAM;
	struct socket_state *state;
	enum owner owner;

	if (!run)
		return DENY;
	if (is_in_inner_network(ctx->sk))
		return ALLOW;
	// No process is at hand when a call from the network is refused, so the listener is named now.
	if (!is_loopback(&to->server) && (state = claim_socket(ctx->sk, run_id, run)))
		identify(state, false, &to->server, 0, ctx->protocol | INBOUND);
	if (!to->server_port)
		return ALLOW;
	if (tcp && to->server_port == run->proxy_port)
		return fail_with(EADDRINUSE);
	if (is_unspecified(&to->server))
		to->server = localhost_like(&to->server);
	owner = owner_of(ctx, tcp, to, run->sandbox);
	return owner == NOBODY || owner == SAME_SANDBOX ? ALLOW : fail_with(EADDRINUSE);
}

// Shows a redirected or direct socket the peer that it asked for.
static __always_inline void restore(struct bpf_sock_addr *ctx, struct flow_key *from)
{
	struct conn *conn = ctx->type == SOCK_STREAM ? conn_of(bpf_get_socket_cookie(ctx)) : NULL;
	struct socket_state *state;

	if (conn) {
		from->server = conn->original;
		return;
	}
	state = bpf_sk_storage_get(&sockets, ctx->sk, NULL, 0);
	if (!state || !state->redirected || is_v4(&state->original) != is_v4(&from->server))
		return;
	if (ctx->type == SOCK_DGRAM &&
	    from->server_port != (is_foreign(state) ? state->flow.server_port : service_port(state, RESOLVER_UDP, &from->server)))
		return;
	from->server = state->original;
	from->server_port = state->original_port;
}
