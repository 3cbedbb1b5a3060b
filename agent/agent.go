// Package agent is the privileged daemon of a host: it starts runs, enforces their
// policies, and turns their denials into proposals. It is not part of the module's Go API.
package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/inference"
	"github.com/openshell/openshell/agent/internal/link"
	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/agent/internal/selfservice"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/door"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Which denied names the mapper may look up.
const (
	ResolveInternal = "internal"
	ResolveAll      = "all"
	ResolveNone     = "none"
)

// Config says how an agent runs. Metrics, the lists and what follows ReviewCommand may be left out.
type Config struct {
	Instance                    instance.Instance
	Network                     policy.Network
	Door                        door.Door
	FlushInterval, PollInterval time.Duration
	ResolveDenied               string
	InternalDomains             []string
	// OwnPorts are the product's other listeners, which no rule can allow.
	OwnPorts []uint16
	// ReviewCommand gives the command that shows a sandbox's proposals.
	ReviewCommand func(sandbox string) string
	// Patterns is a user's file of them, or empty.
	Patterns []byte
	// Without InferenceURL there is no model.
	InferenceURL, InferenceModel, InferenceKey string
	InferenceTimeout                           time.Duration
	NoPolicyLocal                              bool
	// Gateway is nil for the instance's own.
	Gateway *client.Remote
	// UpstreamProxy is a URL, or empty. UpstreamExceptions is in the form of NO_PROXY.
	UpstreamProxy, UpstreamExceptions string
	// Settings is reported as it is.
	Settings map[string]string
	Logger   *slog.Logger
	Metrics  prometheus.Registerer
}

// SettingError is a fault of the Config, and not of the machine.
type SettingError struct{ error }

// Agent holds an instance's cgroups and hooks. Only one may at a time.
type Agent struct {
	agentv1.UnsafeAgentServiceServer
	config   Config
	layout   layout
	boundary boundary
	registry *sandbox.Registry
	link     *link.Link
	proxy    *proxy.Server

	// ctx outlasts Serve's, so that the last denials can be flushed.
	ctx      context.Context
	stop     context.CancelFunc
	shutdown context.CancelFunc
	work     sync.WaitGroup

	attached attached

	mu        sync.Mutex
	sandboxes map[string]*activeSandbox
	runs      map[string]*activeRun
	// starting is held for reading while a run is set up, and guards closing.
	starting sync.RWMutex
	closing  bool
}

// Open attaches the hooks, and takes over the runs that an earlier agent left.
func Open(c Config) (_ *Agent, err error) {
	patterns, err := advisor.LoadPatterns(c.Patterns)
	if err != nil {
		return nil, SettingError{fmt.Errorf("OPENSHELL_PATTERNS: %w", err)}
	}
	model, err := inference.NewServer(c.InferenceURL, c.InferenceModel, c.InferenceKey, c.InferenceTimeout)
	if err != nil {
		return nil, SettingError{err}
	}
	raiseDescriptorLimit()
	c.Network.StandIns = cmp.Or(c.Network.StandIns, policy.DefaultStandIns())
	a := &Agent{config: c, sandboxes: map[string]*activeSandbox{}, runs: map[string]*activeRun{}}
	a.ctx, a.stop = context.WithCancel(context.Background())
	a.registry = &sandbox.Registry{Network: &host.Network{Site: c.Network, InternalDomains: c.InternalDomains}, Metrics: metrics.New(c.Metrics), Logger: c.Logger}
	for _, port := range c.OwnPorts {
		a.registry.Network.Reserve(port)
	}
	if a.layout, err = newLayout(c.Instance); err != nil {
		return nil, err
	}
	gateway, err := c.reachOut(a.registry.Network)
	if err != nil {
		return nil, SettingError{err}
	}
	machine, _ := os.Hostname()
	a.link = &link.Link{
		Gateway: gateway, AgentID: fmt.Sprintf("%.40s-%.8s", machine, rand.Text()), Registry: a.registry,
		Mapper:        advisor.Mapper{Site: c.Network, Patterns: patterns, LookUp: c.lookUpDenied, Classify: a.registry.Network.Classify},
		FlushInterval: c.FlushInterval, PollInterval: c.PollInterval, Model: model, Remote: c.Gateway != nil,
	}
	if a.registry.Hooks, err = a.layout.attach(a.registry.Denied); err != nil {
		return nil, errors.Join(err, gateway.Close(), a.layout.removeIfIdle())
	}
	a.boundary = findBoundary(a.registry.Hooks)
	self := &selfservice.Service{Gateway: gateway, Journal: &a.registry.Journal, Mapper: a.link.Mapper, Off: c.NoPolicyLocal}
	local := proxy.Local{Policy: self.Serve, Inference: model, TakesProposals: !c.NoPolicyLocal}
	if a.proxy, err = proxy.Listen(a.registry, c.ReviewCommand, local); err != nil {
		return nil, errors.Join(err, a.release())
	}
	a.takeOver()
	a.attached.records, a.attached.networks = a.layout.attachments(), map[uint64]func(){}
	a.tendAttached()
	a.registry.Hooks.Start(a.proxy.Sockets())
	a.proxy.Start()
	return a, nil
}

// reachOut also keeps sandboxes from the gateway, and from the proxy, which would carry them anywhere.
func (c Config) reachOut(network *host.Network) (_ *client.Gateway, err error) {
	if network.Detour, err = host.NewDetour(c.UpstreamProxy, c.UpstreamExceptions); err != nil {
		return nil, err
	} else if network.Detour != nil {
		network.Forbid(network.Detour.URL.Host)
	}
	if c.Gateway == nil {
		return client.NewGateway(c.Instance.GatewaySocket())
	}
	addresses, _, _ := c.Gateway.Addresses() // the client says what is wrong with them
	for _, address := range addresses {
		network.Forbid(address)
	}
	return client.NewRemoteGateway(*c.Gateway)
}

func (c Config) lookUpDenied(ctx context.Context, name string, inRule bool) (ips []netip.Addr) {
	switch {
	case c.ResolveDenied == ResolveNone:
	case c.ResolveDenied == ResolveAll, inRule, host.IsInternal(name, c.InternalDomains):
		ips, _ = host.Resolve(ctx, name)
	default:
		ips, _ = host.ResolveOffline(ctx, name)
	}
	return ips
}

// Each connection of a sandbox takes two descriptors. Go has raised the limit as far as needs no privilege.
func raiseDescriptorLimit() {
	const wanted = 1 << 20
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Max < wanted {
		_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: wanted, Max: wanted})
	}
}

// CountDenials brings the metrics up to date with the kernel's counters, those of direct connections too.
func (a *Agent) CountDenials() {
	if len(a.registry.Runs()) == 0 {
		return
	}
	stamp := host.CurrentStamp()
	for _, s := range a.activeSandboxes() {
		s.SweepGrants(stamp)
	}
	if err := a.registry.Hooks.Sweep(); err != nil && a.ctx.Err() == nil {
		a.config.Logger.Warn("denials not read from the kernel", "error", err)
	}
}

// Serve answers calls on a Unix socket until ctx ends or Shutdown is called. Then
// it lets go of everything. Runs that are left stay closed until the next agent.
func (a *Agent) Serve(ctx context.Context, l net.Listener) error {
	ctx, a.shutdown = context.WithCancel(ctx)
	defer a.shutdown()
	a.work.Go(func() { a.link.Run(a.ctx) })
	a.work.Go(func() { a.link.Consult(a.ctx) })
	server := grpc.NewServer(append(a.config.Door.ServerOptions(), grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(2*policy.MaxBytes+1<<20))...)
	agentv1.RegisterAgentServiceServer(server, a)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()

	var err error
	for sweeps := time.Tick(time.Second); ctx.Err() == nil && err == nil; {
		select {
		case <-sweeps:
			a.CountDenials()
			a.tendAttached()
		case err = <-failed:
		case <-ctx.Done():
		}
	}
	a.refuseRuns()
	a.awaitDeliveries()
	a.proxy.Close()
	a.flushAll()
	const grace = 200 * time.Millisecond
	defer time.AfterFunc(grace, server.Stop).Stop()
	server.GracefulStop()
	return errors.Join(err, a.release())
}

func (a *Agent) refuseRuns() {
	a.starting.Lock()
	defer a.starting.Unlock()
	a.closing = true
}

func (a *Agent) release() error {
	a.stop()
	a.work.Wait()
	return errors.Join(a.link.Gateway.Close(), a.registry.Hooks.Close(), a.layout.removeIfIdle())
}
