// Whose socket is behind an address on this host.
#pragma once

#include "identity.h"

#define DENY 0
#define ALLOW 1

#define DNS_PORT 53

static __always_inline int fail_with(int errno)
{
	bpf_set_retval(-errno);
	return DENY;
}

static __always_inline __u16 service_port(const struct socket_state *state, enum service service, const struct address *family)
{
	struct ports *ports = ports_of(state->network, service);

	if (!ports)
		return 0;
	return is_v4(family) ? ports->v4 : ports->v6;
}

// All runs share the agent's listeners, so none may call faster than it drains them.
static __always_inline bool may_call_agent(__u64 run)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &run);
	__u64 period = bpf_ktime_get_ns() >> PERIOD_BITS;

	if (!usage)
		return false;
	if (usage->period != period) {
		usage->period = period;
		usage->calls = 0;
	}
	if (__sync_fetch_and_add(&usage->calls, 1) < CALLS_PER_PERIOD)
		return true;
	__sync_fetch_and_add(&usage->throttled, 1);
	return false;
}

static __always_inline struct socket_state *claim_socket(struct bpf_sock *sk, __u64 run_id, const struct run *run)
{
	struct socket_state *state = bpf_sk_storage_get(&sockets, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);

	if (state) {
		state->sandbox = run->sandbox;
		state->run = run_id;
	}
	return state;
}

enum owner { NOBODY, STRANGER, SAME_SANDBOX, AGENT };

// For a socket with no state: a TCP listener, or one from before its cgroup was attached.
static __always_inline bool was_made_in(struct bpf_sock *sk, __u64 sandbox)
{
	__u64 id = run_in(cgroup_of_socket(sk));
	struct run *run = bpf_map_lookup_elem(&runs, &id);

	return run && run->sandbox == sandbox;
}

// Says whose socket would get a packet. Only the server of the flow must be set.
// Inlined, it would add to the 512 bytes of stack that its caller shares with trace_chain.
static __noinline enum owner owner_of(void *ctx, bool tcp, const struct flow_key *flow, __u64 sandbox)
{
	struct bpf_sock_tuple tuple = {};
	struct socket_state *state;
	enum owner owner = STRANGER;
	struct bpf_sock *sk;

	if (is_v4(&flow->server)) {
		tuple.ipv4.saddr = flow->client.word[3];
		tuple.ipv4.daddr = flow->server.word[3];
		tuple.ipv4.sport = bpf_htons(flow->client_port);
		tuple.ipv4.dport = bpf_htons(flow->server_port);
		sk = tcp ? bpf_sk_lookup_tcp(ctx, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0) :
			   bpf_sk_lookup_udp(ctx, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	} else {
		__builtin_memcpy(tuple.ipv6.saddr, &flow->client, sizeof(flow->client));
		__builtin_memcpy(tuple.ipv6.daddr, &flow->server, sizeof(flow->server));
		tuple.ipv6.sport = bpf_htons(flow->client_port);
		tuple.ipv6.dport = bpf_htons(flow->server_port);
		sk = tcp ? bpf_sk_lookup_tcp(ctx, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0) :
			   bpf_sk_lookup_udp(ctx, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
	}
	if (!sk)
		return NOBODY;
	state = bpf_sk_storage_get(&sockets, sk, NULL, 0);
	if (state && state->of_agent)
		owner = AGENT;
	else if (state ? state->sandbox == sandbox : was_made_in(sk, sandbox))
		owner = SAME_SANDBOX;
	bpf_sk_release(sk);
	return owner;
}
