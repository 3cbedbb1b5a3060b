// Reads a system call from its process's registers, as it returns.
#pragma once

#include "kernel.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

#if defined(__TARGET_ARCH_x86)
struct pt_regs {
	unsigned long di, si, dx, r10, r8, r9, orig_ax;
};
#else
struct pt_regs {
	__u64 regs[31];
	__u64 orig_x0;
	__s32 syscallno;
};
#endif

#pragma clang attribute pop

#if defined(__TARGET_ARCH_x86)

#define TS_COMPAT 2
#define ARGUMENTS(r) { 0, r->di, r->si, r->dx, r->r10, r->r8, r->r9 }

static __always_inline __u32 call_number(struct pt_regs *registers)
{
	return registers->orig_ax;
}

// Such a call has other numbers and registers. A 64-bit program can make one too.
static __always_inline bool is_32_bit_call(struct task_struct *task)
{
	return task->thread_info.status & TS_COMPAT;
}

#else

#define TIF_32BIT 22
// The result has taken the place of the first.
#define ARGUMENTS(r) { 0, r->orig_x0, r->regs[1], r->regs[2], r->regs[3], r->regs[4], r->regs[5] }

static __always_inline __u32 call_number(struct pt_regs *registers)
{
	return registers->syscallno;
}

static __always_inline bool is_32_bit_call(struct task_struct *task)
{
	return task->thread_info.flags & 1 << TIF_32BIT;
}

#endif

// Positions count from 1. For any other, it returns zero.
static __noinline __u64 call_argument(struct pt_regs *registers, __u64 position)
{
	// Volatile, or the compiler picks a register by arithmetic on the pointer, which the verifier refuses.
	volatile __u64 arguments[] = ARGUMENTS(registers);

	return position < sizeof(arguments) / sizeof(arguments[0]) ? arguments[position] : 0;
}
