// Which socket holds which conn. They are in an array, because to allocate and free
// one for each connection costs more than all the checks on it.
#pragma once

#include "maps.h"

static __always_inline struct conn *place_of(__u64 cookie, int choice)
{
	__u32 index = cookie % CONN_ROWS * CONN_PLACES + choice;

	return bpf_map_lookup_elem(&conns, &index);
}

static __always_inline __u64 held_by(__u64 cookie, enum phase phase)
{
	return cookie << PHASE_BITS | phase;
}

// Only a closed conn changes hands, so any other stays its socket's while a hook works on it.
static __always_inline bool is_in_phase(const struct conn *conn, __u64 cookie, enum phase phase)
{
	return *(volatile __u64 *)&conn->holder == held_by(cookie, phase);
}

static __always_inline struct conn *conn_of(__u64 cookie)
{
#pragma unroll
	for (int choice = 0; choice < CONN_PLACES; choice++) {
		struct conn *conn = place_of(cookie, choice);

		if (conn && conn->holder >> PHASE_BITS == cookie)
			return cookie ? conn : NULL;
	}
	return NULL;
}

static __always_inline struct conn *take_conn(__u64 cookie, struct usage *usage, struct permit *permit)
{
#pragma unroll
	for (int choice = 0; choice < CONN_PLACES; choice++) {
		struct conn *conn = place_of(cookie, choice);
		__u64 closed;

		if (!conn)
			break;
		closed = held_by(conn->holder >> PHASE_BITS, CONN_CLOSED);
		if (__sync_bool_compare_and_swap(&conn->holder, closed, held_by(cookie, CONN_AIMED))) {
			__sync_fetch_and_add(&usage->conns, 1);
			__sync_fetch_and_add(&permit->opened, 1);
			return conn;
		}
	}
	return NULL;
}

// Atomic, so that the agent finds the conn whole once its phase says so.
static __always_inline void enter_phase(struct conn *conn, __u64 cookie, enum phase phase)
{
	__sync_lock_test_and_set(&conn->holder, held_by(cookie, phase));
}

// The conn keeps its flow, for the reset that a socket may send after it has closed.
static __always_inline void close_conn(struct conn *conn, __u64 cookie)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &conn->run);
	struct permit *permit = bpf_map_lookup_elem(&permits, &conn->permit);

	conn->run = 0;
	enter_phase(conn, cookie, CONN_CLOSED);
	if (usage)
		__sync_fetch_and_add(&usage->conns, -1);
	if (permit)
		__sync_fetch_and_add(&permit->closed, 1);
}

// For a socket that is released or aimed anew. If its connect failed before the first packet, it still holds a conn.
static __always_inline struct conn *close_unused_conn(__u64 cookie)
{
	struct conn *conn = conn_of(cookie);

	if (conn && is_in_phase(conn, cookie, CONN_AIMED))
		close_conn(conn, cookie);
	return conn;
}

static __always_inline void forget_conn(__u64 cookie)
{
	struct conn *conn = close_unused_conn(cookie);

	if (conn)
		__sync_val_compare_and_swap(&conn->holder, held_by(cookie, CONN_CLOSED), 0);
}
