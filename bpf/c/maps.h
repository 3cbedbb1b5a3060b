// What the hooks and the agent share. Ports are in host order.
#pragma once

#include "kernel.h"

#define MAX_RUNS 4096
#define CHAIN_LENGTH 33 // a program and 32 ancestors
#define PATH_BYTES 4096
#define NAME_BYTES 256
// How many bytes of a direct connection may pass before the hook can tell what they are.
#define PREFIX_BYTES 64
#define CHUNK_BYTES 2048
#define QUERY_BYTES 1024
#define SOCKET_EVENT_BYTES (1 << 23)

// Each run's share of the maps, so that one cannot fill them for the others.
#define SCRIPTS_PER_RUN 2048
#define COUNTERS_PER_RUN 4096
#define CONNS_PER_RUN 4096
// And of the agent's queues, in a period of 2^28 ns: about a quarter of a second.
#define CALLS_PER_PERIOD 2048
#define PERIOD_BITS 28

// The sizes that the agent needs too. Unlike a macro, an enum gets into the generated Go.
enum size {
	// A socket's cookie picks a row of conns. With all of its places taken, the socket goes by the relay.
	CONN_ROWS = 1 << 14,
	CONN_PLACES = 2,
	PHASE_BITS = 2,
	PATHS_PER_RUN = 2048,
	// The relay's port in a foreign namespace, which the hooks must know before the agent listens there.
	// No service has it assigned, and the kernel gives it to no socket that asks for any port.
	FOREIGN_RELAY_PORT = 4,
	// Added to an attempt's protocol: it is a call from the network, and the address is the listener's.
	INBOUND = 0x80,
	FILE_CALLS = 512, // more than any system call's number
};

// An IPv6 address, or an IPv4 address in its mapped form.
struct address {
	__u32 word[4];
};

struct run {
	__u64 sandbox;
	__u64 routes; // whose routes it goes by: its sandbox's, or its own
	__u16 proxy_port; // as in the run's environment, which outlives an agent
	__u8 relay_all; // the agent may hold or learn what no rule matches
	__u8 attached; // something else has made its cgroup, and it may have sockets from before
	__u8 pad[4];
};

// Written by the hooks, where struct run is written by the agent.
struct usage {
	__u64 paths_added;
	__u64 scripts;
	__u64 counters;
	__u64 lost_denials;
	__u64 period;
	__u64 calls; // connections and queries to the agent in that period
	__u64 throttled;
	__s64 conns; // a cgroup that is attached anew closes some that it has not counted
	__u64 shares_pages; // it has begun a connection with bytes that it could still change
};

enum service { PROXY, RELAY, RESOLVER_TCP, RESOLVER_UDP };

struct service_key {
	__u64 network; // the cookie of a network namespace
	__u64 service;
};

// Where one of the agent's services listens in the host's namespace, on 127.0.0.1 and on ::1.
struct ports {
	__u16 v4;
	__u16 v6;
};

// A destination that some rule might allow. The zero address stands for any.
struct route {
	__u64 sandbox;
	struct address address;
	__u16 port;
	__u8 pad[6];
};

// The parts of a path from the last to the first, each ending in NUL.
struct path_text {
	__u64 run;
	__u32 length;
	__u32 state;
	char parts[PATH_BYTES + NAME_BYTES];
};

// The last two are ready too, but are from an inner sandbox, and have an origin.
enum path_state { PATH_FILLING, PATH_READY, PATH_BROKEN, PATH_INNER_PROGRAM, PATH_INNER_SCRIPT };

// Equal only for one file. The numbers alone are not enough, as a sandbox can choose those of its own file systems.
struct file_id {
	__u64 inode, filesystem; // addresses
	__u64 number, generation;
};

// A folder on one mount. It changes with each mount and unmount in that mount's namespace.
struct place {
	__u64 mount, dentry; // addresses
	__u64 mount_changes;
};

// A process in an inner sandbox, as it was when a path of its was noted.
struct origin {
	__u64 run;
	__u64 pid;
	struct file_id program;
	struct place root, folder;
};

// The agent's question about one of its own descriptors, and the answer.
struct description {
	__u64 descriptor;
	struct file_id file;
	struct place place;
};

struct attempt_key {
	__u64 run;
	__u64 chain_hash;
	struct address address;
	__u16 port;
	__u8 protocol;
	__u8 pad[5];
};

// Who tried to reach what. The ids are keys of paths; zero is unknown, or none.
struct attempt {
	struct attempt_key key;
	__u64 count;
	__u64 cgroup; // the process's own
	__u64 programs[CHAIN_LENGTH];
	__u64 scripts[CHAIN_LENGTH];
};

// A conversation with the agent, as the agent sees it.
struct flow_key {
	struct address client;
	struct address server;
	__u16 client_port;
	__u16 server_port;
};

// Blanks, word and line are the parts of a first line of text. From STAGE_TLS on, the hook reads no more itself.
enum stage { STAGE_START, STAGE_BLANKS, STAGE_WORD, STAGE_LINE, STAGE_TLS, STAGE_OTHER, STAGE_REFERRED };

// What a direct connection has sent so far.
struct stream {
	__u64 recent; // the last five bytes
	// Sequence numbers: of the first byte, of the first that has not been read, and of the first that the server lacks.
	__u32 start, next, acknowledged;
	__u32 at, end; // in the packet; here and not on the stack, so that the verifier does not count the loops
	__u8 stage;
	__u8 begun;
	__u8 reported; // the agent knows that it is referred
	__u8 awaits_server; // its next packet waits until the server has the agent's copy
};

// Names a direct connection. A socket can make several, one after another.
struct stream_key {
	__u64 cookie;
	__u32 start;
	__u32 pad;
};

// The agent's answer on a referred connection.
struct clearance {
	__u32 until; // the sequence number of the first byte that may not pass yet
	__u32 is_final; // the rest needs no check
};

enum socket_change {
	SOCKET_CONNECTING, // its SYN to the relay is held; a connect_event
	SOCKET_ABANDONED, // it has stopped waiting for that
	SOCKET_FAILED, // its direct connect has failed
	SOCKET_REFERRED, // a bytes_event
	SOCKET_ACKNOWLEDGED, // the server has the agent's copy of what was referred
	SOCKET_QUERY, // a query_event
};

struct socket_event {
	__u32 change;
	__u32 error;
	__u64 permit;
	struct flow_key flow;
	__u8 header[60]; // TCP's
	__u32 network; // the inode of a foreign namespace, or zero
	__u32 pad;
};

struct connect_event {
	struct socket_event socket;
	struct attempt attempt;
};

// A DNS query over UDP in a foreign namespace.
struct query_event {
	struct socket_event socket;
	__u64 run;
	__u64 cgroup;
	struct address server; // the one that was asked
	__u64 length;
	__u8 bytes[QUERY_BYTES];
};

struct peer_key {
	__u64 sandbox;
	struct address address;
};

// The network namespace that had an address when it was last seen.
struct peer {
	__u64 network; // an address
	__u64 cookie;
};

enum bytes_flag { BYTES_FIRST = 1, BYTES_END = 2, BYTES_SHARED = 4, BYTES_UNREADABLE = 8 };

// The next bytes of a referred connection. Each byte is in one event.
struct bytes_event {
	struct socket_event socket;
	struct stream_key stream;
	__u32 acknowledged; // as the server says
	__u32 oldest_unacknowledged; // as the socket believes
	__u32 segment_bytes;
	__u16 flags;
	__u16 length;
	__u8 bytes[CHUNK_BYTES];
};

// A TCP socket gets this when it connects, unless it goes direct.
struct socket_state {
	__u64 sandbox;
	__u64 run;
	__u64 network;
	struct address original; // where the program believes that it is connected
	struct flow_key flow;
	__u16 original_port;
	__u8 redirected;
	__u8 of_agent;
	__u8 to_peer;
	__u8 has_sent;
	__u8 relayed; // it is redirected to the relay
	__u8 pad;
	__u32 foreign_network; // the inode of an attached workload's namespace, or zero for the host's
	struct attempt attempt; // its latest; per-CPU scratch is not safe under preemption
};

struct script {
	__u64 id;
	__u64 start_time;
	__u64 run_by_env;
	struct path_text text;
};

struct name_key {
	__u64 sandbox;
	struct address address;
};

struct name {
	__u8 text[NAME_BYTES];
};

// Sends the attempts with one key straight to a permit's server.
struct shortcut {
	__u64 permit;
	__u64 until; // by CLOCK_BOOTTIME
};

// Lets connections to one server go on. It outlasts its shortcut.
struct permit {
	__u64 opened;
	__u64 closed;
	struct address server;
	__u32 name_length;
	struct name name;
	__u32 pad;
	struct attempt_key key; // of its shortcut
};

// A conn is aimed until its socket has a source port. A closed one is free for any other socket.
enum phase { CONN_CLOSED, CONN_AIMED, CONN_OPEN };

// All that is kept of a direct connection.
struct conn {
	__u64 holder; // the socket's cookie, and below it the phase
	__u64 permit;
	__u64 run; // zero once closed
	__u8 prefix[PREFIX_BYTES];
	struct stream stream;
	struct address original;
	struct flow_key flow;
	__u32 pad;
};

struct trial {
	struct stream stream;
	struct permit permit;
};

// A Unix socket of the host that a run may reach.
struct socket_file {
	__u64 run;
	__u64 device;
	__u64 inode;
};

enum call_kind {
	CALL_OTHER,
	CALL_OPEN, // its flags follow the path
	CALL_OPEN_HOW, // a struct open_how follows it
	CALL_EXECUTE,
	CALL_CHANGE, // of a file, and not of its name
	CALL_NAME, // adds, removes or renames one
	CALL_BIND, // in these two the path is in an address, and its length follows
	CALL_CONNECT,
	CALL_SEND_MESSAGE, // it is in a struct msghdr
	CALL_CLONE, // it has no path, and its first argument may ask for a user namespace
};

// Which arguments of a system call name files. Positions count from 1, and zero is none.
struct file_call {
	__u8 kind;
	__u8 descriptor, path;
	__u8 new_descriptor, new_path; // of a rename
	__u8 pad[3];
};

enum file_use { USE_NONE, USE_READ, USE_WRITE, USE_FOLDER, USE_REACH, USE_NAMESPACE };

// A run whose refused files are reported. The agent writes it once, and the hook from then on.
struct file_watch {
	__u64 reports_forbidden;
	__u64 busy_until; // when its rate will have paid for what it has reported
	__u64 counters;
	__u64 repeats; // the sum of its counters
	__u64 lost;
};

// As an event, it ends with the last part of its path.
struct file_refusal {
	__u64 id; // a hash of the rest
	__u32 error;
	__u16 use;
	__u8 has_counter;
	__u8 is_inner;
	struct attempt by;
	struct path_text text;
};

#define MAP(name, kind, key_type, value_type, size, flags) \
	struct {                                           \
		__uint(type, BPF_MAP_TYPE_##kind);         \
		__type(key, key_type);                     \
		__type(value, value_type);                 \
		__uint(max_entries, size);                 \
		__uint(map_flags, flags);                  \
		__uint(pinning, LIBBPF_PIN_BY_NAME);       \
	} name SEC(".maps")

#define TABLE(name, key, value, size) MAP(name, HASH, key, value, size, BPF_F_NO_PREALLOC)

TABLE(runs, __u64, struct run, MAX_RUNS); // by the id of a command's cgroup, or of an attachment
// The run of each attached cgroup, by its key. A top-level cgroup's key is its id, and it has zero if only some below it are attached.
TABLE(attachments, __u64, __u64, 2 * MAX_RUNS);
MAP(peers, LRU_HASH, struct peer_key, struct peer, 1 << 13, 0);
TABLE(usages, __u64, struct usage, MAX_RUNS);
TABLE(services, struct service_key, struct ports, 256);
TABLE(reclaimed, __u64, __u64, MAX_RUNS); // how many of a run's paths the agent has removed
TABLE(routes, struct route, __u8, 1 << 19);
TABLE(fallbacks, __u64, __u8, 2 * MAX_RUNS); // the sets of routes that are incomplete, so that every destination counts as routed
TABLE(paths, __u64, struct path_text, 1 << 16);
TABLE(scripts, __u32, struct script, 1 << 18); // by process id
TABLE(origins, __u64, struct origin, 1 << 16); // by the id of a path
TABLE(denials, struct attempt_key, struct attempt, 1 << 17);
TABLE(flows, struct flow_key, struct attempt, 1 << 16);
MAP(askers, LRU_HASH, struct flow_key, __u64, 1 << 15, 0); // the run behind a UDP socket that asks the resolver
TABLE(socket_files, struct socket_file, __u8, 1 << 16);
TABLE(shortcuts, struct attempt_key, struct shortcut, 1 << 16);
TABLE(permits, __u64, struct permit, 1 << 16);
TABLE(clearances, struct stream_key, struct clearance, CONN_ROWS * CONN_PLACES);
MAP(conns, ARRAY, __u32, struct conn, CONN_ROWS * CONN_PLACES, BPF_F_MMAPABLE);
MAP(trials, ARRAY, __u32, struct trial, 1, 0);
MAP(lsm_called, ARRAY, __u32, __u32, 1, 0); // LSM programs attach even where the kernel never calls them
MAP(udp_callers, LRU_HASH, struct flow_key, __u8, 4096, 0);
MAP(blank, ARRAY, __u32, struct script, 1, 0); // zeroes, too many for the stack
MAP(sockets, SK_STORAGE, int, struct socket_state, 0, BPF_F_NO_PREALLOC);

// Only the agent uses these. They are pinned with the rest, for the next agent.
TABLE(names, struct name_key, struct name, 1 << 18);
TABLE(settled, struct attempt_key, __u64, 1 << 17);

#define RING(name, size)                             \
	struct {                                     \
		__uint(type, BPF_MAP_TYPE_RINGBUF);  \
		__uint(max_entries, size);           \
		__uint(pinning, LIBBPF_PIN_BY_NAME); \
	} name SEC(".maps")

RING(events, 1 << 22); // denials
// A ring of its own, so that no connect waits behind a flood of denials.
RING(socket_events, SOCKET_EVENT_BYTES);

// These are not pinned: like the hook on files, they last as long as one agent.
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 22);
} file_events SEC(".maps");

#define UNPINNED(name, kind, key_type, value_type, size, flags) \
	struct {                                                \
		__uint(type, BPF_MAP_TYPE_##kind);              \
		__type(key, key_type);                          \
		__type(value, value_type);                      \
		__uint(max_entries, size);                      \
		__uint(map_flags, flags);                       \
	} name SEC(".maps")

UNPINNED(file_watches, HASH, __u64, struct file_watch, MAX_RUNS, BPF_F_NO_PREALLOC);
UNPINNED(file_repeats, HASH, __u64, __u64, 1 << 16, BPF_F_NO_PREALLOC); // by a refusal's id
// The kernel never runs a tracepoint's program twice at once on one processor.
UNPINNED(file_scratch, PERCPU_ARRAY, __u32, struct file_refusal, 1, 0);

// These put types into the object, for the Go side.
const struct connect_event *const connect_event_type __attribute__((unused, used)) = NULL;
const struct bytes_event *const bytes_event_type __attribute__((unused, used)) = NULL;
const struct query_event *const query_event_type __attribute__((unused, used)) = NULL;
const struct description *const description_type __attribute__((unused, used)) = NULL;
const enum socket_change *const socket_change_type __attribute__((unused, used)) = NULL;
const enum bytes_flag *const bytes_flag_type __attribute__((unused, used)) = NULL;
const enum size *const size_type __attribute__((unused, used)) = NULL;
const enum service *const service_type __attribute__((unused, used)) = NULL;
const enum path_state *const path_state_type __attribute__((unused, used)) = NULL;
const enum stage *const stage_type __attribute__((unused, used)) = NULL;
const enum phase *const phase_type __attribute__((unused, used)) = NULL;
const enum call_kind *const call_kind_type __attribute__((unused, used)) = NULL;
const enum file_use *const file_use_type __attribute__((unused, used)) = NULL;
