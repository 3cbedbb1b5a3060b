// Follows the first bytes of a direct connection, until they can no longer name
// another host. It refers to the agent all that the guard there might refuse, and what it cannot read.
#pragma once

#include "maps.h"

#define MAX_LINE_BYTES 4096
#define MAX_EXTENSIONS 64

#define ALERT_RECORD 0x15
#define HANDSHAKE_RECORD 0x16
#define CLIENT_HELLO 1

struct reading {
	struct __sk_buff *skb;
	struct stream *stream;
	const struct permit *permit;
};

// Past the end of the packet this gives zero, and the stream is referred.
static __always_inline __u32 take_byte(struct reading *r)
{
	struct stream *s = r->stream;
	__u8 byte = 0;

	if (s->at >= s->end || bpf_skb_load_bytes(r->skb, s->at, &byte, 1))
		s->stage = STAGE_REFERRED;
	s->at++;
	return byte;
}

static __always_inline __u32 take_short(struct reading *r)
{
	__u32 high = take_byte(r);

	return high << 8 | take_byte(r);
}

static __always_inline long refer(struct stream *s)
{
	s->stage = STAGE_REFERRED;
	return 1;
}

static long compare_letter(__u32 index, struct reading *r)
{
	__u32 letter = take_byte(r);
	__u64 at = index;

	if (letter >= 'A' && letter <= 'Z')
		letter |= 0x20;
	barrier_var(at);
	return at < NAME_BYTES && letter == r->permit->name.text[at] ? 0 : refer(r->stream);
}

// Every extension is read, because servers disagree on which of two names counts.
static long read_extension(__u32 index, struct reading *r)
{
	const __u32 server_name = 0, host_name = 0;
	struct stream *s = r->stream;
	__u32 kind, length, letters = r->permit->name_length;

	if (s->at >= s->end || s->stage == STAGE_REFERRED)
		return 1;
	kind = take_short(r);
	length = take_short(r);
	if (kind != server_name) {
		s->at += length;
		return 0;
	}
	if (length != letters + 5 || take_short(r) != letters + 3 || take_byte(r) != host_name || take_short(r) != letters)
		return refer(s);
	bpf_loop(letters & (NAME_BYTES - 1), compare_letter, r, 0);
	return 0;
}

// The hello must be all of one record, and that must be whole in this packet.
static __always_inline void read_hello(struct reading *r, __u32 record)
{
	const __u32 version_and_random = 2 + 32;
	struct stream *s = r->stream;
	__u32 major = take_byte(r), length;

	if (major >= 0x10 && s->stage != STAGE_REFERRED) { // some other protocol's length field
		s->stage = STAGE_OTHER;
		return;
	}
	s->at++;
	length = take_short(r);
	if (record != HANDSHAKE_RECORD || s->at + length > s->end) {
		refer(s);
		return;
	}
	s->end = s->at + length;
	if (take_short(r) != CLIENT_HELLO << 8 || take_short(r) + 4 != length)
		refer(s);
	s->at += version_and_random;
	length = take_byte(r); // the session id
	s->at += length;
	length = take_short(r); // the cipher suites
	s->at += length;
	length = take_byte(r); // the compression methods
	s->at += length;
	if (s->at != s->end) {
		length = take_short(r);
		if (s->at + length != s->end)
			refer(s);
		bpf_loop(MAX_EXTENSIONS, read_extension, r, 0);
	}
	s->stage = s->at == s->end && s->stage != STAGE_REFERRED ? STAGE_TLS : STAGE_REFERRED;
}

// Postgres asks in the clear whether it may go on with TLS, and then starts anew.
static __always_inline void read_postgres_request(struct reading *r)
{
	static const __u8 request[] = { 0, 0, 8, 0x04, 0xd2, 0x16 };
	struct stream *s = r->stream;

#pragma unroll
	for (int i = 0; i < sizeof(request); i++) {
		if (take_byte(r) != request[i]) {
			if (s->stage != STAGE_REFERRED)
				s->stage = STAGE_OTHER;
			return;
		}
	}
	if (++s->at != s->end)
		refer(s);
}

static __always_inline bool is_token(__u32 c)
{
	const __u64 low = 0x03ff6cfa00000000, high = 0x57ffffffc7fffffe; // RFC 9110's tchar, as bits

	return c < 128 && (c < 64 ? low : high) >> (c & 63) & 1;
}

// A first line that starts with a word, and later has "http" after a blank, may be a request.
static long read_line_byte(__u32 index, struct reading *r)
{
	const __u64 blank_http = 0x2068747470;
	struct stream *s = r->stream;
	bool blank;
	__u32 c;

	if (s->at >= s->end || s->stage >= STAGE_TLS)
		return 1;
	c = take_byte(r);
	blank = c == ' ' || (c >= '\t' && c <= '\r');
	s->recent = (s->recent << 8 | (blank ? ' ' : c | 0x20)) & 0xffffffffff;
	if (s->stage == STAGE_REFERRED || (s->stage == STAGE_BLANKS && blank))
		return 0;
	if (c == '\n')
		s->stage = STAGE_OTHER;
	else if (s->stage == STAGE_LINE)
		s->stage = s->recent == blank_http ? STAGE_REFERRED : STAGE_LINE;
	else
		s->stage = blank ? STAGE_LINE : is_token(c) ? STAGE_WORD : STAGE_OTHER;
	return 0;
}

// Reads a packet's new bytes, from stream->at to stream->end.
static __always_inline void read_opening(struct __sk_buff *skb, struct stream *s, const struct permit *permit)
{
	struct reading r = { skb, s, permit };

	if (s->stage == STAGE_START) {
		__u32 first = take_byte(&r);

		if (first == ALERT_RECORD || first == HANDSHAKE_RECORD) {
			read_hello(&r, first);
			return;
		}
		if (!first) {
			read_postgres_request(&r);
			return;
		}
		s->at--;
		s->stage = STAGE_BLANKS;
	}
	bpf_loop(MAX_LINE_BYTES, read_line_byte, &r, 0);
}
