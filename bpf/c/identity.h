// Names the current process and its ancestors, as /proc/PID/exe would.
#pragma once

#include "inner.h"

#define MAX_PATH_STEPS 512
#define AT_FDCWD -100

// Random, so that a sandbox cannot aim one path's id at another's.
const volatile __u64 hash_key;

static __always_inline __u64 mix(__u64 hash, __u64 value)
{
	return scramble(hash, value) + hash_key;
}

// The verifier knows this pointer's type, so its fields can be loaded without a call for each.
static __always_inline struct task_struct *current_task(void)
{
	return bpf_get_current_task_btf();
}

static __always_inline __u64 cgroup_of(struct task_struct *task)
{
	return task->cgroups->dfl_cgrp->kn->id;
}

static __always_inline __u64 run_of(struct task_struct *task)
{
	__u64 id = cgroup_of(task);

	return bpf_map_lookup_elem(&runs, &id) ? id : attachment_of(BPF_CORE_READ(task, cgroups, dfl_cgrp));
}

// Returns the path of a descriptor, or the working directory.
static __always_inline struct path *path_of(struct task_struct *task, int descriptor)
{
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct fs_struct *fs = BPF_CORE_READ(task, fs);
	struct file *file = NULL;

	if (descriptor == AT_FDCWD)
		return &fs->pwd;
	if ((__u32)descriptor < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + (__u32)descriptor);
	return file ? &file->f_path : NULL;
}

static __always_inline struct script *blank_script(void)
{
	__u32 first = 0;

	return bpf_map_lookup_elem(&blank, &first);
}

struct walk {
	struct vfsmount *mount;
	struct dentry *dentry;
	struct vfsmount *root_mount;
	struct dentry *root;
	struct path_text *text; // NULL only hashes
	__u64 hash;
	bool complete;
};

static __always_inline bool append_part(struct path_text *text, const void *name)
{
	__u64 at = text->length;
	long copied;

	if (at >= PATH_BYTES)
		return false;
	copied = bpf_probe_read_kernel_str(&text->parts[at], NAME_BYTES, name);
	text->length = at + copied;
	return copied > 0;
}

// A walk that ends anywhere but at the process's root found a file with no path,
// such as a memfd.
static long step_up(__u32 index, struct walk *walk)
{
	struct vfsmount *vfsmount = walk->mount;
	struct dentry *dentry = walk->dentry, *parent;

	if (dentry == walk->root && vfsmount == walk->root_mount) {
		walk->complete = true;
		return 1;
	}
	if (dentry == BPF_CORE_READ(vfsmount, mnt_root)) {
		__u64 offset = bpf_core_field_offset(struct mount, mnt);
		struct mount *mount = (void *)vfsmount - offset;
		struct mount *above = BPF_CORE_READ(mount, mnt_parent);

		walk->dentry = BPF_CORE_READ(mount, mnt_mountpoint);
		walk->mount = (void *)above + offset;
		return above == mount;
	}
	parent = BPF_CORE_READ(dentry, d_parent);
	walk->dentry = parent;
	walk->hash = mix(mix(walk->hash, (__u64)dentry), BPF_CORE_READ(dentry, d_name.hash_len));
	if (walk->text && !append_part(walk->text, BPF_CORE_READ(dentry, d_name.name)))
		return 1;
	return parent == dentry;
}

// Returns a hash of the path, or zero if it has none. It appends to text, if given.
static __always_inline __u64 walk_path(struct task_struct *task, struct path *path, __u64 seed, struct path_text *text)
{
	struct fs_struct *fs = task->fs;
	struct walk walk = {
		// Read as numbers: older verifiers allow no arithmetic on a pointer whose type they know.
		.mount = BPF_CORE_READ(path, mnt),
		.dentry = BPF_CORE_READ(path, dentry),
		.root_mount = fs->root.mnt,
		.root = fs->root.dentry,
		.text = text,
		.hash = seed,
	};

	if (!walk.dentry)
		return 0;
	bpf_loop(MAX_PATH_STEPS, step_up, &walk, 0);
	return walk.complete ? walk.hash | 1 : 0;
}

// Adds an entry to paths, within the run's share. It fails if there is one.
static __always_inline bool add_path(__u64 *run, __u64 *id, struct path_text *text)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, run);
	__u64 *removed = bpf_map_lookup_elem(&reclaimed, run);

	if (!usage || !removed || (__s64)(usage->paths_added - *removed) >= PATHS_PER_RUN)
		return false;
	if (bpf_map_update_elem(&paths, id, text, BPF_NOEXIST))
		return false;
	__sync_fetch_and_add(&usage->paths_added, 1);
	return true;
}

// The text of a path is copied once, if it is to be named. Afterwards its id stands for it.
static __always_inline __u64 program_of(struct task_struct *task, __u64 *run, bool named, bool inner)
{
	struct mm_struct *memory = task->mm;
	struct file *file = memory ? memory->exe_file : NULL;
	struct inode *inode = file ? file->f_path.dentry->d_inode : NULL;
	struct script *zeroes = blank_script();
	struct path_text *text;
	__u64 seed, id;

	if (!inode)
		return 0;
	seed = mix(mix(*run, inode->i_ino), inode->i_generation);
	if (inner) // read as numbers, as in walk_path
		seed = mix(mix(seed, (__u64)BPF_CORE_READ(file, f_path.dentry, d_inode)), (__u64)BPF_CORE_READ(inode, i_sb));
	id = walk_path(task, &file->f_path, seed, NULL);
	if (!named || !id || !zeroes || bpf_map_lookup_elem(&paths, &id) || !add_path(run, &id, &zeroes->text))
		return id;
	text = bpf_map_lookup_elem(&paths, &id);
	if (text) {
		__u32 ready = inner ? PATH_INNER_PROGRAM : PATH_READY;

		text->run = *run;
		if (inner)
			note_origin(task, &id, *run, zeroes);
		// Atomic, so that the text is in memory before its state says so.
		__sync_lock_test_and_set(&text->state, walk_path(task, &file->f_path, seed, text) ? ready : PATH_BROKEN);
	}
	return id;
}

static __always_inline __u64 script_of(struct task_struct *task, __u64 *run, bool named)
{
	__u32 pid = task->tgid;
	struct script *script = bpf_map_lookup_elem(&scripts, &pid);

	if (!script || !script->id || script->start_time != BPF_CORE_READ(task, group_leader, start_time))
		return 0;
	if (named && !bpf_map_lookup_elem(&paths, &script->id))
		add_path(run, &script->id, &script->text);
	return script->id;
}

struct lineage {
	struct task_struct *task;
	struct attempt *attempt;
	__u64 run;
	__u64 hash;
	// The attached cgroup and its level, for an attached run.
	struct cgroup *attached;
	int level;
};

static __always_inline bool is_in_run(struct task_struct *task, const struct lineage *lineage)
{
	struct cgroup *cgroup;

	if (!lineage->attached)
		return cgroup_of(task) == lineage->run;
	cgroup = BPF_CORE_READ(task, cgroups, dfl_cgrp);
	return BPF_CORE_READ(cgroup, level) >= lineage->level && ancestor_at(cgroup, lineage->level) == lineage->attached;
}

static long name_generation(__u32 index, struct lineage *lineage)
{
	struct task_struct *task = lineage->task;
	struct attempt *attempt = lineage->attempt;
	__u64 program, script, at = index;

	if (!is_in_run(task, lineage))
		return 1;
	program = program_of(task, &lineage->run, attempt, !lineage->attached && is_inner(task));
	script = script_of(task, &lineage->run, attempt);
	barrier_var(at);
	if (attempt && at < CHAIN_LENGTH) {
		attempt->programs[at] = program;
		attempt->scripts[at] = script;
	}
	lineage->hash = mix(mix(lineage->hash, program), script);
	lineage->task = task->real_parent;
	return 0;
}

// Returns a hash of the current process and its ancestors, and names them in attempt, if given.
// Only an attached run has several cgroups. Each may be a container with files of its own, so it counts too.
// It is global, so that the verifier follows its loops once, and not for each way to a call.
__noinline __u64 trace_chain(__u64 run, bool attached, struct attempt *attempt)
{
	struct lineage lineage = { .task = current_task(), .attempt = attempt, .run = run };
	struct task_struct *task = lineage.task;
	struct cgroup *cgroup = attached ? BPF_CORE_READ(task, cgroups, dfl_cgrp) : NULL;

	if (cgroup && find_attachment((__u64)cgroup, &lineage.level) == run) {
		lineage.attached = ancestor_at(cgroup, lineage.level);
		lineage.hash = cgroup_of(task);
	}
	bpf_loop(CHAIN_LENGTH, name_generation, &lineage, 0);
	return lineage.hash;
}

// Describes the current process's attempt.
static __always_inline struct attempt *identify(struct socket_state *state, bool attached, const struct address *to, __u16 port, __u8 protocol)
{
	struct attempt *attempt = &state->attempt;

	__builtin_memset(attempt, 0, sizeof(*attempt));
	attempt->key.run = state->run;
	attempt->cgroup = cgroup_of(current_task());
	attempt->key.address = *to;
	attempt->key.port = port;
	attempt->key.protocol = protocol;
	attempt->key.chain_hash = trace_chain(state->run, attached, attempt);
	return attempt;
}
