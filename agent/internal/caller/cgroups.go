package caller

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/cgroup"
)

// readCgroups notes the caller's v1 cgroups, which a run joins. In v2 a run needs a
// cgroup of its own, so the limits and eBPF programs of the caller's are copied.
func (c *Caller) readCgroups(hierarchy cgroup.Group) error {
	theirs, err := c.dir.ReadFile("cgroup")
	if err != nil {
		return err
	}
	ours, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	if c.Inherited.CgroupsV1, err = cgroup.V1Differences(theirs, string(ours)); err != nil {
		return cannotKeep{fmt.Sprintf("a cgroup that the daemon cannot reach (%v)", err), startAgentThere}
	}
	group := hierarchy.Named([]byte(theirs))
	if group == hierarchy {
		return nil
	}
	if !hierarchy.Holds(group) {
		return cannotKeep{"a cgroup outside the daemon's cgroup namespace", startAgentThere}
	}
	if c.limits, err = group.LimitsBelow(hierarchy); err != nil {
		return err
	}
	return c.readPrograms(hierarchy, group)
}

// Limit gives a run's cgroup the limits and eBPF programs of the caller's.
func (c *Caller) Limit(hierarchy, run cgroup.Group) error {
	if err := run.SetLimits(hierarchy, c.limits); err != nil {
		return fmt.Errorf("keep the limits of the caller's cgroup: %w", err)
	}
	if len(c.programs) == 0 {
		return nil
	}
	folder, err := run.Open()
	if err != nil {
		return err
	}
	defer folder.Close()
	for hook, programs := range c.programs {
		for _, program := range programs {
			// Unlike a link, this lasts as long as the cgroup, with no pin and no agent.
			options := link.RawAttachProgramOptions{
				Target: int(folder.Fd()), Program: program, Attach: hook, Flags: unix.BPF_F_ALLOW_MULTI,
			}
			if err := link.RawAttachProgram(options); err != nil {
				return fmt.Errorf("keep an eBPF program of the caller's cgroup: %w", err)
			}
		}
	}
	return nil
}

var (
	// Programs at these hooks judge what the command does itself, so they hold in a run.
	copiedHooks = []ebpf.AttachType{
		ebpf.AttachCGroupDevice, ebpf.AttachCGroupSysctl, ebpf.AttachCGroupInetSockCreate,
		ebpf.AttachCGroupInet4Bind, ebpf.AttachCGroupInet6Bind, ebpf.AttachCGroupInet4PostBind, ebpf.AttachCGroupInet6PostBind,
		ebpf.AttachCGroupGetsockopt, ebpf.AttachCGroupSetsockopt, ebpf.AttachCgroupUnixConnect, ebpf.AttachCgroupUnixSendmsg,
	}
	// Programs at these would not see the connections that the agent makes for a run.
	refusedHooks = []ebpf.AttachType{
		ebpf.AttachCGroupInetIngress, ebpf.AttachCGroupInetEgress, ebpf.AttachCGroupInet4Connect, ebpf.AttachCGroupInet6Connect,
		ebpf.AttachCGroupUDP4Sendmsg, ebpf.AttachCGroupUDP6Sendmsg, unix.BPF_LSM_CGROUP,
	}
)

func (c *Caller) readPrograms(hierarchy, group cgroup.Group) error {
	root, err := hierarchy.Open()
	if err != nil {
		return err
	}
	defer root.Close()
	folder, err := group.Open()
	if err != nil {
		return err
	}
	defer folder.Close()
	c.programs = map[ebpf.AttachType][]*ebpf.Program{}
	for _, hook := range slices.Concat(copiedHooks, refusedHooks) {
		ids, err := programsBelow(root, folder, hook)
		if err != nil {
			return err
		}
		for _, id := range ids {
			if err := c.takeProgram(id, hook); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Caller) takeProgram(id ebpf.ProgramID, hook ebpf.AttachType) error {
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return err
	}
	info, err := program.Info()
	if err != nil || isForAttachments(info) {
		return errors.Join(err, program.Close())
	}
	if slices.Contains(copiedHooks, hook) {
		c.programs[hook] = append(c.programs[hook], program)
		return nil
	}
	defer program.Close()
	if onlyCounts(program, info) {
		return nil
	}
	return cannotKeep{
		fmt.Sprintf("a network filter on its cgroup (the eBPF program %q)", info.Name),
		"if it is from IPAddressDeny= or its like, put that in the policy instead",
	}
}

// programsBelow returns the programs that are in effect for a cgroup, but not for the root, and so not for runs.
func programsBelow(root, group *os.File, hook ebpf.AttachType) ([]ebpf.ProgramID, error) {
	ids, err := effectivePrograms(group, hook)
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	shared, err := effectivePrograms(root, hook)
	if err != nil {
		return nil, err
	}
	slices.Sort(ids) // a program may be attached at several levels, but only once to one cgroup
	return slices.DeleteFunc(slices.Compact(ids), func(id ebpf.ProgramID) bool { return slices.Contains(shared, id) }), nil
}

func effectivePrograms(group *os.File, hook ebpf.AttachType) (ids []ebpf.ProgramID, err error) {
	options := link.QueryOptions{Target: int(group.Fd()), Attach: hook, QueryFlags: unix.BPF_F_QUERY_EFFECTIVE}
	result, err := link.QueryPrograms(options)
	if errors.Is(err, unix.EINVAL) { // this kernel has no such hook
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	for _, program := range result.Programs {
		ids = append(ids, program.ID)
	}
	return ids, nil
}

// isForAttachments recognises the hooks that any instance has on a top-level cgroup, by the map of its attachments.
// They do not confine the caller, or the daemon would have refused its call.
func isForAttachments(info *ebpf.ProgramInfo) bool {
	maps, _ := mapsOf(info)
	return slices.ContainsFunc(maps, func(m *ebpf.MapInfo) bool { return strings.HasPrefix(m.Name, "attachments") })
}

func mapsOf(info *ebpf.ProgramInfo) (maps []*ebpf.MapInfo, known bool) {
	ids, known := info.MapIDs()
	for _, id := range ids {
		table, err := ebpf.NewMapFromID(id)
		if err != nil {
			return nil, false
		}
		described, err := table.Info()
		table.Close()
		if err != nil {
			return nil, false
		}
		maps = append(maps, described)
	}
	return maps, known
}

// onlyCounts recognises the programs of systemd's IPAccounting=. Its firewall keeps addresses in
// tries. With no trie it has one verdict for all packets, which a test run shows.
func onlyCounts(program *ebpf.Program, info *ebpf.ProgramInfo) bool {
	maps, known := mapsOf(info)
	isArray := func(m *ebpf.MapInfo) bool { return m.Type == ebpf.Array }
	if !known || !strings.HasPrefix(info.Name, "sd_fw_") || len(slices.DeleteFunc(maps, isArray)) > 0 {
		return false
	}
	const pass, packetBytes = 1, 64
	verdict, err := program.Run(&ebpf.RunOptions{Data: make([]byte, packetBytes)})
	return err == nil && verdict == pass
}
