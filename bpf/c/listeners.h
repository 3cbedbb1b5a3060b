// Addresses, and whose socket is behind one on this host.
#pragma once

#include "identity.h"

#define DENY 0
#define ALLOW 1

#define DNS_PORT 53

static __always_inline struct address from_v4(__u32 v4)
{
	return (struct address){ { 0, 0, bpf_htonl(0xffff), v4 } };
}

static __always_inline bool is_v4(const struct address *a)
{
	return !(a->word[0] | a->word[1]) && a->word[2] == bpf_htonl(0xffff);
}

static __always_inline bool is_unspecified(const struct address *a)
{
	return !a->word[3] && (is_v4(a) || !(a->word[0] | a->word[1] | a->word[2]));
}

// 127.0.0.1 or ::1.
static __always_inline bool is_localhost(const struct address *a)
{
	if (is_v4(a))
		return a->word[3] == bpf_htonl(INADDR_LOOPBACK);
	return !(a->word[0] | a->word[1] | a->word[2]) && a->word[3] == bpf_htonl(1);
}

static __always_inline bool is_loopback(const struct address *a)
{
	return is_localhost(a) || (is_v4(a) && bpf_ntohl(a->word[3]) >> 24 == IN_LOOPBACKNET);
}

static __always_inline struct address localhost_like(const struct address *a)
{
	return is_v4(a) ? from_v4(bpf_htonl(INADDR_LOOPBACK)) : (struct address){ { 0, 0, 0, bpf_htonl(1) } };
}

static __always_inline struct ports *ports_of(__u64 network, enum service service)
{
	struct service_key key = { network, service };

	return bpf_map_lookup_elem(&services, &key);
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
	struct sock *inner = NULL;
	struct run *run;
	__u64 id;

	bpf_probe_read_kernel(&inner, sizeof(inner), &sk); // the verifier allows no offset on sk itself
	id = run_above(BPF_CORE_READ(inner, sk_cgrp_data.cgroup));
	run = bpf_map_lookup_elem(&runs, &id);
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
