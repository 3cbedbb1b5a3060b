// Finds the attachment that a cgroup belongs to. An attachment goes by its path, so that it
// also has a cgroup that is made anew. Its hooks sit on the top-level cgroup of that path.
#pragma once

#include "maps.h"

#define MAX_CGROUP_LEVEL 32
#define NAME_CHUNK_BYTES 32

// Set in the programs that sit on such a top-level cgroup. They pass every socket that no attachment has.
const volatile bool for_attached;

static __always_inline __u64 scramble(__u64 hash, __u64 value)
{
	hash = (hash ^ value) * 0xbf58476d1ce4e5b9;
	hash = (hash ^ hash >> 29) * 0x94d049bb133111eb;
	return hash ^ hash >> 32;
}

// Returns the key of a cgroup, from its parent's key and the address of its name. keyBelow in the agent does the same.
// It needs no secret: whoever could make a name that collides could as well make the real one.
__noinline __u64 key_below(__u64 key, __u64 name)
{
#pragma nounroll
	for (int at = 0; at < NAME_BYTES; at += NAME_CHUNK_BYTES) {
		__u64 words[NAME_CHUNK_BYTES / 8 + 1] = {};
		long length = bpf_probe_read_kernel_str(words, NAME_CHUNK_BYTES + 1, (void *)name + at);

		key = scramble(scramble(scramble(scramble(key, words[0]), words[1]), words[2]), words[3]);
		if (length <= NAME_CHUNK_BYTES)
			break;
	}
	return key;
}

// Returns the cgroup above another, or that one itself, at a level. The root is at level zero.
static __always_inline struct cgroup *ancestor_at(struct cgroup *cgroup, int level)
{
	struct cgroup **ancestors = (void *)cgroup + bpf_core_field_offset(struct cgroup, ancestors);
	struct cgroup *ancestor = NULL;

	bpf_probe_read_kernel(&ancestor, sizeof(ancestor), ancestors + level);
	return ancestor;
}

// Returns the run of the attachment that a cgroup is in, or zero. It takes the cgroup's address, and sets
// found_level, unless that is NULL, to the level of the attached cgroup.
// Above the top-level cgroup there may be others, if the agent is in a cgroup namespace.
__noinline __u64 find_attachment(__u64 cgroup, int *found_level)
{
	int depth = BPF_CORE_READ((struct cgroup *)cgroup, level);
	bool is_below_top = false;
	__u64 key = 0;

#pragma nounroll
	for (int level = 1; level <= depth && level < MAX_CGROUP_LEVEL; level++) {
		struct cgroup *ancestor = ancestor_at((void *)cgroup, level);
		struct kernfs_node *folder;
		__u64 *run;

		folder = BPF_CORE_READ(ancestor, kn);
		key = is_below_top ? key_below(key, (__u64)BPF_CORE_READ(folder, name)) : BPF_CORE_READ(folder, id);
		run = bpf_map_lookup_elem(&attachments, &key);
		if (run && *run) {
			if (found_level)
				*found_level = level;
			return *run;
		}
		is_below_top = is_below_top || run;
	}
	return 0;
}

static __always_inline __u64 attachment_of(struct cgroup *cgroup)
{
	return find_attachment((__u64)cgroup, NULL);
}

// Returns the run that a cgroup is, or the run of its attachment, or zero.
static __always_inline __u64 run_in(struct cgroup *cgroup)
{
	__u64 id = BPF_CORE_READ(cgroup, kn, id);

	return bpf_map_lookup_elem(&runs, &id) ? id : attachment_of(cgroup);
}

// Returns the kernel's own struct for a socket. The verifier allows no offset on sk itself.
static __always_inline struct sock *inner_socket(struct bpf_sock *sk)
{
	struct sock *inner = NULL;

	bpf_probe_read_kernel(&inner, sizeof(inner), &sk);
	return inner;
}

// Returns the cgroup in which a socket was made. That decides whose hooks see it.
static __always_inline struct cgroup *cgroup_of_socket(struct bpf_sock *sk)
{
	struct sock *inner = inner_socket(sk);

	return BPF_CORE_READ(inner, sk_cgrp_data.cgroup);
}

static __always_inline struct net *network_of_socket(struct bpf_sock *sk)
{
	struct sock *inner = inner_socket(sk);

	return BPF_CORE_READ(inner, __sk_common.skc_net.net);
}

// Whether a socket only shares its top-level cgroup with an attachment.
static __always_inline bool is_unattached(struct bpf_sock *sk)
{
	return for_attached && !attachment_of(cgroup_of_socket(sk));
}
