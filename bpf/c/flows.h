// A socket gets its source port only after the connect hook. From then on the agent can
// find it: one for the proxy or the resolver in flows, until it accepts, and a direct one in conns.
#pragma once

#include "direct.h"

// Notes the socket's addresses, and asks to be told when it closes. The server is read from the
// socket, because a later connect hook, such as a load balancer's, may have changed it.
static __always_inline void follow(struct bpf_sock_ops *ops, const struct bpf_sock *sk, struct flow_key *flow, const struct address *original)
{
	flow->client = (struct address){ { sk->src_ip6[0], sk->src_ip6[1], sk->src_ip6[2], sk->src_ip6[3] } };
	flow->server = (struct address){ { sk->dst_ip6[0], sk->dst_ip6[1], sk->dst_ip6[2], sk->dst_ip6[3] } };
	if (is_v4(original)) {
		flow->client = from_v4(ops->local_ip4);
		flow->server = from_v4(ops->remote_ip4);
	}
	flow->client_port = ops->local_port;
	flow->server_port = bpf_ntohl(ops->remote_port);
	bpf_sock_ops_cb_flags_set(ops, ops->bpf_sock_ops_cb_flags | BPF_SOCK_OPS_STATE_CB_FLAG);
}

static __always_inline void note_connect(struct bpf_sock_ops *ops)
{
	__u64 cookie = bpf_get_socket_cookie(ops);
	struct conn *conn = conn_of(cookie);
	struct bpf_sock *sk = ops->sk;
	struct socket_state *state;

	if (!sk)
		return;
	if (conn) {
		if (is_in_phase(conn, cookie, CONN_AIMED)) {
			follow(ops, sk, &conn->flow, &conn->original);
			enter_phase(conn, cookie, CONN_OPEN);
		}
		return;
	}
	state = bpf_sk_storage_get(&sockets, sk, NULL, 0);
	if (!state || !state->redirected)
		return;
	follow(ops, sk, &state->flow, &state->original);
	if (!state->relayed)
		bpf_map_update_elem(&flows, &state->flow, &state->attempt, BPF_ANY);
}

// Returns why a connect has failed, or zero if its program gave up.
static __always_inline int error_of(struct bpf_sock *sk)
{
	struct sock *inner = inner_socket(sk);

	return BPF_CORE_READ(inner, sk_err);
}

static __always_inline void note_close(struct bpf_sock_ops *ops, bool failed)
{
	__u64 cookie = bpf_get_socket_cookie(ops);
	struct conn *conn = conn_of(cookie);
	struct bpf_sock *sk = ops->sk;
	struct socket_state *state;

	if (conn) {
		if (!is_in_phase(conn, cookie, CONN_OPEN))
			return;
		if (failed) {
			end_shortcut(conn);
			tell_agent(SOCKET_FAILED, &conn->flow, 0, conn->permit, error_of(sk));
		}
		close_conn(conn, cookie);
		return;
	}
	state = failed && sk ? bpf_sk_storage_get(&sockets, sk, NULL, 0) : NULL;
	if (!state || !state->redirected)
		return;
	if (state->relayed)
		tell_agent(SOCKET_ABANDONED, &state->flow, state->foreign_network, 0, 0);
	else
		bpf_map_delete_elem(&flows, &state->flow);
}
