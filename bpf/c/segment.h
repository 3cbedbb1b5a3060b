// Reads TCP segments, and tells the agent what happens to a socket.
#pragma once

#include "maps.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10
#define TCP_URG 0x20

struct segment {
	__u32 sequence, acknowledged;
	__u32 header_at, payload_at;
	__u8 flags;
};

// Says whether one sequence number comes after another.
static __always_inline bool is_after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}

// IP options and extension headers could route a packet elsewhere, so one that has any is not read.
static __always_inline bool read_segment(struct __sk_buff *skb, struct segment *segment)
{
	const __u8 *bytes = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
	const __u32 *words;

	if (bytes + 40 > end)
		return false;
	if (bytes[0] == 0x45 && bytes[9] == IPPROTO_TCP)
		segment->header_at = 20;
	else if (bytes[0] >> 4 == 6 && bytes[6] == IPPROTO_TCP)
		segment->header_at = 40;
	else
		return false;
	bytes += segment->header_at;
	words = (void *)bytes;
	if (bytes + 16 > end)
		return false;
	segment->sequence = bpf_ntohl(words[1]);
	segment->acknowledged = bpf_ntohl(words[2]);
	segment->payload_at = segment->header_at + (bytes[12] >> 4) * 4;
	segment->flags = bytes[13];
	return true;
}

// Says whether the payload came by splice, sendfile or MSG_ZEROCOPY. Its sender can then change it after it has been read.
static __always_inline bool has_shared_pages(struct __sk_buff *context)
{
	const __u8 zerocopy_or_shared = 0x03;
	struct sk_buff *skb = (void *)context;
	struct skb_shared_info *shared = (void *)BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, end);
	__u8 flags = zerocopy_or_shared;

	return bpf_core_read(&flags, sizeof(flags), &shared->flags) || flags & zerocopy_or_shared;
}

// Copies from one to limit bytes of a packet. Older verifiers need the length in this form to see that it is not zero.
static __always_inline bool load_bytes(struct __sk_buff *skb, __u32 at, void *to, __u64 length, __u64 limit)
{
	__u64 last = length - 1;

	barrier_var(last);
	return last < limit && !bpf_skb_load_bytes(skb, at, to, last + 1);
}

// Copies the TCP header of an outgoing packet, whatever options the IP header has.
static __always_inline void copy_tcp_header(struct __sk_buff *context, struct socket_event *event)
{
	struct sk_buff *skb = (void *)context;
	__u32 at = BPF_CORE_READ(skb, transport_header) - BPF_CORE_READ(skb, network_header);
	__u64 length = context->len - at;

	if (length > sizeof(event->header))
		length = sizeof(event->header);
	load_bytes(context, at, event->header, length, sizeof(event->header));
}

// Sends an event that has no packet.
static __always_inline void tell_agent(enum socket_change change, const struct flow_key *flow, __u32 network, __u64 permit, __u32 error)
{
	struct socket_event *event = bpf_ringbuf_reserve(&socket_events, sizeof(*event), 0);

	if (!event)
		return;
	*event = (struct socket_event){ .change = change, .error = error, .permit = permit, .network = network };
	event->flow = *flow;
	bpf_ringbuf_submit(event, 0);
}
