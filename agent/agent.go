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
	"github.com/openshell/openshell/agent/internal/advisor/llm"
	"github.com/openshell/openshell/agent/internal/advisor/selfservice"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/gatewaysync"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/agent/internal/workload"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/localauth"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Which denied names the mapper may look up.
const (
	ResolveInternal = "internal"
	ResolveAll      = "all"
	ResolveNone     = "none"
)

// Config says how an agent runs. Metrics, the lists and what follows CommandLine may be left out.
type Config struct {
	Instance                    instance.Instance
	Network                     policy.Network
	LocalAuth                   localauth.Checker
	FlushInterval, PollInterval time.Duration
	ResolveDenied               string
	InternalDomains             []string
	// OwnPorts are the product's other listeners, which no rule can allow.
	OwnPorts []uint16
	// CommandLine returns what a user would type to call this instance with some arguments.
	CommandLine func(args ...string) string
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

// Agent is the daemon's service for one instance. Only one may be open at a time.
type Agent struct {
	agentv1.UnsafeAgentServiceServer
	config    Config
	network   *egress.Network
	reports   *report.Sink
	gateway   *gatewaysync.Client
	proxy     *proxy.Proxy
	workloads *workload.Manager
	// shutdown makes Serve return.
	shutdown context.CancelFunc
}

// Open attaches the hooks, and takes over the workloads that an earlier agent has left.
func Open(c Config) (*Agent, error) {
	patterns, err := advisor.LoadPatterns(c.Patterns)
	if err != nil {
		return nil, SettingError{fmt.Errorf("OPENSHELL_PATTERNS: %w", err)}
	}
	model, err := llm.NewServer(c.InferenceURL, c.InferenceModel, c.InferenceKey, c.InferenceTimeout)
	if err != nil {
		return nil, SettingError{err}
	}
	network, err := c.hostNetwork()
	if err != nil {
		return nil, SettingError{err}
	}
	gateway, err := c.dialGateway()
	if err != nil {
		return nil, SettingError{err}
	}
	raiseDescriptorLimit()
	machine, _ := os.Hostname()
	metrics := report.NewMetrics(c.Metrics)
	mapper := advisor.Mapper{Site: network.Site, Patterns: patterns, LookUp: c.lookUpDenied, Classify: network.Classify}
	inference, ownSecrets := inferenceSite(model)
	a := &Agent{
		config: c, network: network, reports: &report.Sink{Metrics: metrics, Logger: c.Logger},
		proxy: proxy.New(proxy.Config{Upstream: network.Proxy, Inference: inference, TakesProposals: !c.NoPolicyLocal}),
		gateway: &gatewaysync.Client{
			Gateway: gateway, AgentID: fmt.Sprintf("%.40s-%.8s", machine, rand.Text()), Remote: c.Gateway != nil,
			FlushInterval: c.FlushInterval, PollInterval: c.PollInterval, Mapper: mapper, Metrics: metrics, Logger: c.Logger,
			Model: &llm.Queue{Server: model, Mapper: mapper, Metrics: metrics, Logger: c.Logger},
		},
	}
	a.workloads, err = workload.Open(workload.Config{
		Instance: c.Instance, Network: network, Reports: a.reports, Gateway: a.gateway, Proxy: a.proxy,
		PolicySite:  &selfservice.Service{Gateway: gateway, Recent: &a.reports.Recent, Mapper: mapper, Off: c.NoPolicyLocal},
		CommandLine: c.CommandLine, Logger: c.Logger, Secrets: ownSecrets, AsksRuntimes: c.ResolveDenied != ResolveNone,
	})
	if err != nil {
		a.proxy.Close()
		gateway.Close()
		return nil, err
	}
	if c.Metrics != nil {
		c.Metrics.MustRegister(a.workloads)
	}
	return a, nil
}

// hostNetwork keeps sandboxes from the product's own listeners, and from the upstream proxy, which would carry them anywhere.
func (c Config) hostNetwork() (*egress.Network, error) {
	upstream, err := egress.NewProxy(c.UpstreamProxy, c.UpstreamExceptions)
	if err != nil {
		return nil, err
	}
	network := &egress.Network{Site: c.Network, InternalDomains: c.InternalDomains, Proxy: upstream}
	network.Site.StandIns = cmp.Or(c.Network.StandIns, policy.DefaultStandIns())
	for _, port := range c.OwnPorts {
		network.ReservePort(port)
	}
	if upstream != nil {
		network.ReserveEndpoint(upstream.URL.Host)
	}
	if c.Gateway != nil {
		addresses, _, _ := c.Gateway.Addresses() // dialGateway says what is wrong with them
		for _, address := range addresses {
			network.ReserveEndpoint(address)
		}
	}
	return network, nil
}

func (c Config) dialGateway() (*client.Gateway, error) {
	if c.Gateway == nil {
		return client.NewGateway(c.Instance.GatewaySocket())
	}
	return client.NewRemoteGateway(*c.Gateway)
}

// lookUpDenied returns the addresses of a denied name, as far as the settings let a query for it leave the host.
func (c Config) lookUpDenied(ctx context.Context, name string, inRule bool) []netip.Addr {
	switch {
	case c.ResolveDenied == ResolveNone:
		return nil
	case c.ResolveDenied == ResolveAll, inRule, egress.IsInternal(name, c.InternalDomains):
		answer, _ := egress.Resolve(ctx, name)
		return answer.IPs
	}
	return egress.ResolveOffline(ctx, name)
}

// Each connection of a sandbox takes two descriptors. Go has raised the limit as far as needs no privilege.
func raiseDescriptorLimit() {
	const wanted = 1 << 20
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Max < wanted {
		_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: wanted, Max: wanted})
	}
}

// RefreshMetrics brings the metrics up to date with the kernel's counters, and drops those of deleted sandboxes.
func (a *Agent) RefreshMetrics(ctx context.Context) {
	a.workloads.Sweep()
	a.gateway.ForgetDeleted(ctx)
}

// Serve answers calls on a Unix socket until ctx ends or Shutdown is called. Then it
// lets go of everything. Workloads that are left make no new connection until the next agent.
func (a *Agent) Serve(ctx context.Context, l net.Listener) error {
	const grace = 200 * time.Millisecond
	ctx, a.shutdown = context.WithCancel(ctx)
	defer a.shutdown()
	defer a.gateway.Gateway.Close()
	defer a.proxy.Close()
	var syncing sync.WaitGroup
	syncing.Go(func() { a.gateway.Run(ctx) })
	options := append(a.config.LocalAuth.ServerOptions(), grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(2*policy.MaxBytes+1<<20))
	server := grpc.NewServer(options...)
	copies := newCopyService(a)
	syncing.Go(func() { copies.keeper.Run(ctx) })
	agentv1.RegisterPrivateCopyServiceServer(server, copies)
	agentv1.RegisterAgentServiceServer(server, a)
	agentv1.RegisterRunServiceServer(server, runService{workloads: a.workloads})
	agentv1.RegisterTrustServiceServer(server, trustService{store: a.workloads.Trust()})
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()

	var serveErr error
	for ticks := time.Tick(time.Second); ctx.Err() == nil; {
		select {
		case <-ticks:
			a.workloads.Reconcile()
		case serveErr = <-failed:
			a.shutdown()
		case <-ctx.Done():
		}
	}
	a.workloads.Drain()
	forced := time.AfterFunc(grace, server.Stop)
	server.GracefulStop()
	forced.Stop()
	syncing.Wait()
	closeErr := a.workloads.Close()
	return errors.Join(serveErr, closeErr)
}

// Purge ends the commands of an instance that has no agent, and removes its cgroups and pins.
// Unless it is told to detach, attached workloads stay closed.
func Purge(ctx context.Context, inst instance.Instance, detach bool) (runsEnded int, err error) {
	return workload.Purge(ctx, inst, detach)
}

// Attachments returns those of an instance that has no agent.
func Attachments(inst instance.Instance) ([]*agentv1.Attachment, error) {
	return workload.Declared(inst)
}

// Probe finds out which protections an instance's agent would give a user with a home folder. It needs root, and leaves nothing behind.
func Probe(inst instance.Instance, home string) ([]*agentv1.Protection, error) {
	protections, err := workload.Probe()
	if err != nil {
		return nil, err
	}
	return append(protections, workload.ProbeFiles(inst, home)...), nil
}
