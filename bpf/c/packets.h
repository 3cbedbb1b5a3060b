// The last word on each packet: nothing enters or leaves but over loopback, or on a permit.
// An attached workload also keeps the sockets that it had, and may answer its callers.
#pragma once

#include "direct.h"
#include "foreign.h"
#include "identity.h"
#include "listeners.h"
#include "report.h"

// Reads a UDP packet's addresses, with its sender as the client. It returns where the payload begins, or zero.
static __always_inline __u32 read_datagram(struct __sk_buff *skb, struct flow_key *flow)
{
	__u32 header_bytes = 40, v4[2];
	__u16 ports[2];
	__u8 start[8];

	if (bpf_skb_load_bytes_relative(skb, 0, start, sizeof(start), BPF_HDR_START_NET))
		return 0;
	if (start[0] >> 4 == 4) {
		header_bytes = (start[0] & 0xf) * 4;
		if (bpf_skb_load_bytes_relative(skb, 12, v4, sizeof(v4), BPF_HDR_START_NET))
			return 0;
		flow->client = from_v4(v4[0]);
		flow->server = from_v4(v4[1]);
	} else if (start[6] != IPPROTO_UDP || // an extension header would pose as the ports
		   bpf_skb_load_bytes_relative(skb, 8, flow, 2 * sizeof(struct address), BPF_HDR_START_NET)) {
		return 0;
	}
	if (bpf_skb_load_bytes(skb, header_bytes, ports, sizeof(ports)))
		return 0;
	flow->client_port = bpf_ntohs(ports[0]);
	flow->server_port = bpf_ntohs(ports[1]);
	return header_bytes + UDP_HEADER_BYTES;
}

static __always_inline struct bpf_sock *socket_of(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	return sk ? bpf_sk_fullsock(sk) : NULL;
}

// Drops a SYN to the relay, and copies it to the agent. The agent sends it on once it has reached the
// real server, so connect succeeds or fails as it would outside. Without room in the ring, TCP tries again.
static __noinline int hold_syn(struct __sk_buff *skb, const struct socket_state *state)
{
	struct flow_key relay = { .server = state->flow.server, .server_port = state->flow.server_port };
	enum owner owner = is_foreign(state) ? AGENT : owner_of(skb, true, &relay, state->sandbox);
	struct connect_event *event;

	if (owner != AGENT)
		return owner == NOBODY; // the agent has gone, and the kernel refuses the connect
	event = bpf_ringbuf_reserve(&socket_events, sizeof(*event), 0);
	if (!event)
		return DENY;
	event->socket.change = SOCKET_CONNECTING;
	event->socket.flow = state->flow;
	event->socket.network = state->foreign_network;
	event->attempt = state->attempt;
	copy_tcp_header(skb, &event->socket);
	bpf_ringbuf_submit(event, 0);
	return DENY;
}

// Judges the SYN of an attached workload's socket that the connect hook has let go as it was aimed.
// With IP options it could name a first hop that nobody has judged, and with a false source have its answer sent anywhere.
static __noinline bool may_open(struct __sk_buff *skb, struct bpf_sock *sk, const struct socket_state *state)
{
	struct address source = source_of(sk, skb->protocol == bpf_htons(ETH_P_IP));
	struct segment segment;

	if (is_foreign(state) && !is_own_address(sk, &source))
		return false;
	return skb->ifindex == LOOPBACK_IFINDEX || (state->to_peer && read_segment(skb, &segment));
}

static __always_inline int check_egress(struct __sk_buff *skb)
{
	bool attached = for_attached, local = skb->ifindex == LOOPBACK_IFINDEX;
	__u64 cookie = bpf_get_socket_cookie(skb);
	struct conn *conn = conn_of(cookie);
	struct socket_state *state;
	struct flow_key flow = {};
	struct bpf_sock *sk;
	__u32 payload_at;

	if (conn)
		return may_send_directly(skb, conn, cookie);
	sk = socket_of(skb);
	if (!sk)
		return local || attached;
	state = bpf_sk_storage_get(&sockets, sk, NULL, 0);
	if (sk->type == SOCK_STREAM) {
		if (attached && state && !state->redirected && sk->state == BPF_TCP_SYN_SENT)
			return may_open(skb, sk, state);
		if (!state || !state->redirected)
			return local || attached;
		if (state->relayed && sk->state == BPF_TCP_SYN_SENT)
			return local && hold_syn(skb, state);
		note_shared_pages(skb, state);
		return local;
	}
	if (!state)
		return attached;
	if (is_unattached(sk)) // it is the agent's, or its workload has been detached
		return ALLOW;
	if (!attached && is_in_inner_network(sk))
		return local;
	payload_at = read_datagram(skb, &flow);
	if (!payload_at)
		return DENY;
	if (attached && !local && bpf_map_lookup_elem(&udp_callers, &flow))
		return ALLOW;
	if (local && is_aimed_at_itself(state, &flow)) {
		if (!may_call_agent(state->run))
			return DENY;
		copy_query(skb, state, &flow, payload_at);
		return ALLOW;
	}
	if (is_foreign(state)) {
		if (!is_own_address(sk, &flow.client)) // its receiver could answer to any address
			return DENY;
		if (local)
			return !is_dockers_resolver(&flow.server);
		if (may_send_to_peer(sk, state, &flow.server))
			return ALLOW;
	} else if (local && is_loopback(&flow.server)) {
		enum owner owner = owner_of(skb, false, &flow, state->sandbox);

		if (owner == AGENT) {
			if (!may_call_agent(state->run))
				return DENY;
			if (state->flow.client_port != flow.client_port || state->flow.client.word[3] != flow.client.word[3] ||
			    state->flow.server_port != flow.server_port)
				bpf_map_delete_elem(&askers, &state->flow);
			state->flow = flow;
			return !bpf_map_update_elem(&askers, &flow, &state->run, BPF_ANY);
		}
		if (owner == NOBODY)
			return DENY;
		if (owner == SAME_SANDBOX || bpf_map_lookup_elem(&udp_callers, &flow))
			return ALLOW;
	}
	report(state->run, identify(state, attached, &flow.server, flow.server_port, IPPROTO_UDP));
	return DENY;
}

// Counts a packet from the network for a run's listener. All callers share one counter, so that
// they can neither fill the run's share nor add to its lost denials.
static __always_inline void report_caller(struct bpf_sock *sk, __u64 run_id)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &run_id);
	struct run *run = bpf_map_lookup_elem(&runs, &run_id);
	struct socket_state *state;
	struct attempt *attempt;

	if (!run || !usage || usage->counters >= COUNTERS_PER_RUN / 2 || is_in_inner_network(sk))
		return;
	if (sk->state != (sk->type == SOCK_STREAM ? BPF_TCP_LISTEN : BPF_TCP_CLOSE)) // it is connected
		return;
	state = claim_socket(sk, run_id, run);
	if (!state)
		return;
	attempt = &state->attempt;
	if (!(attempt->key.protocol & INBOUND)) { // it was never bound, or has been refused a datagram since
		attempt->key.run = run_id;
		attempt->key.address = (struct address){};
		attempt->key.protocol = sk->protocol | INBOUND;
	}
	attempt->key.port = sk->src_port;
	report(run_id, attempt);
}

// A UDP server in a sandbox may answer whoever called it from the host.
static __always_inline int check_ingress(struct __sk_buff *skb)
{
	bool attached = for_attached, local = skb->ingress_ifindex == LOOPBACK_IFINDEX;
	__u64 cookie = bpf_get_socket_cookie(skb);
	struct conn *conn = conn_of(cookie);
	struct socket_state *state;
	struct flow_key call = {};
	struct bpf_sock *sk;
	__u32 payload_at;
	__u8 seen = 1;

	if (conn)
		return may_receive_directly(skb, conn, cookie) || local ? ALLOW : DENY;
	sk = socket_of(skb);
	if (!local && !attached) {
		if (sk)
			report_caller(sk, bpf_skb_cgroup_id(skb));
		return DENY;
	}
	// A caller in an inner network could take the address of any server of the host.
	if (!sk || sk->type != SOCK_DGRAM || (!attached && is_in_inner_network(sk)) || is_unattached(sk))
		return ALLOW;
	state = bpf_sk_storage_get(&sockets, sk, NULL, 0);
	payload_at = read_datagram(skb, &call);
	if (local && state && is_aimed_at_itself(state, &call))
		return is_answer(skb, payload_at) ? ALLOW : DENY;
	// Such a caller may be the workload itself, under an address that it would like to send to.
	if (local && attached && (foreign_network_of(sk) || !is_loopback(&call.client)))
		return ALLOW;
	if (attached && state && may_send_to_peer(sk, state, &call.client)) // but only while it is one
		return ALLOW;
	if (payload_at && !(state && call.client_port == service_port(state, RESOLVER_UDP, &call.client))) {
		struct flow_key answer = { call.server, call.client, call.server_port, call.client_port };

		bpf_map_update_elem(&udp_callers, &answer, &seen, BPF_ANY);
	}
	return ALLOW;
}
