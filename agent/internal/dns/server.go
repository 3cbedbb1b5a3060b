package dns

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/internal/access"
)

// MaxQueryBytes is the size of the largest query that is read.
const MaxQueryBytes = 4096

const (
	// A sandbox's share of the queries that wait: for their turn, and for the host's servers.
	maxQueued, maxForwarded = 4096, 64
	forwardTimeout          = 10 * time.Second
)

// Resolver answers the queries of one run.
type Resolver struct {
	Zone *Zone
	// Search is how an attached workload's resolver completes names.
	Search Search
	// RuleGives reports whether a rule has exactly this name.
	RuleGives func(name string) bool
	// OnlyIPv6 reports whether the host has no IPv4 address.
	OnlyIPv6 func() bool
	// Forward asks the host's servers.
	Forward func(ctx context.Context, name string, kind uint16) (*dns.Msg, error)
	// OverLimit is called for each query that is dropped.
	OverLimit func()
	// AuthorizeLookUp judges a look-up of a host's service, and reports a refusal. If it is nil, only RuleGives counts.
	AuthorizeLookUp func(asker access.Subject, host string, port uint16) bool
	// Loopback returns the loopback addresses that a name is answered with, if any. It may be nil.
	Loopback func(name string) []netip.Addr
	// IsInternal reports whether no outsider would see a query for a name. If it is nil, no [Runtime] is asked.
	IsInternal func(name string) bool
	// OnUnlisted is called, unless it is nil, before a name that no rule gives gets an address.
	OnUnlisted func(name string)

	services recentHosts
}

// A queue works off one sandbox's datagrams in turn, so that a flood of them delays no other sandbox.
type queue struct {
	mu        sync.Mutex
	waiting   []func()
	isWorking bool
	forwarded atomic.Int32
}

// add returns false if the queue is full.
func (q *queue) add(task func()) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) >= maxQueued {
		return false
	}
	q.waiting = append(q.waiting, task)
	if !q.isWorking {
		q.isWorking = true
		go q.work()
	}
	return true
}

func (q *queue) work() {
	for {
		q.mu.Lock()
		tasks := q.waiting
		q.waiting, q.isWorking = nil, len(tasks) > 0
		q.mu.Unlock()
		if len(tasks) == 0 {
			return
		}
		for _, task := range tasks {
			task()
		}
	}
}

// ServeDatagram returns at once, and calls send later, unless the query is dropped. runtime is nil outside containers.
func (r *Resolver) ServeDatagram(ctx context.Context, query []byte, runtime Runtime, send func(reply []byte)) {
	pack := func(reply *dns.Msg) {
		isTruncated := reply.Truncated
		reply.Truncate(dns.MinMsgSize)
		reply.Truncated = reply.Truncated || isTruncated
		if wire, err := reply.Pack(); err == nil {
			send(wire)
		}
	}
	isQueued := r.Zone.queries.add(func() {
		switch reply, forward := r.answer(query, nil, runtime); {
		case reply == nil:
		case forward == nil:
			pack(reply)
		case r.beginForward():
			go func() {
				r.endForward(ctx, forward)
				pack(reply)
			}()
		}
	})
	if !isQueued {
		r.OverLimit()
	}
}

// ServeStream answers the queries on a TCP connection, until that ends or is idle.
func (r *Resolver) ServeStream(ctx context.Context, conn net.Conn, asker access.Subject, runtime Runtime) {
	stream, query := dns.Conn{Conn: conn}, make([]byte, MaxQueryBytes)
	for conn.SetDeadline(time.Now().Add(2*forwardTimeout)) == nil {
		n, err := stream.Read(query)
		if err != nil {
			return
		}
		reply, forward := r.answer(query[:n], &asker, runtime)
		if reply == nil || (forward != nil && !r.beginForward()) {
			return
		}
		if forward != nil {
			r.endForward(ctx, forward)
		}
		reply.Compress = true
		if stream.WriteMsg(reply) != nil {
			return
		}
	}
}

// beginForward takes one of the sandbox's places for a query to the host's servers, if there is one.
func (r *Resolver) beginForward() bool {
	if r.Zone.queries.forwarded.Add(1) > maxForwarded {
		r.Zone.queries.forwarded.Add(-1)
		r.OverLimit()
		return false
	}
	return true
}

// endForward makes the query, and gives its place back.
func (r *Resolver) endForward(ctx context.Context, forward func(context.Context)) {
	defer r.Zone.queries.forwarded.Add(-1)
	ctx, cancel := context.WithTimeout(ctx, forwardTimeout)
	defer cancel()
	forward(ctx)
}
