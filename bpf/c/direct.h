// Connections that go straight to their server, on a copy of the agent's answer.
#pragma once

#include "identity.h"
#include "listeners.h"
#include "opening.h"

#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_URG 0x20

// Aims a socket at the real server, if the agent has said that this process may reach it.
static __always_inline bool take_shortcut(struct bpf_sock_addr *ctx, struct socket_state *state, const struct attempt *attempt, struct flow_key *to)
{
	struct shortcut *shortcut = bpf_map_lookup_elem(&shortcuts, &attempt->key);
	struct flow_key relay = { .server = localhost_like(&to->server) };
	struct usage *usage;
	struct grant *grant;

	// The agent resets connections only in the host's namespace.
	if (!shortcut || state->own_loopback || bpf_ktime_get_boot_ns() >= shortcut->until || ctx->sk->bound_dev_if)
		return false;
	grant = bpf_map_lookup_elem(&grants, &shortcut->grant);
	usage = bpf_map_lookup_elem(&usages, &state->run);
	if (!grant || !usage || usage->lends_pages || usage->links >= LINKS_PER_RUN)
		return false;
	// Without an agent, nobody could revoke it.
	relay.server_port = service_port(state, RELAY, &relay.server);
	if (owner_of(ctx, true, &relay, state->sandbox) != AGENT)
		return false;
	state->grant = shortcut->grant;
	state->stream = (struct stream){};
	state->original = to->server;
	state->original_port = to->server_port;
	to->server = grant->server;
	state->flow = *to;
	return true;
}

// The agent resets a connection by its link, so one without a link sends nothing.
static __always_inline void open_link(struct bpf_sock_ops *ops, struct socket_state *state)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &state->run);
	struct grant *grant = bpf_map_lookup_elem(&grants, &state->grant);
	struct link link = { state->grant, state->flow };
	__u64 cookie = bpf_get_socket_cookie(ops);

	if (!usage || !grant || bpf_map_update_elem(&links, &cookie, &link, BPF_NOEXIST)) {
		state->grant = 0;
		return;
	}
	__sync_fetch_and_add(&usage->links, 1);
	__sync_fetch_and_add(&grant->opened, 1);
}

static __always_inline void close_link(struct bpf_sock_ops *ops, struct socket_state *state)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &state->run);
	struct grant *grant = bpf_map_lookup_elem(&grants, &state->grant);
	__u64 cookie = bpf_get_socket_cookie(ops);

	if (bpf_map_delete_elem(&links, &cookie))
		return;
	if (usage)
		__sync_fetch_and_add(&usage->links, -1);
	if (grant)
		__sync_fetch_and_add(&grant->closed, 1);
}

struct segment {
	struct address source, destination;
	__u16 source_port, destination_port;
	__u32 sequence;
	__u32 payload_at;
	__u8 flags;
};

// Options and extension headers could route a packet elsewhere, so one that has any is not read.
static __always_inline bool read_segment(struct __sk_buff *skb, struct segment *segment)
{
	__u32 words[10], header_bytes = 20;
	__u8 *bytes = (__u8 *)words;

	if (bpf_skb_load_bytes(skb, 0, words, sizeof(words)))
		return false;
	if (bytes[0] == 0x45) {
		segment->source = from_v4(words[3]);
		segment->destination = from_v4(words[4]);
	} else if (bytes[0] >> 4 == 6 && bytes[6] == IPPROTO_TCP) {
		segment->source = (struct address){ { words[2], words[3], words[4], words[5] } };
		segment->destination = (struct address){ { words[6], words[7], words[8], words[9] } };
		header_bytes = 40;
	} else {
		return false;
	}
	if (bpf_skb_load_bytes(skb, header_bytes, words, 16))
		return false;
	segment->source_port = bytes[0] << 8 | bytes[1];
	segment->destination_port = bytes[2] << 8 | bytes[3];
	segment->sequence = bpf_ntohl(words[1]);
	segment->payload_at = header_bytes + (bytes[12] >> 4) * 4;
	segment->flags = bytes[13];
	return true;
}

static __always_inline bool is_server_of(const struct socket_state *state, const struct address *address, __u16 port)
{
	const __u32 *a = address->word, *b = state->flow.server.word;

	return port == state->flow.server_port && !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]));
}

// After splice, sendfile or MSG_ZEROCOPY, the sender can change the bytes once they have been read.
static __always_inline bool has_lent_pages(struct __sk_buff *context)
{
	const __u8 zerocopy_or_shared = 0x03;
	struct sk_buff *skb = (void *)context;
	struct skb_shared_info *shared = (void *)BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, end);
	__u8 flags = zerocopy_or_shared;

	return bpf_core_read(&flags, sizeof(flags), &shared->flags) || flags & zerocopy_or_shared;
}

// The agent cannot see this of a relayed connection, and its next one would be reset for it.
static __always_inline void note_lent_pages(struct __sk_buff *skb, struct socket_state *state)
{
	struct segment segment;
	struct usage *usage;

	if (state->stream.stage != STAGE_START || !read_segment(skb, &segment) || segment.payload_at >= skb->len)
		return;
	state->stream.stage = STAGE_OTHER;
	if (has_lent_pages(skb) && (usage = bpf_map_lookup_elem(&usages, &state->run)))
		usage->lends_pages = true;
}

static __always_inline void police(struct __sk_buff *skb, const struct segment *segment, struct stream *s, const struct grant *grant)
{
	__u32 first = segment->sequence, length = skb->len - segment->payload_at, known;

	if (segment->flags & TCP_SYN) {
		first++;
		if (!s->begun)
			s->next = first;
		s->begun = true;
	}
	known = s->next - first;
	if (!length || ((__s32)known >= 0 && known >= length)) // sent again, and unchanged
		return;
	// A server takes an urgent byte out of the stream, and so would read other words.
	if ((__s32)known < 0 || segment->flags & TCP_URG || has_lent_pages(skb)) {
		breach(s);
		return;
	}
	s->next = first + length;
	s->at = segment->payload_at + known;
	s->end = skb->len;
	read_opening(skb, s, grant);
}

// If the ring is full, the next try to send comes here again.
static __always_inline void report_breach(struct __sk_buff *skb, struct attempt *attempt, struct stream *s)
{
	if (s->reported)
		return;
	attempt->key.protocol = IPPROTO_TCP;
	bpf_map_delete_elem(&shortcuts, &attempt->key);
	attempt->key.protocol = BREACH_EVENT;
	attempt->count = bpf_get_socket_cookie(skb);
	s->reported = !bpf_ringbuf_output(&events, attempt, sizeof(*attempt), 0);
}

static __always_inline bool may_send_directly(struct __sk_buff *skb, struct bpf_sock *sk, struct socket_state *state)
{
	struct grant *grant = bpf_map_lookup_elem(&grants, &state->grant);
	struct stream *s = &state->stream;
	struct segment segment;

	if (!read_segment(skb, &segment) || !is_server_of(state, &segment.destination, segment.destination_port))
		return false;
	if (segment.flags & TCP_RST && segment.payload_at == skb->len)
		return true;
	if (!grant || sk->bound_dev_if)
		return false;
	if (s->stage < STAGE_TLS)
		police(skb, &segment, s, grant);
	if (s->stage != STAGE_BREACH)
		return true;
	report_breach(skb, &state->attempt, s);
	return false;
}

static __always_inline bool may_receive_directly(struct __sk_buff *skb, const struct socket_state *state)
{
	struct segment segment;

	return read_segment(skb, &segment) && is_server_of(state, &segment.source, segment.source_port) && bpf_map_lookup_elem(&grants, &state->grant);
}
