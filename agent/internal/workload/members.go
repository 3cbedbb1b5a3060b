package workload

import (
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/openshell/openshell/agent/internal/container"
	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/internal/cgroup"
)

// A member is one cgroup of an attached workload: a container, or one start of a service.
type member struct {
	links *identity.Links
	// These two read files once.
	container func() string
	resolver  func() *dns.Resolver
}

// members finds those of a run as their attempts come in. It is an [enforce.Members], and safe for concurrent use.
type members struct {
	hierarchy   cgroup.Group
	newResolver func(dns.Search) *dns.Resolver
	byCgroup    *lru.Cache[uint64, *member]
}

func newMembers(hierarchy cgroup.Group, newResolver func(dns.Search) *dns.Resolver) *members {
	const remembered = 4096
	byCgroup, _ := lru.New[uint64, *member](remembered) // fails only for a size below one
	return &members{hierarchy, newResolver, byCgroup}
}

func (m *members) find(id uint64) *member {
	if known, ok := m.byCgroup.Get(id); ok {
		return known
	}
	group, err := m.hierarchy.ByID(id)
	if err != nil {
		group = "/dev/null" // it is gone, so it has no processes, and no link is followed
	}
	found := &member{links: &identity.Links{Viewer: identity.Viewer{RootIn: group}}}
	found.container = sync.OnceValue(func() string { return unlessSlow(func() string { return container.Describe(group) }) })
	found.resolver = sync.OnceValue(func() *dns.Resolver {
		found.container() // a container that is refused may be gone before that is reported
		var search dns.Search
		if pids := group.Processes(); len(pids) > 0 {
			search = searchOf(pids[0])
		}
		return m.newResolver(search)
	})
	if known, ok, _ := m.byCgroup.PeekOrAdd(id, found); ok {
		return known
	}
	return found
}

func (m *members) LinksOf(cgroup uint64) enforce.Links    { return m.find(cgroup).links }
func (m *members) ContainerOf(cgroup uint64) string       { return m.find(cgroup).container() }
func (m *members) resolverIn(cgroup uint64) *dns.Resolver { return m.find(cgroup).resolver() }

// unlessSlow returns the zero value if read hangs, as a workload can make it with a file system of its own.
func unlessSlow[T string | dns.Search](read func() T) (none T) {
	const timeout = 2 * time.Second
	result := make(chan T, 1)
	go func() { result <- read() }()
	select {
	case value := <-result:
		return value
	case <-time.After(timeout):
		return none
	}
}
