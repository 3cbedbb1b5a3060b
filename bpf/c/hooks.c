// The entry points. The kernel lends its tracing helpers only to GPL-compatible programs.

#include "abstract.h"
#include "connect.h"
#include "files.h"
#include "flows.h"
#include "packets.h"
#include "scripts.h"
#include "unix.h"

char _license[] SEC("license") = "Dual MIT/GPL";

static __always_inline struct flow_key read4(struct bpf_sock_addr *ctx)
{
	return (struct flow_key){ .server = from_v4(ctx->user_ip4), .server_port = bpf_ntohs(ctx->user_port) };
}

static __always_inline struct flow_key read6(struct bpf_sock_addr *ctx)
{
	return (struct flow_key){
		.server = { { ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3] } },
		.server_port = bpf_ntohs(ctx->user_port),
	};
}

static __always_inline void write4(struct bpf_sock_addr *ctx, const struct flow_key *flow)
{
	ctx->user_ip4 = flow->server.word[3];
	ctx->user_port = bpf_htons(flow->server_port);
}

static __always_inline void write6(struct bpf_sock_addr *ctx, const struct flow_key *flow)
{
	ctx->user_ip6[0] = flow->server.word[0];
	ctx->user_ip6[1] = flow->server.word[1];
	ctx->user_ip6[2] = flow->server.word[2];
	ctx->user_ip6[3] = flow->server.word[3];
	ctx->user_port = bpf_htons(flow->server_port);
}

#define AIM(hook, family, sending)                        \
	SEC("cgroup/" #hook #family)                      \
	int hook##family(struct bpf_sock_addr *ctx)       \
	{                                                 \
		struct flow_key to = read##family(ctx);   \
		if (aim(ctx, &to, sending) != ALLOW)      \
			return DENY;                      \
		write##family(ctx, &to);                  \
		return ALLOW;                             \
	}

#define RESTORE(hook, family)                             \
	SEC("cgroup/" #hook #family)                      \
	int hook##family(struct bpf_sock_addr *ctx)       \
	{                                                 \
		struct flow_key from = read##family(ctx); \
		restore(ctx, &from);                      \
		write##family(ctx, &from);                \
		return ALLOW;                             \
	}

#define BIND(family)                                      \
	SEC("cgroup/bind" #family)                        \
	int bind##family(struct bpf_sock_addr *ctx)       \
	{                                                 \
		struct flow_key to = read##family(ctx);   \
		return check_bind(ctx, &to);              \
	}

AIM(connect, 4, false)
AIM(connect, 6, false)
AIM(sendmsg, 4, true)
AIM(sendmsg, 6, true)
RESTORE(recvmsg, 4)
RESTORE(recvmsg, 6)
RESTORE(getpeername, 4)
RESTORE(getpeername, 6)
BIND(4)
BIND(6)

// Raw, ICMP, SCTP and MPTCP sockets would pass by the hooks above.
SEC("cgroup/sock_create")
int sock_create(struct bpf_sock *sk)
{
	__u64 run_id = run_of(current_task());
	struct run *run = bpf_map_lookup_elem(&runs, &run_id);
	bool tcp = sk->type == SOCK_STREAM && sk->protocol == IPPROTO_TCP;
	bool udp = sk->type == SOCK_DGRAM && sk->protocol == IPPROTO_UDP;

	if (for_attached && !run_id)
		return ALLOW;
	if (for_attached && run)
		note_peers((__u64)network_of_socket(sk), run->sandbox);
	return run && (tcp || (udp && claim_socket(sk, run_id, run))) ? ALLOW : DENY;
}

SEC("cgroup/sock_release")
int sock_release(struct bpf_sock *sk)
{
	struct socket_state *state;

	if (sk->type == SOCK_STREAM)
		close_unused_conn(bpf_get_socket_cookie(sk));
	else if ((state = bpf_sk_storage_get(&sockets, sk, NULL, 0)))
		bpf_map_delete_elem(&askers, &state->flow);
	return ALLOW;
}

SEC("sockops")
int track_flows(struct bpf_sock_ops *ops)
{
	if (ops->op == BPF_SOCK_OPS_TCP_CONNECT_CB)
		note_connect(ops);
	else if (ops->op == BPF_SOCK_OPS_STATE_CB && ops->args[1] == BPF_TCP_CLOSE)
		note_close(ops, ops->args[0] == BPF_TCP_SYN_SENT);
	return ALLOW;
}

SEC("cgroup_skb/egress")
int egress(struct __sk_buff *skb)
{
	return check_egress(skb) ? ALLOW : DENY;
}

SEC("cgroup_skb/ingress")
int ingress(struct __sk_buff *skb)
{
	return check_ingress(skb);
}

// Keeps attached workloads from the sockets that no cgroup hook sees, such as packet sockets, which Docker allows by default.
// The kernel lets a program refuse this call also where the BPF security module is off.
SEC("fmod_ret/security_socket_create")
int check_family(__u64 *args)
{
	struct task_struct *task = current_task();
	int family = args[0], is_kernels = args[3], verdict = args[4];

	if (verdict)
		return -EPERM;
	if (is_kernels || family == AF_UNIX || family == AF_INET || family == AF_INET6 || family == AF_NETLINK || family == AF_ALG)
		return 0;
	return attachment_of(BPF_CORE_READ(task, cgroups, dfl_cgrp)) ? -EPERM : 0;
}

// A command that runs as root owns the disks' device files, and could read any file through them.
SEC("cgroup/dev")
int open_device(struct bpf_cgroup_dev_ctx *device)
{
	return device->access_type & BPF_DEVCG_DEV_BLOCK ? DENY : ALLOW;
}

SEC("tp_btf/sched_process_exec")
int on_exec(__u64 *args)
{
	struct task_struct *task = current_task();
	__u64 run_id = run_of(task);
	struct run *run = bpf_map_lookup_elem(&runs, &run_id);

	if (run && run->attached) // so that a container can be called before it has made a socket
		note_peers((__u64)BPF_CORE_READ(task, nsproxy, net_ns), run->sandbox);
	note_exec(task, run_id, (struct linux_binprm *)args[2]);
	return 0;
}

SEC("tp_btf/sched_process_exit")
int on_exit(__u64 *args)
{
	note_exit(current_task());
	return 0;
}

SEC("tp_btf/sys_exit")
int on_call_end(__u64 *args)
{
	long result = args[1];

	if (result < 0)
		note_failed_call((struct pt_regs *)args[0], -result);
	return 0;
}

SEC("cgroup/connect_unix")
int abstract_connect(struct bpf_sock_addr *ctx)
{
	return check_abstract_name(ctx);
}

SEC("cgroup/sendmsg_unix")
int abstract_send(struct bpf_sock_addr *ctx)
{
	return check_abstract_name(ctx);
}

// The last argument of an LSM program is the verdict of the one before it.
SEC("lsm/unix_stream_connect")
int unix_connect(__u64 *args)
{
	return (int)args[3] ? -EACCES : check_unix_peer((struct sock *)args[1]);
}

SEC("lsm/unix_may_send")
int unix_send(__u64 *args)
{
	return (int)args[2] ? -EACCES : check_unix_peer(BPF_CORE_READ((struct socket *)args[1], sk));
}

// Not attached: the agent runs it, with a route after an Ethernet header as the packet.
SEC("tc")
int owns_listener(struct __sk_buff *question)
{
	struct flow_key flow = {};
	struct route route;

	if (bpf_skb_load_bytes(question, ETHERNET_HEADER_BYTES, &route, sizeof(route)))
		return false;
	flow.server = route.address;
	flow.server_port = route.port;
	return owner_of(question, true, &flow, route.sandbox) == SAME_SANDBOX;
}

// Not attached: the agent runs it in a container's namespace, with a sandbox after an Ethernet header as the packet.
SEC("tc")
int note_network(struct __sk_buff *question)
{
	struct task_struct *task = current_task();
	__u64 sandbox;

	if (!bpf_skb_load_bytes(question, ETHERNET_HEADER_BYTES, &sandbox, sizeof(sandbox)))
		note_peers((__u64)BPF_CORE_READ(task, nsproxy, net_ns), sandbox);
	return 0;
}

// Not attached: the agent runs it, with a description after an Ethernet header as the packet.
SEC("tc")
int describe(struct __sk_buff *question)
{
	struct description answer;
	struct path *path;

	if (bpf_skb_load_bytes(question, ETHERNET_HEADER_BYTES, &answer, sizeof(answer)))
		return false;
	path = path_of(current_task(), answer.descriptor);
	if (!path)
		return false;
	read_file_id(&answer.file, BPF_CORE_READ(path, dentry, d_inode));
	read_place(&answer.place, path);
	return !bpf_skb_store_bytes(question, ETHERNET_HEADER_BYTES, &answer, sizeof(answer), 0);
}

// Not attached: the agent runs it on what a relayed client sent, each packet after an Ethernet header.
SEC("tc")
int try_opening(struct __sk_buff *packet)
{
	__u32 first = 0;
	struct trial *trial = bpf_map_lookup_elem(&trials, &first);

	if (!trial)
		return STAGE_REFERRED;
	trial->stream.at = ETHERNET_HEADER_BYTES;
	trial->stream.end = packet->len;
	if (trial->stream.stage < STAGE_TLS)
		read_opening(packet, &trial->stream, &trial->permit);
	return trial->stream.stage;
}
