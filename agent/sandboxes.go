package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/link"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/agent/internal/trust"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// How long the end of a run, or of the agent, waits for the gateway.
const flushTimeout = 5 * time.Second

// An activeSandbox follows its policy for as long as a run uses it.
type activeSandbox struct {
	*sandbox.Sandbox
	feed  *link.Feed
	users int // guarded by Agent.mu
	stop  context.CancelFunc
	ended chan struct{}
}

// acquire returns a sandbox, opening it with first if nothing uses it yet.
func (a *Agent) acquire(id string, first func() (*sandbox.Sandbox, error)) (*activeSandbox, error) {
	for {
		a.mu.Lock()
		active, known := a.sandboxes[id]
		switch {
		case !known:
			defer a.mu.Unlock()
			return a.activate(first)
		case active.users > 0:
			defer a.mu.Unlock()
			active.users++
			return active, nil
		}
		a.mu.Unlock()
		<-active.ended // it would clear the new one's routes
	}
}

func (a *Agent) activate(open func() (*sandbox.Sandbox, error)) (*activeSandbox, error) {
	s, err := open()
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(a.ctx)
	active := &activeSandbox{Sandbox: s, users: 1, stop: stop, ended: make(chan struct{})}
	active.feed = a.link.Follow(s, link.Events{
		Loaded:  func() { a.warn("policy not saved", a.savePolicy(s)) },
		Flushed: a.saveRun,
		Deleted: func() { a.dropSandbox(s) },
	})
	a.sandboxes[s.ID] = active
	a.work.Go(func() {
		defer close(active.ended)
		if active.feed.Run(ctx); a.ctx.Err() == nil {
			os.Remove(a.layout.policyFile(s.ID))
			os.Remove(a.layout.authorityFile(s.ID))
			a.warn("routes not removed", s.Close())
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.sandboxes, s.ID)
	})
	return active, nil
}

func (a *Agent) letGo(active *activeSandbox) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if active.users--; active.users == 0 {
		active.stop()
	}
}

func (a *Agent) activeSandboxes() []*activeSandbox {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(a.sandboxes)), func(s *activeSandbox) bool { return s.users == 0 })
}

// open keeps the authority that an earlier agent made, because running commands trust it.
func (a *Agent) open(id, name string) (*sandbox.Sandbox, error) {
	identity, err := restore[trust.Identity](a.layout.authorityFile(id))
	if err != nil {
		if identity, err = trust.NewIdentity(name); err == nil {
			err = save(a.layout.authorityFile(id), identity)
		}
	}
	authority, loadErr := trust.Load(identity)
	if err = cmp.Or(err, loadErr); err != nil {
		return nil, fmt.Errorf("make the sandbox's certificate authority: %w", err)
	}
	return a.registry.Open(id, name, authority)
}

// savePolicy lets the next agent enforce while the gateway is away.
func (a *Agent) savePolicy(s *sandbox.Sandbox) error {
	config := s.Revision().Config()
	config.SandboxName = s.Name
	wire, err := proto.Marshal(config)
	if err != nil {
		return err
	}
	return save(a.layout.policyFile(s.ID), wire)
}

// reopen gives a sandbox the last policy that an earlier agent had in force.
func (a *Agent) reopen(id string) (*sandbox.Sandbox, error) {
	wire, err := restore[[]byte](a.layout.policyFile(id))
	last := &sandboxv1.GetSandboxConfigResponse{}
	if err = errors.Join(err, proto.Unmarshal(wire, last)); err != nil {
		return nil, err
	}
	s, err := a.open(id, last.GetSandboxName())
	if err == nil {
		s.LoadRefusals(last)
		a.warn("saved policy not loaded", s.Load(last)) // then it denies everything
	}
	return s, err
}

func (a *Agent) dropSandbox(s *sandbox.Sandbox) {
	for _, run := range s.Runs() {
		a.endRun(run)
	}
	a.registry.Metrics.PolicyVersion.DeletePartialMatch(prometheus.Labels{"sandbox": s.Name})
}

func (a *Agent) flushAll() {
	a.CountDenials()
	ctx, cancel := context.WithTimeout(a.ctx, flushTimeout)
	defer cancel()
	var flushes sync.WaitGroup
	for _, s := range a.activeSandboxes() {
		flushes.Go(func() { a.warn("denials not submitted", s.flush(ctx)) })
	}
	flushes.Wait()
}

// flush does not wait for a sandbox that has been let go meanwhile.
func (s *activeSandbox) flush(ctx context.Context) error {
	done := make(chan error, 1)
	go func() { done <- s.feed.Flush(ctx) }()
	select {
	case err := <-done:
		return err
	case <-s.ended:
		return nil
	}
}

func (a *Agent) warn(what string, err error) {
	if err != nil {
		a.config.Logger.Warn(what, "error", err)
	}
}
