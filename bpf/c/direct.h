// Connections that go straight to their server, on a copy of the agent's answer.
#pragma once

#include "identity.h"
#include "conns.h"
#include "listeners.h"
#include "opening.h"
#include "referral.h"

// Says whether IPsec may apply. The egress hook sees a packet only after that has encrypted it.
static __always_inline bool has_ipsec(struct bpf_sock *sk)
{
	const int outbound = 1;
	struct net *network = network_of_socket(sk);

	return bpf_core_field_exists(struct net, xfrm) && BPF_CORE_READ(network, xfrm.policy_count[outbound]);
}

// Aims a socket at the real server, if the agent has said that this process may reach it.
static __always_inline bool take_shortcut(struct bpf_sock_addr *ctx, __u64 run_id, const struct run *run, struct flow_key *to)
{
	struct attempt_key key = { .run = run_id, .address = to->server, .port = to->server_port, .protocol = IPPROTO_TCP };
	struct flow_key relay = { .server = localhost_like(&to->server) };
	struct shortcut *shortcut;
	struct usage *usage;
	struct permit *permit;
	struct ports *ports;
	struct conn *conn;
	__u64 permit_id;

	key.chain_hash = trace_chain(run_id, run->attached, NULL);
	shortcut = bpf_map_lookup_elem(&shortcuts, &key);
	if (!shortcut || bpf_ktime_get_boot_ns() >= shortcut->until || ctx->sk->bound_dev_if)
		return false;
	permit_id = shortcut->permit;
	permit = bpf_map_lookup_elem(&permits, &permit_id);
	usage = bpf_map_lookup_elem(&usages, &run_id);
	if (!permit || !usage || usage->shares_pages || usage->conns >= CONNS_PER_RUN || has_ipsec(ctx->sk))
		return false;
	// Without an agent nobody could revoke it, and the agent resets connections only in the host's namespace.
	ports = ports_of(bpf_get_netns_cookie(ctx), RELAY);
	if (!ports)
		return false;
	relay.server_port = is_v4(&relay.server) ? ports->v4 : ports->v6;
	if (owner_of(ctx, true, &relay, run->sandbox) != AGENT)
		return false;
	conn = take_conn(bpf_get_socket_cookie(ctx), usage, permit);
	if (!conn)
		return false;
	conn->permit = permit_id;
	conn->run = run_id;
	conn->stream = (struct stream){};
	conn->original = to->server;
	to->server = permit->server;
	conn->flow = *to;
	return true;
}

// Sends the next connections like a conn's to the relay.
static __always_inline void end_shortcut(const struct conn *conn)
{
	struct permit *permit = bpf_map_lookup_elem(&permits, &conn->permit);

	if (permit)
		bpf_map_delete_elem(&shortcuts, &permit->key);
}

// Keeps a run on the relay once it has begun a connection with shared pages. Those are slow on the direct path.
static __always_inline void note_shared_pages(struct __sk_buff *skb, struct socket_state *state)
{
	struct segment segment;
	struct usage *usage;

	if (state->has_sent || !read_segment(skb, &segment) || segment.payload_at >= skb->len)
		return;
	state->has_sent = true;
	if (has_shared_pages(skb) && (usage = bpf_map_lookup_elem(&usages, &state->run)))
		usage->shares_pages = true;
}

// Keeps bytes that decide nothing yet, for the agent to read if the connection is referred later.
static __always_inline bool keep_prefix(struct __sk_buff *skb, struct conn *conn, __u32 at)
{
	__u64 kept = conn->stream.next - conn->stream.start, fresh = skb->len - at;

	barrier_var(kept);
	if (kept >= PREFIX_BYTES || kept + fresh > PREFIX_BYTES)
		return false;
	return load_bytes(skb, at, &conn->prefix[kept], fresh, PREFIX_BYTES);
}

// Reads a packet's new bytes, and moves the stream to its next stage.
static __always_inline void read_first_bytes(struct __sk_buff *skb, const struct segment *segment, struct conn *conn, const struct permit *permit)
{
	__u32 first = segment->sequence, length = skb->len - segment->payload_at, at;
	struct stream *s = &conn->stream;

	if (segment->flags & TCP_SYN) {
		first++;
		if (!s->begun)
			s->start = s->next = s->acknowledged = first;
		s->begun = true;
	}
	if (!length || !is_after(first + length, s->next)) // sent again, and unchanged
		return;
	if (is_after(first, s->next) || segment->flags & TCP_URG || has_shared_pages(skb)) {
		refer(s);
		return;
	}
	at = segment->payload_at + (s->next - first);
	s->at = at;
	s->end = skb->len;
	read_opening(skb, s, permit);
	if (s->stage < STAGE_TLS && !keep_prefix(skb, conn, at))
		refer(s);
	if (s->stage != STAGE_REFERRED)
		s->next = first + length;
}

// A conn is open only for the connect that was aimed at its permit's server. The packet's own
// addresses do not count: by now, NAT may have changed them, as it would for the relay.
static __always_inline bool may_send_directly(struct __sk_buff *skb, struct conn *conn, __u64 cookie)
{
	struct stream *s = &conn->stream;
	struct bpf_sock *sk = skb->sk;
	struct segment segment;
	struct permit *permit;

	if (!read_segment(skb, &segment))
		return false;
	if (segment.flags & TCP_RST && segment.payload_at == skb->len)
		return true;
	if (!is_in_phase(conn, cookie, CONN_OPEN) || !sk || sk->bound_dev_if)
		return false;
	permit = bpf_map_lookup_elem(&permits, &conn->permit);
	if (!permit)
		return false;
	if (s->stage < STAGE_TLS) {
		read_first_bytes(skb, &segment, conn, permit);
		if (s->stage == STAGE_REFERRED)
			end_shortcut(conn);
	}
	return s->stage != STAGE_REFERRED || may_send_referred(skb, conn, cookie, &segment);
}

static __always_inline bool may_receive_directly(struct __sk_buff *skb, struct conn *conn, __u64 cookie)
{
	if (!is_in_phase(conn, cookie, CONN_OPEN) || !bpf_map_lookup_elem(&permits, &conn->permit))
		return false;
	if (conn->stream.stage == STAGE_REFERRED)
		note_acknowledged(skb, conn);
	return true;
}
