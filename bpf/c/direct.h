// Connections that go straight to their server, on a copy of the agent's answer.
#pragma once

#include "identity.h"
#include "links.h"
#include "listeners.h"
#include "opening.h"

#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_URG 0x20

// Aims a socket at the real server, if the agent has said that this process may reach it.
static __always_inline bool take_shortcut(struct bpf_sock_addr *ctx, __u64 run_id, const struct run *run, struct flow_key *to)
{
	struct attempt_key key = { .run = run_id, .address = to->server, .port = to->server_port, .protocol = IPPROTO_TCP };
	struct flow_key relay = { .server = localhost_like(&to->server) };
	struct shortcut *shortcut;
	struct usage *usage;
	struct grant *grant;
	struct ports *ports;
	struct link *link;
	__u64 grant_id;

	key.chain_hash = trace_chain(run_id, run->attached, NULL);
	shortcut = bpf_map_lookup_elem(&shortcuts, &key);
	if (!shortcut || bpf_ktime_get_boot_ns() >= shortcut->until || ctx->sk->bound_dev_if)
		return false;
	grant_id = shortcut->grant;
	grant = bpf_map_lookup_elem(&grants, &grant_id);
	usage = bpf_map_lookup_elem(&usages, &run_id);
	if (!grant || !usage || usage->lends_pages || usage->links >= LINKS_PER_RUN)
		return false;
	// Without an agent nobody could revoke it, and the agent resets connections only in the host's namespace.
	ports = ports_of(bpf_get_netns_cookie(ctx), RELAY);
	if (!ports || ports->foreign)
		return false;
	relay.server_port = is_v4(&relay.server) ? ports->v4 : ports->v6;
	if (owner_of(ctx, true, &relay, run->sandbox) != AGENT)
		return false;
	link = take_link(bpf_get_socket_cookie(ctx), usage, grant);
	if (!link)
		return false;
	link->grant = grant_id;
	link->run = run_id;
	link->stream = (struct stream){};
	link->original = to->server;
	to->server = grant->server;
	link->flow = *to;
	return true;
}

// The relay can try the name's other addresses, and can read what the kernel cannot.
static __always_inline void end_shortcut(const struct link *link)
{
	struct grant *grant = bpf_map_lookup_elem(&grants, &link->grant);

	if (grant)
		bpf_map_delete_elem(&shortcuts, &grant->attempt.key);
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
	const __u8 *bytes = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
	const __u32 *words = (void *)bytes;
	__u32 header_bytes;

	if (bytes + 40 > end)
		return false;
	if (bytes[0] == 0x45) {
		segment->source = from_v4(words[3]);
		segment->destination = from_v4(words[4]);
		header_bytes = 20;
	} else if (bytes[0] >> 4 == 6 && bytes[6] == IPPROTO_TCP) {
		segment->source = (struct address){ { words[2], words[3], words[4], words[5] } };
		segment->destination = (struct address){ { words[6], words[7], words[8], words[9] } };
		header_bytes = 40;
	} else {
		return false;
	}
	bytes += header_bytes;
	words = (void *)bytes;
	if (bytes + 16 > end)
		return false;
	segment->source_port = bytes[0] << 8 | bytes[1];
	segment->destination_port = bytes[2] << 8 | bytes[3];
	segment->sequence = bpf_ntohl(words[1]);
	segment->payload_at = header_bytes + (bytes[12] >> 4) * 4;
	segment->flags = bytes[13];
	return true;
}

static __always_inline bool is_server_of(const struct link *link, const struct address *address, __u16 port)
{
	const __u32 *a = address->word, *b = link->flow.server.word;

	return port == link->flow.server_port && !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]));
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

	if (state->has_sent || !read_segment(skb, &segment) || segment.payload_at >= skb->len)
		return;
	state->has_sent = true;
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
static __always_inline void report_breach(struct link *link, __u64 cookie, const struct grant *grant)
{
	struct attempt *event;

	if (link->stream.reported)
		return;
	end_shortcut(link);
	event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
	if (!event)
		return;
	*event = grant->attempt;
	event->key.protocol = BREACH_EVENT;
	event->count = cookie;
	bpf_ringbuf_submit(event, 0);
	link->stream.reported = true;
}

static __always_inline bool may_send_directly(struct __sk_buff *skb, struct link *link, __u64 cookie)
{
	struct stream *s = &link->stream;
	struct bpf_sock *sk = skb->sk;
	struct segment segment;
	struct grant *grant;

	if (!read_segment(skb, &segment) || !is_server_of(link, &segment.destination, segment.destination_port))
		return false;
	if (segment.flags & TCP_RST && segment.payload_at == skb->len)
		return true;
	if (!is_in_phase(link, cookie, LINK_OPEN) || !sk || sk->bound_dev_if)
		return false;
	grant = bpf_map_lookup_elem(&grants, &link->grant);
	if (!grant)
		return false;
	if (s->stage < STAGE_TLS)
		police(skb, &segment, s, grant);
	if (s->stage != STAGE_BREACH)
		return true;
	report_breach(link, cookie, grant);
	return false;
}

static __always_inline bool may_receive_directly(struct __sk_buff *skb, const struct link *link, __u64 cookie)
{
	struct segment segment;

	return is_in_phase(link, cookie, LINK_OPEN) && read_segment(skb, &segment) &&
	       is_server_of(link, &segment.source, segment.source_port) && bpf_map_lookup_elem(&grants, &link->grant);
}
