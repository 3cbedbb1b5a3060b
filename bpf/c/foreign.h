// Serves an attached workload in a network namespace that is not the host's, such as a container's.
// The agent may not have heard of that namespace yet, so nothing here needs a listener of its to be there.
#pragma once

#include "listeners.h"
#include "peers.h"
#include "segment.h"

// Docker's resolver listens here in each container, on a port of its choice, and would pass on any name.
#define DOCKER_RESOLVER 0x7f00000b

static __always_inline bool is_dockers_resolver(const struct address *a)
{
	return is_v4(a) && a->word[3] == bpf_htonl(DOCKER_RESOLVER);
}

// Returns the inode of a socket's namespace, or zero if that is the host's.
static __always_inline __u32 foreign_network_of(struct bpf_sock *sk)
{
	struct net *network = network_of_socket(sk);

	return is_hosts(network) ? 0 : BPF_CORE_READ(network, ns.inum);
}

static __always_inline bool is_foreign(const struct socket_state *state)
{
	return for_attached && state->foreign_network;
}

// Whether an address is one of a socket's own namespace.
static __noinline bool is_own_address(struct bpf_sock *sk, const struct address *address)
{
	return is_loopback(address) || find_address((__u64)network_of_socket(sk), address, WHOLE_ADDRESS);
}

static __always_inline struct address source_of(const struct bpf_sock *sk, bool v4)
{
	struct address v6 = { { sk->src_ip6[0], sk->src_ip6[1], sk->src_ip6[2], sk->src_ip6[3] } };

	barrier(); // the verifier allows no load from a place that depends on a branch
	return v4 ? from_v4(sk->src_ip4) : v6;
}

static __noinline bool may_send_to_peer(struct bpf_sock *sk, const struct socket_state *state, const struct address *to)
{
	return is_peer(network_of_socket(sk), state->sandbox, to);
}

// Says whether a TCP socket may connect with no rule: within its namespace, or to a peer.
static __always_inline bool may_connect_freely(struct bpf_sock *sk, struct socket_state *state, const struct address *to)
{
	if (is_unspecified(to) || is_own_address(sk, to))
		return true;
	state->to_peer = may_send_to_peer(sk, state, to);
	return state->to_peer;
}

// Returns the port, or zero. The kernel itself would choose one only after the connect hook.
static __noinline __u16 bind_to_free_port(struct bpf_sock_addr *ctx)
{
	const int first = 32768, count = 28232, tries = 16; // the kernel's default range
	struct {
		__u16 family, port;
		__u8 any_address[24];
	} address = { .family = ctx->family };

#pragma nounroll
	for (int i = 0; i < tries; i++) {
		__u16 port = first + bpf_get_prandom_u32() % count;

		address.port = bpf_htons(port);
		if (!bpf_bind(ctx, (void *)&address, sizeof(address)))
			return port;
	}
	return 0;
}

// Aims a UDP socket that asks for a name at itself. Egress copies each query to the agent, ingress drops it,
// and the agent answers from the same address. Any other way to lose the query would give its sender an error.
static __always_inline int aim_at_itself(struct bpf_sock_addr *ctx, struct socket_state *state, struct flow_key *to, bool sending)
{
	struct bpf_sock *sk = ctx->sk;
	__u16 port = sk->src_port;

	if (!port && !sending)
		port = bind_to_free_port(ctx);
	if (!port)
		return fail_with(EAGAIN);
	state->original = to->server;
	state->original_port = to->server_port;
	state->redirected = true;
	state->flow.server_port = to->server_port = port;
	to->server = source_of(sk, is_v4(&state->original));
	if (is_unspecified(&to->server))
		to->server = localhost_like(&state->original);
	return ALLOW;
}

static __always_inline bool is_aimed_at_itself(const struct socket_state *state, const struct flow_key *flow)
{
	return is_foreign(state) && state->redirected && flow->client_port == flow->server_port;
}

// Tells the agent's answer from the query, by the bit that DNS has for that.
static __always_inline bool is_answer(struct __sk_buff *skb, __u32 payload_at)
{
	const int flags_at = 2, answer_flag = 0x80;
	__u8 flags = 0;

	bpf_skb_load_bytes(skb, payload_at + flags_at, &flags, sizeof(flags));
	return flags & answer_flag;
}

// Sends the agent a copy of a query. Without room in the ring it is lost, and the resolver asks again.
static __noinline void copy_query(struct __sk_buff *skb, const struct socket_state *state, const struct flow_key *flow, __u32 payload_at)
{
	struct query_event *event = bpf_ringbuf_reserve(&socket_events, sizeof(*event), 0);

	if (!event)
		return;
	event->socket.change = SOCKET_QUERY;
	event->socket.flow = *flow;
	event->socket.network = state->foreign_network;
	event->run = state->run;
	event->cgroup = cgroup_of(current_task());
	event->server = state->original;
	event->length = skb->len - payload_at;
	if (load_bytes(skb, payload_at, event->bytes, event->length, sizeof(event->bytes)))
		bpf_ringbuf_submit(event, 0);
	else
		bpf_ringbuf_discard(event, 0);
}
