// Reports the system calls of a run that were refused a file, a Unix socket's path or a user namespace.
// This hook runs after every call on the host, and returns at once unless the call has failed in a run.
#pragma once

#include "identity.h"
#include "syscall.h"

#define CLONE_NEWUSER 0x10000000
#define O_ACCMODE 03
#define O_CREAT 0100
#define O_TRUNC 01000
#define O_PATH 010000000

// A run may report 512 different refusals at once, and then 64 a second. A long path counts as several.
#define REFUSAL_NANOSECONDS (1000000000ull / 64)
#define REFUSAL_BURST 512
#define REFUSAL_PATH_BYTES 512
#define REFUSAL_COUNTERS_PER_RUN 1024

// By the call's number. The agent fills it in, since the numbers differ between processors.
const volatile struct file_call file_calls[FILE_CALLS];

// The start of struct msghdr.
struct user_address {
	__u64 pointer;
	__u32 length;
};

static __always_inline bool is_refusal(__u8 kind, long error)
{
	if (kind == CALL_CONNECT || kind == CALL_SEND_MESSAGE)
		return error == EACCES || error == EPERM || error == ECONNREFUSED || error == ENOENT;
	if (kind == CALL_CLONE)
		return error == EPERM;
	return kind != CALL_OTHER && (error == EROFS || error == EACCES);
}

static __always_inline enum file_use use_of_open(__u64 flags)
{
	if (flags & O_PATH)
		return USE_NONE;
	return flags & (O_ACCMODE | O_CREAT | O_TRUNC) ? USE_WRITE : USE_READ;
}

// next is the argument after the path.
static __always_inline enum file_use use_of(__u8 kind, __u64 next)
{
	switch (kind) {
	case CALL_OPEN_HOW:
		return bpf_probe_read_user(&next, sizeof(next), (void *)next) ? USE_NONE : use_of_open(next);
	case CALL_OPEN:
		return use_of_open(next);
	case CALL_EXECUTE:
		return USE_READ;
	case CALL_CHANGE:
		return USE_WRITE;
	case CALL_CONNECT:
	case CALL_SEND_MESSAGE:
		return USE_REACH;
	case CALL_CLONE:
		return next & CLONE_NEWUSER ? USE_NAMESPACE : USE_NONE;
	default:
		return USE_FOLDER;
	}
}

// Finds the path in a socket's address. It returns the room that the path needs, or zero if there is none.
static __always_inline __u32 find_socket_path(__u8 kind, __u64 *path, __u32 length)
{
	struct user_address address = { *path, length };
	struct {
		__u16 family;
		char first;
	} start = {};

	if (kind == CALL_SEND_MESSAGE && bpf_probe_read_user(&address, sizeof(address), (void *)*path))
		return 0;
	if (address.length <= sizeof(start.family) || address.length > UNIX_ADDRESS_BYTES)
		return 0;
	bpf_probe_read_user(&start, sizeof(start.family) + 1, (void *)address.pointer);
	*path = address.pointer + sizeof(start.family);
	return start.family == AF_UNIX && start.first ? address.length - sizeof(start.family) + 1 : 0;
}

// Copies a path as it was written, and then the folder that it starts from. With no path, the descriptor is the file.
static __always_inline bool read_path(struct path_text *text, int descriptor, __u64 path, __u64 room)
{
	struct task_struct *task = current_task();
	struct path *folder;
	long length = 1;

	text->parts[0] = 0;
	barrier_var(room);
	if (path && room <= PATH_BYTES)
		length = bpf_probe_read_user_str(text->parts, room, (void *)path);
	if (length <= 0)
		return false;
	text->length = length;
	if (text->parts[0] == '/')
		return true;
	folder = path_of(task, descriptor);
	return folder && walk_path(task, folder, 0, text);
}

static long hash_refusal(__u32 index, struct file_refusal **refusal)
{
	struct path_text *text = &(*refusal)->text;
	__u64 at = index * 8ull, word, left;

	barrier_var(at);
	if (at > sizeof(text->parts) - 8 || at >= text->length)
		return 1;
	word = *(__u64 *)&text->parts[at];
	left = text->length - at;
	if (left < 8) // the rest is from an earlier path
		word <<= 64 - 8 * left;
	(*refusal)->id = mix((*refusal)->id, word);
	return 0;
}

// Takes a refusal's share of the run's rate. Processors that race here may get a few more through.
static __always_inline bool may_report(struct file_watch *watch, __u64 path_bytes)
{
	__u64 now = bpf_ktime_get_ns(), busy_until = watch->busy_until > now ? watch->busy_until : now;

	if (busy_until - now >= REFUSAL_BURST * REFUSAL_NANOSECONDS)
		return false;
	watch->busy_until = busy_until + (1 + path_bytes / REFUSAL_PATH_BYTES) * REFUSAL_NANOSECONDS;
	return true;
}

// The first of a kind is an event, and repeats only add to its counter. Past the run's share of counters, each is an event.
static __always_inline bool send_refusal(struct file_watch *watch, struct file_refusal *refusal)
{
	__u64 *repeats = bpf_map_lookup_elem(&file_repeats, &refusal->id);
	__u64 length = refusal->text.length, none = 0;

	if (repeats) {
		__sync_fetch_and_add(repeats, 1);
		__sync_fetch_and_add(&watch->repeats, 1);
		return true;
	}
	if (!may_report(watch, length))
		return false;
	__builtin_memset(&refusal->by, 0, sizeof(refusal->by));
	refusal->by.key.run = refusal->text.run;
	refusal->by.key.chain_hash = trace_chain(refusal->text.run, false, &refusal->by);
	refusal->has_counter = watch->counters < REFUSAL_COUNTERS_PER_RUN &&
			       !bpf_map_update_elem(&file_repeats, &refusal->id, &none, BPF_NOEXIST);
	barrier_var(length);
	if (length <= sizeof(refusal->text.parts) &&
	    !bpf_ringbuf_output(&file_events, refusal, offsetof(struct file_refusal, text.parts) + length, 0)) {
		__sync_fetch_and_add(&watch->counters, refusal->has_counter);
		return true;
	}
	if (refusal->has_counter)
		bpf_map_delete_elem(&file_repeats, &refusal->id);
	return false;
}

// Reports one path of the current call. It is global, so that the verifier follows it once.
__noinline int report_file(__u32 error, enum file_use use, int descriptor, __u64 path, __u32 room)
{
	__u64 run = cgroup_of(current_task());
	struct file_watch *watch = bpf_map_lookup_elem(&file_watches, &run);
	__u32 first = 0;
	struct file_refusal *refusal = bpf_map_lookup_elem(&file_scratch, &first);

	if (!watch || !refusal)
		return 0;
	refusal->error = error;
	refusal->use = use;
	refusal->text.run = run;
	refusal->text.length = 0;
	refusal->is_inner = is_inner(current_task());
	if (use == USE_NAMESPACE || read_path(&refusal->text, descriptor, path, room)) {
		refusal->id = mix(mix(mix(trace_chain(run, false, NULL), run), error), use);
		bpf_loop(sizeof(refusal->text.parts) / 8, hash_refusal, &refusal, 0);
		if (send_refusal(watch, refusal))
			return 0;
	}
	__sync_fetch_and_add(&watch->lost, 1);
	return 0;
}

static __always_inline int descriptor_at(struct pt_regs *registers, __u8 position)
{
	return position ? call_argument(registers, position) : AT_FDCWD;
}

static __always_inline void note_failed_call(struct pt_regs *registers, long error)
{
	__u64 number = call_number(registers), run, path, next;
	const volatile struct file_call *call;
	__u32 room = PATH_BYTES;
	struct file_watch *watch;
	enum file_use use;
	__u8 kind;

	if (number >= FILE_CALLS)
		return;
	call = &file_calls[number];
	kind = call->kind;
	if (!is_refusal(kind, error))
		return;
	run = cgroup_of(current_task());
	watch = bpf_map_lookup_elem(&file_watches, &run);
	if (!watch || is_32_bit_call(current_task()))
		return;
	path = call_argument(registers, call->path);
	next = call_argument(registers, call->path + 1);
	use = use_of(kind, next);
	if (use == USE_NONE || (error == EACCES && use != USE_REACH && !watch->reports_forbidden))
		return;
	if (use == USE_REACH || kind == CALL_BIND)
		room = find_socket_path(kind, &path, next);
	if (!room)
		return;
	report_file(error, use, descriptor_at(registers, call->descriptor), path, room);
	if (call->new_path)
		report_file(error, use, descriptor_at(registers, call->new_descriptor), call_argument(registers, call->new_path), room);
}
