package workload

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/supervisor"
)

// takeOver resumes what an earlier agent has left, and then replaces its hooks. Those
// stay in force until then, so no workload is open at any moment. What cannot be resumed stays closed.
func (m *Manager) takeOver() (err error) {
	env := m.env
	m.attachments = &attachments{env: env}
	if m.attachments.byID, err = env.layout.attachments(); err != nil {
		return err
	}
	unclaimed := env.hooks.Runs()
	var permits []bpf.PermitID
	for _, id := range env.layout.runIDs() {
		var cgroup bpf.RunID
		r, err := m.resume(id)
		if err == nil {
			cgroup = r.cgroup
			permits = append(permits, r.direct.TakeOver(r.setup.GetDirectPermits())...)
			env.Logger.Info("run taken over", "sandbox", r.sandbox.name, "run", id)
		} else {
			cgroup = m.keepClosed(id, err)
		}
		unclaimed = slices.DeleteFunc(unclaimed, func(known bpf.RunID) bool { return known == cgroup })
	}
	for _, cgroup := range unclaimed {
		if err := env.hooks.RemoveRun(cgroup); err != nil {
			return err
		}
	}
	if err := env.hooks.RevokeAllBut(permits); err != nil && env.hooks.NoDirect == nil {
		return fmt.Errorf("end the last agent's direct connections: %w", err)
	}
	if err := env.hooks.Activate(); err != nil {
		return err
	}
	if err := env.views.Start(); err != nil {
		return err
	}
	m.features = findFeatures(env.hooks)
	env.guardsSocketsByLSM = m.features.lsm
	m.attachments.takeOver(m.openKeptSandbox)
	env.warn("earlier hooks not removed", env.hooks.RemoveEarlierBuilds())

	env.hooks.Start(events{env})
	env.capture.Start()
	for _, r := range env.runs.live() {
		r.supervise()
	}
	return nil
}

// openKeptSandbox asks no gateway. A sandbox whose copy cannot be read denies everything until it has heard from one.
func (m *Manager) openKeptSandbox(id, name string) (lease, error) {
	return m.sandboxes.acquire(id, func() (*sandbox, error) {
		s, err := restoreSandbox(m.env, id)
		if err == nil {
			return s, nil
		}
		m.env.Logger.Warn("saved policy not read", "sandbox", name, "error", err)
		return newSandbox(m.env, id, name, nil)
	})
}

func (m *Manager) resume(id string) (*run, error) {
	env := m.env
	record := &state.Run{}
	if err := state.Load(env.layout.runFile(id), record); err != nil {
		return nil, err
	}
	if record.GetAttached() && !m.attachments.declares(record) {
		return nil, errors.New("its cgroup is no longer attached")
	}
	if record.GetAttached() && env.hooks.LostSockets {
		return nil, errLostSockets
	}
	sandboxID := record.GetSandboxId()
	owner, err := m.sandboxes.acquire(sandboxID, func() (*sandbox, error) { return restoreSandbox(env, sandboxID) })
	if err != nil {
		return nil, fmt.Errorf("its sandbox: %w", err)
	}
	files, err := resumeFiles(env, record)
	if err != nil {
		owner.release()
		return nil, err
	}
	return openRun(owner, files, record)
}

// keepClosed lets a command that cannot be resumed run to its end, with no network. It returns its cgroup, or zero if it has no processes.
func (m *Manager) keepClosed(id string, cause error) bpf.RunID {
	env := m.env
	folder := env.layout.runFolder(id)
	remove := func() {
		if err := env.layout.endRun(id); err != nil {
			env.warn("run not ended", err)
			return
		}
		env.guards.end(id)
		env.warn("run's folder not removed", os.RemoveAll(folder))
	}
	cgroupID, err := env.layout.commands().Child(id).ID()
	cgroup := bpf.RunID(cgroupID)
	if err == nil {
		err = env.hooks.AddRun(cgroup, bpf.Run{Sandbox: privateKernelID(cgroup)}) // the guard on Unix sockets covers only runs
	}
	if err != nil || !supervisor.Alive(folder) {
		if _, err := os.Stat(env.layout.runFile(id)); err == nil { // else it is the last agent's spare
			env.Logger.Warn("run not taken over", "run", id, "error", cause)
		}
		remove()
		_ = env.hooks.RemoveRun(cgroup) // it may never have been added
		return 0
	}
	why := fmt.Sprintf("%s has no network, because the daemon could not take it over: %v; end it, and start it again", describeRun(env.layout, id), cause)
	env.Logger.Error(why)
	m.closedRuns.Store(id, why)
	releaseCopies := holdCopies(env, id)
	env.work.Go(func() {
		_ = supervisor.Await(env.ctx, folder) // after any other error too, the run is ended
		if env.ctx.Err() == nil {
			remove()
			releaseCopies()
			env.warn("run not removed", env.hooks.RemoveRun(cgroup))
			m.closedRuns.Delete(id)
		}
	})
	return cgroup
}

// holdCopies keeps the private copies that a run which was not taken over may be using.
func holdCopies(env *shared, id string) (release func()) {
	openStaging := env.layout.stagingOpener(id)
	if openStaging == nil || !supervisor.HasStaging(env.layout.runFolder(id)) {
		return func() {}
	}
	release, err := env.views.HoldMounted(openStaging)
	if err != nil {
		env.warn("private copies not held for a run that was not taken over", err)
		return func() {}
	}
	return release
}

func describeRun(l layout, id string) string {
	if command, _ := oldestProcess(l.commands().Child(id).Processes()); command != nil {
		return fmt.Sprintf("the command %s (pid %d)", command.GetName(), command.GetPid())
	}
	return "the run " + id
}
