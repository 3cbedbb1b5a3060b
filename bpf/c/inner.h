// What is known of a process in an inner sandbox. Its mounts and its network may be of its own making.
#pragma once

#include "addresses.h"
#include "attached.h"

// In a run, only a user namespace gives the power to mount or to change the root.
static __always_inline bool is_inner(struct task_struct *task)
{
	return task->real_cred->user_ns->level;
}

// Whether a socket of a run is in a network namespace that the run has made. Nothing but the run is in it.
static __noinline bool is_in_inner_network(struct bpf_sock *sk)
{
	struct net *network = network_of_socket(sk);

	return BPF_CORE_READ(network, user_ns, level) && !is_hosts(network); // the agent's own may belong to a user namespace too
}

static __always_inline void read_file_id(struct file_id *id, struct inode *inode)
{
	id->inode = (__u64)inode;
	id->filesystem = (__u64)BPF_CORE_READ(inode, i_sb);
	id->number = BPF_CORE_READ(inode, i_ino);
	id->generation = BPF_CORE_READ(inode, i_generation);
}

static __always_inline void read_place(struct place *place, struct path *path)
{
	struct mount *mount = (void *)BPF_CORE_READ(path, mnt) - bpf_core_field_offset(struct mount, mnt);

	place->mount = (__u64)mount;
	place->dentry = (__u64)BPF_CORE_READ(path, dentry);
	place->mount_changes = BPF_CORE_READ(mount, mnt_ns, event);
}

// Notes what the agent needs to check a path that a process in an inner sandbox goes by. Without it, the path does not count.
static __always_inline void note_origin(struct task_struct *task, __u64 *id, __u64 run, const struct script *zeroes)
{
	struct fs_struct *fs = BPF_CORE_READ(task, fs);
	struct origin *origin;

	bpf_map_update_elem(&origins, id, zeroes, BPF_ANY);
	origin = bpf_map_lookup_elem(&origins, id);
	if (!origin)
		return;
	origin->run = run;
	origin->pid = task->tgid;
	read_file_id(&origin->program, BPF_CORE_READ(task, mm, exe_file, f_path.dentry, d_inode));
	read_place(&origin->root, &fs->root);
	read_place(&origin->folder, &fs->pwd);
}
