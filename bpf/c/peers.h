// Lets the containers of one sandbox reach each other, over the network that their runtime has made.
// Addresses are read from the kernel at each use, so one that has gone to another container counts no more.
#pragma once

#include "addresses.h"

#define MAX_ADDRESS_STEPS 256 // devices and addresses of one namespace
#define WHOLE_ADDRESS 128
#define V4_MAPPED_BITS 96

// Goes through the addresses of one family in a network namespace.
struct address_walk {
	struct net *network;
	struct list_head *device;
	void *entry, *last_entry;
	struct address address;
	// If sandbox is set, each address is noted as one of its peers. Otherwise one like address is sought.
	__u64 sandbox;
	__u8 sought_bits;
	bool is_v6;
	short found_prefix;
};

static __always_inline bool enter_next_device(struct address_walk *walk)
{
	struct list_head *head = (void *)walk->network + bpf_core_field_offset(struct net, dev_base_head);
	struct list_head *current = walk->device ? walk->device : head;
	struct net_device *device;

	walk->device = BPF_CORE_READ(current, next);
	if (!walk->device || walk->device == head)
		return false;
	device = (void *)walk->device - bpf_core_field_offset(struct net_device, dev_list);
	walk->entry = walk->last_entry = NULL;
	if (!walk->is_v6) {
		walk->entry = BPF_CORE_READ(device, ip_ptr, ifa_list);
	} else if (bpf_core_field_exists(struct net_device, ip6_ptr) && (head = (void *)BPF_CORE_READ(device, ip6_ptr))) {
		head = (void *)head + bpf_core_field_offset(struct inet6_dev, addr_list);
		walk->entry = BPF_CORE_READ(head, next);
		walk->last_entry = head;
	}
	return true;
}

// Returns the length of the address's prefix.
static __always_inline int take_next_address(struct address_walk *walk, struct address *address)
{
	struct in_ifaddr *v4 = walk->entry;
	struct list_head *link = walk->entry;
	struct inet6_ifaddr *v6;

	if (!walk->is_v6 || !bpf_core_type_exists(struct inet6_ifaddr)) {
		walk->entry = BPF_CORE_READ(v4, ifa_next);
		*address = from_v4(BPF_CORE_READ(v4, ifa_local));
		return V4_MAPPED_BITS + BPF_CORE_READ(v4, ifa_prefixlen);
	}
	v6 = (void *)link - bpf_core_field_offset(struct inet6_ifaddr, if_list);
	walk->entry = BPF_CORE_READ(link, next);
	bpf_core_read(address, sizeof(*address), &v6->addr);
	return BPF_CORE_READ(v6, prefix_len);
}

static __always_inline bool share_prefix(const struct address *a, const struct address *b, int bits)
{
	__u32 differences = 0;

#pragma unroll
	for (int i = 0; i < 4; i++, bits -= 32) {
		if (bits > 0)
			differences |= bpf_ntohl(a->word[i] ^ b->word[i]) >> (bits < 32 ? 32 - bits : 0);
	}
	return !differences;
}

static __always_inline void note_peer(const struct peer_key *key, struct net *network)
{
	struct peer peer = { (__u64)network, BPF_CORE_READ(network, net_cookie) };
	struct peer *known = bpf_map_lookup_elem(&peers, key);

	if (!known || known->cookie != peer.cookie)
		bpf_map_update_elem(&peers, key, &peer, BPF_ANY);
}

static long visit_address(__u32 index, struct address_walk *walk)
{
	struct peer_key key = { .sandbox = walk->sandbox };
	int prefix;

	if (walk->entry == walk->last_entry)
		return !enter_next_device(walk);
	prefix = take_next_address(walk, &key.address);
	if (is_loopback(&key.address))
		return 0;
	if (walk->sandbox) {
		note_peer(&key, walk->network);
		return 0;
	}
	if (!share_prefix(&key.address, &walk->address, walk->sought_bits))
		return 0;
	walk->found_prefix = prefix;
	return 1;
}

// Before 6.7 the verifier follows only a loop's first step, and removes the branches which that does not take.
// The walk is copied onto itself, so that the verifier knows nothing of it.
static __always_inline void visit_addresses(struct address_walk *walk)
{
	bpf_probe_read_kernel(walk, sizeof(*walk), walk);
	bpf_loop(MAX_ADDRESS_STEPS, visit_address, walk, 0);
}

// Looks in a namespace for an address that has some first bits of another. It returns the length of its prefix, or zero.
__noinline int find_address(__u64 network, const struct address *like, int bits)
{
	struct address_walk walk = { .network = (void *)network, .sought_bits = bits };

	if (!like)
		return 0;
	walk.address = *like;
	walk.is_v6 = !is_v4(like);
	visit_addresses(&walk);
	return walk.found_prefix;
}

// Makes the addresses of a namespace peers of a sandbox. That does not go for the host's, nor for one that
// belongs to a user namespace: anyone can make such a one, and give it the address of any server.
__noinline int note_peers(__u64 network, __u64 sandbox)
{
	struct address_walk walk = { .network = (void *)network, .sandbox = sandbox };

	if (is_hosts(walk.network) || BPF_CORE_READ((struct net *)network, user_ns, level))
		return 0;
	visit_addresses(&walk);
	walk = (struct address_walk){ .network = (void *)network, .sandbox = sandbox, .is_v6 = true };
	visit_addresses(&walk);
	return 0;
}

// Whether an address is that of a container of the sandbox, on a subnet that a namespace is on too.
static __always_inline bool is_peer(struct net *from, __u64 sandbox, const struct address *address)
{
	struct peer_key key = { sandbox, *address };
	struct peer *peer = bpf_map_lookup_elem(&peers, &key);
	struct net *network = peer ? (void *)peer->network : NULL;
	int prefix;

	if (!peer || BPF_CORE_READ(network, net_cookie) != peer->cookie) // its memory has gone to another use
		return false;
	prefix = find_address((__u64)network, &key.address, WHOLE_ADDRESS);
	return prefix && find_address((__u64)from, &key.address, prefix);
}
