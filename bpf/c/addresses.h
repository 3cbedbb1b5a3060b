// Kinds of addresses, and of network namespaces.
#pragma once

#include "maps.h"

static __always_inline struct address from_v4(__u32 v4)
{
	return (struct address){ { 0, 0, bpf_htonl(0xffff), v4 } };
}

static __always_inline bool is_v4(const struct address *a)
{
	return !(a->word[0] | a->word[1]) && a->word[2] == bpf_htonl(0xffff);
}

static __always_inline bool is_unspecified(const struct address *a)
{
	return !a->word[3] && (is_v4(a) || !(a->word[0] | a->word[1] | a->word[2]));
}

// 127.0.0.1 or ::1.
static __always_inline bool is_localhost(const struct address *a)
{
	if (is_v4(a))
		return a->word[3] == bpf_htonl(INADDR_LOOPBACK);
	return !(a->word[0] | a->word[1] | a->word[2]) && a->word[3] == bpf_htonl(1);
}

static __always_inline bool is_loopback(const struct address *a)
{
	return is_localhost(a) || (is_v4(a) && bpf_ntohl(a->word[3]) >> 24 == IN_LOOPBACKNET);
}

static __always_inline struct address localhost_like(const struct address *a)
{
	return is_v4(a) ? from_v4(bpf_htonl(INADDR_LOOPBACK)) : (struct address){ { 0, 0, 0, bpf_htonl(1) } };
}

static __always_inline struct ports *ports_of(__u64 network, enum service service)
{
	struct service_key key = { network, service };

	return bpf_map_lookup_elem(&services, &key);
}

// Whether a namespace is the host's: the one in which the agent runs.
static __always_inline bool is_hosts(struct net *network)
{
	return ports_of(BPF_CORE_READ(network, net_cookie), RELAY);
}
