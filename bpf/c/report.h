// Counts denials, and tells the agent of new ones.
#pragma once

#include "maps.h"

// The first of a kind gets a counter and an event; repeats only add to the
// counter. Past the run's share of counters each is an event with a count of
// one, and if the ring is full as well, only a number.
static __always_inline void report(__u64 run, struct attempt *attempt)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &run);
	struct attempt *counter;
	bool first = false;

	if (!usage)
		return;
	counter = bpf_map_lookup_elem(&denials, &attempt->key);
	if (!counter && usage->counters < COUNTERS_PER_RUN) {
		first = !bpf_map_update_elem(&denials, &attempt->key, attempt, BPF_NOEXIST);
		counter = bpf_map_lookup_elem(&denials, &attempt->key);
	}
	if (counter) {
		__sync_fetch_and_add(&counter->count, 1);
		if (first) {
			__sync_fetch_and_add(&usage->counters, 1);
			bpf_ringbuf_output(&events, attempt, sizeof(*attempt), 0);
		}
		return;
	}
	// Half of the ring is kept for first sightings, which may be other runs'.
	attempt->count = 1;
	if (bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) < bpf_ringbuf_query(&events, BPF_RB_RING_SIZE) / 2 &&
	    !bpf_ringbuf_output(&events, attempt, sizeof(*attempt), 0))
		return;
	__sync_fetch_and_add(&usage->lost_denials, 1);
}
