// Keeps a run from the abstract Unix sockets that were made outside it, where neither Landlock nor the
// BPF security module can. No hook sees a Unix socket's bind or close, so at each attempt this
// looks the name up in the kernel's own table, as unix_find_abstract in net/unix/af_unix.c is about to.
#pragma once

#include "listeners.h"

#define UNIX_HASH_MOD 255
#define MAX_BUCKET_SOCKETS (1 << 16)

extern void *bpf_cast_to_kern_ctx(void *ctx) __ksym;

// A struct sockaddr_un, with zeroes after its length.
union unix_name {
	__u64 words[UNIX_ADDRESS_BYTES / 8 + 1];
	__u16 halves[UNIX_ADDRESS_BYTES / 2];
	__u8 bytes[UNIX_ADDRESS_BYTES];
};

struct name_search {
	union unix_name name;
	__u64 length;
	struct net *network;
	__u64 type;
	struct hlist_node *next;
	struct sock *found;
};

// As unix_abstract_hash. If a kernel hashed otherwise, no name would be found, and so none reached.
static __always_inline __u32 bucket_of(const union unix_name *name, __u16 type)
{
	__u32 hash = 0;

	for (int i = 0; i < UNIX_ADDRESS_BYTES / 2; i++)
		hash += name->halves[i];
	hash = (hash & 0xffff) + (hash >> 16);
	hash = ~(hash + (hash >> 16)) & 0xffff;
	return UNIX_HASH_MOD + 1 + ((hash ^ hash >> 8 ^ type) & UNIX_HASH_MOD);
}

// The walk holds no lock, and a socket that is freed meanwhile may lead it into another bucket. So it compares all that picks one.
static long compare_name(__u32 index, struct name_search *search)
{
	struct sock *sk = (void *)search->next - bpf_core_field_offset(struct sock, __sk_common.skc_node);
	struct unix_address *address = BPF_CORE_READ((struct unix_sock *)sk, addr);
	__u64 length = search->length, difference = 0;
	union unix_name name = {};

	if (!search->next)
		return 1;
	search->next = BPF_CORE_READ(sk, __sk_common.skc_node.next);
	if (length > UNIX_ADDRESS_BYTES || bpf_probe_read_kernel(&name, length, &address->name))
		return 0;
	for (int i = 0; i < sizeof(name) / 8; i++)
		difference |= name.words[i] ^ search->name.words[i];
	if (difference || BPF_CORE_READ(address, len) != length)
		return 0;
	if (BPF_CORE_READ(sk, sk_type) != search->type || BPF_CORE_READ(sk, __sk_common.skc_net.net) != search->network)
		return 0;
	search->found = sk;
	return 1;
}

static __always_inline struct sock *find_name(struct name_search *search)
{
	struct net *network = search->network;
	struct hlist_head *bucket = BPF_CORE_READ(network, unx.table.buckets) + bucket_of(&search->name, search->type);

	// A second walk finds what the first has missed by going astray.
	for (int walk = 0; walk < 2 && !search->found; walk++) {
		search->next = BPF_CORE_READ(bucket, first);
		bpf_loop(MAX_BUCKET_SOCKETS, compare_name, search, 0);
	}
	return search->found;
}

static __always_inline int check_abstract_name(struct bpf_sock_addr *ctx)
{
	struct bpf_sock_addr_kern *call = bpf_cast_to_kern_ctx(ctx);
	struct sock *own = BPF_CORE_READ(call, sk), *peer;
	struct name_search search = { .network = BPF_CORE_READ(own, __sk_common.skc_net.net), .type = BPF_CORE_READ(own, sk_type) };
	__u64 length = BPF_CORE_READ(call, uaddrlen);

	barrier_var(length);
	if (length > UNIX_ADDRESS_BYTES || bpf_probe_read_kernel(&search.name, length, BPF_CORE_READ(call, uaddr)))
		return DENY;
	if (search.name.bytes[sizeof(__u16)]) // a path
		return ALLOW;
	search.length = length;
	peer = find_name(&search);
	if (!peer) { // the kernel's own answer, but the host cannot take the name in between
		bpf_set_retval(-ECONNREFUSED);
		return DENY;
	}
	return BPF_CORE_READ(peer, sk_cgrp_data.cgroup) == BPF_CORE_READ(own, sk_cgrp_data.cgroup) ? ALLOW : DENY;
}
