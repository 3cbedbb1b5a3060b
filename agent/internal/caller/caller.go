// Package caller finds out what confines the process that asks for a run, so that the run has no more than it.
//
// A run is a child of the agent, and so inherits nothing from its caller. Everything here is read
// from the kernel: a caller is not asked to describe itself.
package caller

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/supervisor"
)

// Caller is a process that asks for a run, with what the run takes over from it.
type Caller struct {
	peer.Peer
	// View is its root and mounts. HasOwnRoot means that they are not the agent's.
	View       supervisor.View
	HasOwnRoot bool
	Inherited  supervisor.Inherited

	dir      peer.ProcDir
	status   procStatus
	limits   cgroup.Limits
	programs map[ebpf.AttachType][]*ebpf.Program
}

// Inspect reads what confines a peer. It fails if a run could not keep some of that.
// hierarchy is the cgroup2 mount. Close the result once the run has started.
func Inspect(p peer.Peer, hierarchy cgroup.Group) (*Caller, error) {
	dir, err := p.Open()
	if err != nil {
		return nil, fmt.Errorf("inspect the caller: %w", err)
	}
	c := &Caller{Peer: p, dir: dir}
	steps := []func() error{
		c.readStatus, c.checkNamespaces, c.checkSecurityLabel, c.openView, c.readRlimits, c.readScheduling,
		func() error { return c.readCgroups(hierarchy) },
		c.readSeccomp,
		c.checkAlive,
	}
	for _, step := range steps {
		if err := step(); err != nil {
			c.Close()
			if _, refused := errors.AsType[cannotKeep](err); refused {
				return nil, err
			}
			return nil, fmt.Errorf("inspect the caller: %w", err)
		}
	}
	return c, nil
}

// Close releases what Inspect has opened.
func (c *Caller) Close() {
	c.dir.Close()
	c.View.Close()
	for _, programs := range c.programs {
		for _, program := range programs {
			program.Close()
		}
	}
}

// cannotKeep is a restriction of the caller that a run would not have, and what to do about it.
type cannotKeep struct{ restriction, remedy string }

func (e cannotKeep) Error() string {
	return fmt.Sprintf("the caller has %s, which a run cannot keep; %s", e.restriction, e.remedy)
}

// procStatus has the fields of a /proc/PID/status.
type procStatus map[string][]string

func parseStatus(text string) procStatus {
	status := procStatus{}
	for line := range strings.SplitSeq(text, "\n") {
		name, values, _ := strings.Cut(line, ":")
		status[name] = strings.Fields(values)
	}
	return status
}

// number returns a field's first value, or zero if there is none.
func (s procStatus) number(name string, base int) uint64 {
	n, _ := strconv.ParseUint(strings.Join(s[name][:min(1, len(s[name]))], ""), base, 64)
	return n
}

// readStatus also checks that the process is still the user who connected. It may have run a
// setuid program since, and before Linux 6.5 its pid may have passed to another before it was looked at.
func (c *Caller) readStatus() error {
	text, err := c.dir.ReadFile("status")
	if err != nil {
		return err
	}
	c.status = parseStatus(text)
	const effective = 1
	if ids := c.status["Uid"]; len(ids) <= effective || ids[effective] != fmt.Sprint(c.UID) {
		return errors.New("it is no longer the user who connected")
	}
	c.Inherited.EntersAnyFolder = c.UID == 0 && (c.has(unix.CAP_DAC_OVERRIDE) || c.has(unix.CAP_DAC_READ_SEARCH))
	return nil
}

func (c *Caller) has(capability int) bool { return c.status.number("CapEff", 16)&(1<<capability) != 0 }

// MayBecome reports whether the caller has the capabilities to take on a user's ids.
func (c *Caller) MayBecome(user syscall.Credential) bool {
	isNew := func(gid uint32) bool { return gid != c.GID && !slices.Contains(c.Groups, gid) }
	needsSetgid := user.Gid != c.GID || slices.ContainsFunc(user.Groups, isNew)
	needsSetuid := user.Uid != c.UID
	return (!needsSetgid || c.has(unix.CAP_SETGID)) && (!needsSetuid || c.has(unix.CAP_SETUID))
}

// checkAlive comes last, and vouches for the steps that could only ask by pid.
func (c *Caller) checkAlive() error {
	if !c.dir.Alive() {
		return peer.ErrGone
	}
	return nil
}

func (c *Caller) readScheduling() error {
	scheduling := &c.Inherited.Scheduling
	attributes, err := unix.SchedGetAttr(c.PID, 0)
	if err != nil {
		return fmt.Errorf("read its scheduling policy: %w", err)
	}
	scheduling.Attributes = *attributes
	if err := scheduling.ReadProcessors(c.PID); err != nil {
		return fmt.Errorf("read its processors: %w", err)
	}
	if err := scheduling.ReadIOPriority(c.PID); err != nil {
		return fmt.Errorf("read its I/O priority: %w", err)
	}
	scheduling.OOMScoreAdj, err = c.dir.ReadFile("oom_score_adj")
	return err
}
