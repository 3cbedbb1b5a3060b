package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// A workload can make namespaces, and each costs the agent descriptors. In any further one it has no network.
const networksPerWorkload = 16

// An attachment is a cgroup that has the hooks on it. It outlasts its run, without which it is sealed.
type attachment struct {
	ID           bpf.RunID
	Cgroup       cgroup.Group
	Sandbox, Run string
	Learning     bool
}

type attached struct {
	sync.Mutex
	records map[bpf.RunID]attachment
	// networks has the function that leaves each namespace, by its inode.
	networks map[uint64]func()
}

func (a *Agent) describe(record attachment) *agentv1.Attachment {
	run := a.findRun(record.Run)
	return &agentv1.Attachment{Sandbox: record.Sandbox, Cgroup: string(record.Cgroup), Learning: record.Learning, Sealed: run == nil || run.sealed.Load()}
}

func (a *Agent) attachments() (list []*agentv1.Attachment) {
	a.attached.Lock()
	defer a.attached.Unlock()
	for _, record := range a.attached.records {
		list = append(list, a.describe(record))
	}
	slices.SortFunc(list, func(x, y *agentv1.Attachment) int { return cmp.Compare(x.GetCgroup(), y.GetCgroup()) })
	return list
}

func (a *Agent) detachAll(chosen func(attachment) bool) (detached []*agentv1.Attachment, err error) {
	a.attached.Lock()
	defer a.attached.Unlock()
	for _, record := range a.attached.records {
		if chosen(record) {
			detached, err = append(detached, a.describe(record)), errors.Join(err, a.detach(record))
		}
	}
	return detached, err
}

func (a *Agent) detach(record attachment) error {
	if err := a.registry.Hooks.Uncover(record.ID); err != nil {
		return err
	}
	if record.exists() {
		record.Cgroup.Unmark()
	}
	if run := a.findRun(record.Run); run != nil {
		run.end()
	}
	delete(a.attached.records, record.ID)
	a.config.Logger.Info("cgroup detached", "sandbox", record.Sandbox, "cgroup", record.Cgroup, "exists", record.exists())
	return os.RemoveAll(a.layout.attachmentFile(record.ID))
}

func (record attachment) exists() bool {
	id, err := record.Cgroup.ID()
	return err == nil && bpf.RunID(id) == record.ID
}

// tendAttached forgets the cgroups that are gone, and follows the others into their namespaces.
func (a *Agent) tendAttached() {
	if !a.attached.TryLock() {
		return
	}
	defer a.attached.Unlock()
	for _, record := range a.attached.records {
		if !record.exists() {
			a.warn("cgroup not detached", a.detach(record))
		}
	}
	_ = a.serveNetworks(0)
}

// foreignNetworks returns a process in each namespace that is not the agent's.
func foreignNetworks(pids []int) map[uint64]int {
	networks, own := map[uint64]int{}, networkOf("/proc/thread-self/ns/net")
	for _, pid := range pids {
		if network := networkOf(networkPath(pid)); network != own && network != 0 && len(networks) < networksPerWorkload {
			networks[network] = pid
		}
	}
	return networks
}

// serveNetworks returns why one workload's namespaces cannot be served. Until they can, it has no network there.
func (a *Agent) serveNetworks(of bpf.RunID) (failure error) {
	wanted := map[uint64]int{}
	for _, record := range a.attached.records {
		networks := foreignNetworks(processesOf(record.Cgroup))
		maps.Copy(wanted, networks)
		for network, pid := range networks {
			if err := a.enter(network, pid); err != nil && record.ID == of {
				failure = fmt.Errorf("serve the network namespace of process %d, whose loopback must be up: %w", pid, err)
			}
		}
	}
	for network, leave := range a.attached.networks {
		if wanted[network] == 0 {
			leave()
			delete(a.attached.networks, network)
		}
	}
	return failure
}

func (a *Agent) enter(network uint64, pid int) error {
	if a.attached.networks[network] != nil {
		return nil
	}
	namespace, err := os.Open(networkPath(pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	// Were the host's taken for a workload's, its loopback would open.
	if networkOf(fmt.Sprint("/proc/self/fd/", namespace.Fd())) != network {
		return errors.New("it has moved")
	}
	leave, err := a.proxy.Enter(namespace)
	if err == nil {
		a.attached.networks[network] = leave
	}
	return err
}
