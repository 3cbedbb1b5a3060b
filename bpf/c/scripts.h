// Remembers which script a process was started as. These hooks are host-wide,
// and return at once for a process outside the runs.
#pragma once

#include "identity.h"

static __always_inline void forget_script(__u32 pid, struct usage *usage)
{
	struct script *script = bpf_map_lookup_elem(&scripts, &pid);

	if (!script)
		return;
	if (script->text.state == PATH_INNER_SCRIPT)
		bpf_map_delete_elem(&origins, &script->id);
	if (!bpf_map_delete_elem(&scripts, &pid))
		__sync_fetch_and_add(&usage->scripts, -1);
}

static __always_inline bool runs_env(struct task_struct *task)
{
	char name[5] = {};

	bpf_probe_read_kernel_str(name, sizeof(name), BPF_CORE_READ(task, mm, exe_file, f_path.dentry, d_name.name));
	return name[0] == 'e' && name[1] == 'n' && name[2] == 'v' && !name[3];
}

static long hash_word(__u32 index, struct script **script)
{
	__u64 at = index * 8ull;

	barrier_var(at);
	if (at > sizeof((*script)->text.parts) - 8 || at >= (*script)->text.length)
		return 1;
	(*script)->id = mix((*script)->id, *(__u64 *)&(*script)->text.parts[at]);
	return 0;
}

static __always_inline void note_exec(struct task_struct *task, __u64 run, struct linux_binprm *exec)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &run);
	struct script *script, *zeroes;
	struct run *how;
	bool inner;
	const char *filename;
	long length;
	__u32 pid;

	if (!usage)
		return;
	pid = BPF_CORE_READ(task, tgid);
	filename = BPF_CORE_READ(exec, filename);
	script = bpf_map_lookup_elem(&scripts, &pid);
	// "#!/usr/bin/env python" takes a second exec to reach the interpreter.
	if (script && script->run_by_env) {
		script->run_by_env = filename != BPF_CORE_READ(exec, interp);
		return;
	}
	forget_script(pid, usage);
	zeroes = blank_script();
	if (filename == BPF_CORE_READ(exec, interp) || !zeroes || usage->scripts >= SCRIPTS_PER_RUN)
		return;
	if (bpf_map_update_elem(&scripts, &pid, zeroes, BPF_NOEXIST))
		return;
	__sync_fetch_and_add(&usage->scripts, 1);
	script = bpf_map_lookup_elem(&scripts, &pid);
	if (!script)
		return;
	length = bpf_probe_read_kernel_str(script->text.parts, PATH_BYTES, filename);
	if (length <= 0)
		return;
	script->text.length = length;
	if (script->text.parts[0] != '/' && !walk_path(task, &task->fs->pwd, 0, &script->text))
		return;
	script->text.run = run;
	how = bpf_map_lookup_elem(&runs, &run);
	inner = !(how && how->attached) && is_inner(task);
	script->text.state = inner ? PATH_INNER_SCRIPT : PATH_READY;
	script->run_by_env = runs_env(task);
	// The kernel has closed the script by now. In an inner sandbox the agent looks its path up, for each process anew.
	script->id = inner ? mix(mix(run, pid), bpf_ktime_get_ns()) : run;
	bpf_loop(sizeof(script->text.parts) / 8, hash_word, &script, 0);
	script->id |= 1;
	if (inner)
		note_origin(task, &script->id, run, zeroes);
	// Last, because until it matches nobody reads the rest.
	script->start_time = BPF_CORE_READ(task, group_leader, start_time);
}

static __always_inline void note_exit(struct task_struct *task)
{
	__u64 run = run_of(task);
	struct usage *usage = bpf_map_lookup_elem(&usages, &run);

	if (usage && !BPF_CORE_READ(task, signal, live.counter))
		forget_script(BPF_CORE_READ(task, tgid), usage);
}
