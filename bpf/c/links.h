// Which socket holds which link. They are in an array, because to allocate and free
// one for each connection costs more than all the checks on it.
#pragma once

#include "maps.h"

static __always_inline struct link *place_of(__u64 cookie, int choice)
{
	__u32 index = cookie % LINK_ROWS * LINK_PLACES + choice;

	return bpf_map_lookup_elem(&links, &index);
}

static __always_inline __u64 held_by(__u64 cookie, enum phase phase)
{
	return cookie << PHASE_BITS | phase;
}

// Only a closed link changes hands, so any other stays its socket's while a hook works on it.
static __always_inline bool is_in_phase(const struct link *link, __u64 cookie, enum phase phase)
{
	return *(volatile __u64 *)&link->holder == held_by(cookie, phase);
}

static __always_inline struct link *link_of(__u64 cookie)
{
#pragma unroll
	for (int choice = 0; choice < LINK_PLACES; choice++) {
		struct link *link = place_of(cookie, choice);

		if (link && link->holder >> PHASE_BITS == cookie)
			return cookie ? link : NULL;
	}
	return NULL;
}

static __always_inline struct link *take_link(__u64 cookie, struct usage *usage, struct grant *grant)
{
#pragma unroll
	for (int choice = 0; choice < LINK_PLACES; choice++) {
		struct link *link = place_of(cookie, choice);
		__u64 closed;

		if (!link)
			break;
		closed = held_by(link->holder >> PHASE_BITS, LINK_CLOSED);
		if (__sync_bool_compare_and_swap(&link->holder, closed, held_by(cookie, LINK_AIMED))) {
			__sync_fetch_and_add(&usage->links, 1);
			__sync_fetch_and_add(&grant->opened, 1);
			return link;
		}
	}
	return NULL;
}

// Atomic, so that the agent finds the link whole once its phase says so.
static __always_inline void enter_phase(struct link *link, __u64 cookie, enum phase phase)
{
	__sync_lock_test_and_set(&link->holder, held_by(cookie, phase));
}

// The link keeps its flow, for the reset that a socket may send after it has closed.
static __always_inline void close_link(struct link *link, __u64 cookie)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &link->run);
	struct grant *grant = bpf_map_lookup_elem(&grants, &link->grant);

	link->run = 0;
	enter_phase(link, cookie, LINK_CLOSED);
	if (usage)
		__sync_fetch_and_add(&usage->links, -1);
	if (grant)
		__sync_fetch_and_add(&grant->closed, 1);
}

// For a socket that is released or aimed anew. If its connect failed before the first packet, it still holds a link.
static __always_inline struct link *close_unused_link(__u64 cookie)
{
	struct link *link = link_of(cookie);

	if (link && is_in_phase(link, cookie, LINK_AIMED))
		close_link(link, cookie);
	return link;
}

static __always_inline void forget_link(__u64 cookie)
{
	struct link *link = close_unused_link(cookie);

	if (link)
		__sync_val_compare_and_swap(&link->holder, held_by(cookie, LINK_CLOSED), 0);
}
