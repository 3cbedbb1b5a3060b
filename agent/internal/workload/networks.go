package workload

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/capture"
)

// A workload can make namespaces, and each costs the agent descriptors. In any further one it has no network.
const networksPerWorkload = 16

// networks are the attached workloads' own network namespaces, in which the agent listens.
type networks struct {
	capture *capture.Server
	// entered has the function that leaves each namespace, by its inode.
	entered map[uint64]func()
}

func (n networks) enter(network uint64, pid int) error {
	if n.entered[network] != nil {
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
	leave, err := n.capture.Enter(namespace)
	if err == nil {
		n.entered[network] = leave
	}
	return err
}

func (n networks) leaveAllBut(wanted map[uint64]bool) {
	for network, leave := range n.entered {
		if !wanted[network] {
			leave()
			delete(n.entered, network)
		}
	}
}

// foreignNetworks returns a process in each namespace that is not the agent's.
func foreignNetworks(pids []int) map[uint64]int {
	found, own := map[uint64]int{}, networkOf("/proc/thread-self/ns/net")
	for _, pid := range pids {
		if network := networkOf(networkPath(pid)); network != own && network != 0 && len(found) < networksPerWorkload {
			found[network] = pid
		}
	}
	return found
}

func networkPath(pid int) string { return fmt.Sprintf("/proc/%d/ns/net", pid) }

// networkOf returns a namespace's inode, or zero for a process that is gone.
func networkOf(path string) uint64 {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return stat.Ino
}
