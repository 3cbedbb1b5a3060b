// Keeps the host's Unix sockets out of reach, where Landlock cannot. These hooks
// are host-wide, and return at once for a process outside the runs.
#pragma once

#include "identity.h"

static __always_inline int check_unix_peer(struct sock *peer)
{
	struct socket_file file = { .run = cgroup_of(current_task()) };
	struct run *run = bpf_map_lookup_elem(&runs, &file.run);
	struct inode *inode;
	__u32 first = 0, *called = bpf_map_lookup_elem(&lsm_called, &first);

	if (called && !*called)
		*called = 1;
	if (!run || run->attached || BPF_CORE_READ(peer, sk_cgrp_data.cgroup, kn, id) == file.run)
		return 0;
	inode = BPF_CORE_READ((struct unix_sock *)peer, path.dentry, d_inode);
	file.device = BPF_CORE_READ(inode, i_sb, s_dev);
	file.inode = BPF_CORE_READ(inode, i_ino);
	return inode && bpf_map_lookup_elem(&socket_files, &file) ? 0 : -EACCES;
}
