// Direct connections whose bytes the hook cannot judge. It refers them to the agent: each packet is
// dropped and copied to the agent, and passes when TCP sends it again after the agent has cleared it.
#pragma once

#include "segment.h"

// One packet may hold 512 KiB.
#define MAX_CHUNKS 256

struct referral {
	struct __sk_buff *skb;
	struct conn *conn;
	__u64 cookie;
	__u32 at; // the packet's next byte for the agent
	__u32 flags;
};

// Half of the ring is kept for connects, which may be other runs'. Without room, TCP tries again later.
static __always_inline struct bytes_event *begin_bytes_event(const struct referral *r)
{
	struct bytes_event *event;

	if (bpf_ringbuf_query(&socket_events, BPF_RB_AVAIL_DATA) > SOCKET_EVENT_BYTES / 2)
		return NULL;
	event = bpf_ringbuf_reserve(&socket_events, sizeof(*event), 0);
	if (!event)
		return NULL;
	event->socket.change = SOCKET_REFERRED;
	event->socket.permit = r->conn->permit;
	event->socket.flow = r->conn->flow;
	event->socket.network = 0;
	event->stream = (struct stream_key){ .cookie = r->cookie, .start = r->conn->stream.start };
	event->acknowledged = r->conn->stream.acknowledged;
	event->flags = r->flags;
	event->length = 0;
	return event;
}

static __always_inline void describe_sender(struct __sk_buff *skb, struct bytes_event *event)
{
	struct bpf_sock *sk = skb->sk;
	struct bpf_tcp_sock *tcp = sk ? bpf_tcp_sock(sk) : NULL;

	copy_tcp_header(skb, &event->socket);
	event->oldest_unacknowledged = tcp ? tcp->snd_una : 0;
	event->segment_bytes = tcp ? tcp->mss_cache : 0;
}

// Copies the packet's next bytes to the agent. The last event of a packet may have none.
static long copy_chunk(__u32 index, struct referral *r)
{
	struct bytes_event *event = begin_bytes_event(r);
	__u64 length = r->skb->len - r->at;
	bool is_last = length <= CHUNK_BYTES;

	if (!event)
		return 1;
	if (!is_last)
		length = CHUNK_BYTES;
	if (load_bytes(r->skb, r->at, event->bytes, length, CHUNK_BYTES))
		event->length = length;
	else if (length)
		event->flags |= BYTES_UNREADABLE;
	if (!is_last)
		event->flags &= ~BYTES_END;
	describe_sender(r->skb, event);
	r->at += length;
	r->conn->stream.next += length + (event->flags & BYTES_END ? 1 : 0);
	bpf_ringbuf_submit(event, 0);
	return is_last;
}

// Copies what the hook had passed before it referred the connection.
static __always_inline bool copy_prefix(const struct referral *r)
{
	struct stream *s = &r->conn->stream;
	struct bytes_event *event = begin_bytes_event(r);

	if (!event)
		return false;
	event->flags = BYTES_FIRST;
	event->length = s->next - s->start;
	__builtin_memcpy(event->bytes, r->conn->prefix, PREFIX_BYTES);
	describe_sender(r->skb, event);
	bpf_ringbuf_submit(event, 0);
	s->reported = true;
	return true;
}

static __noinline bool may_send_referred(struct __sk_buff *skb, struct conn *conn, __u64 cookie, const struct segment *segment)
{
	struct stream *s = &conn->stream;
	struct stream_key key = { .cookie = cookie, .start = s->start };
	struct clearance *found = bpf_map_lookup_elem(&clearances, &key), cleared = { .until = s->start };
	struct referral r = { .skb = skb, .conn = conn, .cookie = cookie, .at = skb->len };
	__u32 first = segment->sequence + (segment->flags & TCP_SYN ? 1 : 0);
	__u32 end = first + skb->len - segment->payload_at + (segment->flags & TCP_FIN ? 1 : 0);

	if (found)
		cleared = *found;
	if (cleared.is_final && !is_after(cleared.until, s->acknowledged)) {
		s->stage = STAGE_OTHER;
		return true;
	}
	if (cleared.is_final && is_after(end, cleared.until))
		end = cleared.until;
	if (!is_after(end, first))
		return true;
	// Bytes that can still change pass only as a duplicate, once the server has the agent's copy of them.
	if (has_shared_pages(skb) && is_after(end, s->acknowledged))
		r.flags |= BYTES_SHARED;
	// A server takes an urgent byte out of the stream, and so would read other words than the agent.
	if (segment->flags & TCP_URG || is_after(first, s->next))
		r.flags |= BYTES_UNREADABLE;
	if (!r.flags && !is_after(end, cleared.until))
		return true;

	if (!s->reported && !copy_prefix(&r))
		return false;
	if (is_after(end, s->next) && !(r.flags & BYTES_UNREADABLE)) {
		r.at = segment->payload_at + (s->next - first);
		r.flags |= segment->flags & TCP_FIN ? BYTES_END : 0;
	} else if (!r.flags) {
		return false; // the agent has these bytes, and has not answered yet
	}
	s->awaits_server = r.flags & BYTES_SHARED;
	bpf_loop(MAX_CHUNKS, copy_chunk, &r, 0);
	return false;
}

// Notes how much the server has received. The socket itself ignores that for bytes that only the agent has sent.
static __always_inline void note_acknowledged(struct __sk_buff *skb, struct conn *conn)
{
	struct stream *s = &conn->stream;
	struct segment segment;

	if (!read_segment(skb, &segment) || !(segment.flags & TCP_ACK) || !is_after(segment.acknowledged, s->acknowledged))
		return;
	s->acknowledged = segment.acknowledged;
	if (s->awaits_server && !is_after(s->next, s->acknowledged + 1)) { // but for a FIN, it has all
		s->awaits_server = false;
		tell_agent(SOCKET_ACKNOWLEDGED, &conn->flow, 0, conn->permit, 0);
	}
}
