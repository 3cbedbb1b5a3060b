// Package daemon runs the gateway, the agent or both in this process. It holds their settings,
// opens their listeners, and starts and stops them. It is not part of the module's Go API.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/gateway"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/localauth"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/policy"
)

// Parts says which parts of the daemon a process runs.
type Parts struct{ Gateway, Agent bool }

// Config is what [Serve] needs.
type Config struct {
	Parts
	Settings
	Instance instance.Instance
	Network  policy.Network
	// Remote is the gateway that the agent uses. It is nil for the instance's own.
	Remote *client.Remote
	// Starter is the user whose sudo started the daemon, who may call it.
	Starter uint32
	// Shown has the settings as `status` shows them, by the names of their flags. Serve adds what it finds out.
	Shown map[string]string
	// Log takes the log, unless the daemon is Detached.
	Log io.Writer
	// Detached means that [Spawn] started this process. It then logs to the instance's file.
	Detached bool
	// Notice tells the user something while the daemon starts.
	Notice func(format string, args ...any)
	// CommandLine writes an openshell command for the user to copy.
	CommandLine func(args ...string) string
}

type daemon struct {
	Config
	logger   *slog.Logger
	registry *prometheus.Registry
	// ownPorts are the TCP ports that this process listens on, which no sandbox may reach.
	ownPorts []uint16
	// runningAgent is nil until the agent has started.
	runningAgent atomic.Pointer[agent.Agent]
	// stop makes Serve return.
	stop    context.CancelFunc
	closers []func() error
}

// Serve runs the daemon until ctx ends, SIGINT or SIGTERM arrives, or one of its parts stops.
func Serve(ctx context.Context, config Config) error {
	ctx, stop := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM)
	defer stop()
	addSpareProcessors()
	coarsenTimers()
	d := &daemon{Config: config, registry: prometheus.NewRegistry(), stop: stop}
	err := d.run(ctx)
	// In reverse, so that the gateway is there for the agent's last denials.
	for _, closer := range slices.Backward(d.closers) {
		closeErr := closer()
		err = errors.Join(err, closeErr)
	}
	return err
}

func (d *daemon) run(ctx context.Context) error {
	log := &logFile{}
	if d.Detached {
		d.Log = log
	}
	d.logger = slog.New(slog.NewTextHandler(d.Log, nil))
	if err := d.lockInstance(); err != nil {
		return err
	}
	if err := d.serveMetrics(); err != nil {
		return err
	}
	if d.Gateway {
		if err := d.startGateway(ctx); err != nil {
			return err
		}
	}
	if d.Agent {
		if err := d.startAgent(); err != nil {
			return err
		}
	}
	if d.Detached {
		if err := log.takeOverStreams(d.Instance.Log()); err != nil {
			return err
		}
	}
	d.logger.Info("serving", "gateway", d.Gateway, "agent", d.Agent, "pid", os.Getpid())
	_, _ = systemd.SdNotify(false, systemd.SdNotifyReady) // systemd gives up on a unit that it does not hear from
	<-ctx.Done()
	_, _ = systemd.SdNotify(false, systemd.SdNotifyStopping)
	return nil
}

// lockInstance makes the instance's folders, and takes the lock of each socket that this process will serve.
func (d *daemon) lockInstance() error {
	if err := d.Instance.Create(); err != nil {
		return fmt.Errorf("make the instance's folders: %w", err)
	}
	for name, wanted := range map[string]bool{"gateway": d.Gateway || d.Remote != nil, "agent": d.Agent} {
		if !wanted {
			continue
		}
		lock, err := d.Instance.TryLock(name)
		if errors.Is(err, instance.ErrLocked) {
			return fmt.Errorf("the %s is running already; see: %s", name, d.CommandLine("status"))
		} else if err != nil {
			return err
		}
		d.closers = append(d.closers, lock.Close)
	}
	return nil
}

func (d *daemon) startGateway(ctx context.Context) error {
	if d.Database == "" {
		d.Database = d.Instance.Database()
		d.Shown["database"] = d.Database
	}
	remotes, err := d.listenForRemotes()
	if err != nil {
		return err
	}
	g, err := gateway.Open(ctx, gateway.Config{
		Database:      d.Database,
		KeepRevisions: d.KeepRevisions,
		Network:       d.Network,
		LocalAuth:     localauth.Checker{Starter: d.Starter},
		Settings:      d.Shown,
		Logger:        d.logger,
		Metrics:       d.registry,
	})
	if err != nil {
		return err
	}
	d.closers = append(d.closers, g.Close)
	listener, err := peer.Listen(d.Instance.GatewaySocket())
	if err != nil {
		return err
	}
	serve := func(ctx context.Context, local net.Listener) error { return g.Serve(ctx, local, remotes...) }
	d.serveInBackground(serve, listener, d.Instance.GatewaySocket())
	return nil
}

func (d *daemon) startAgent() error {
	patterns, err := os.ReadFile(cmp.Or(d.Patterns, os.DevNull))
	if err != nil {
		return fmt.Errorf("read the patterns: %w", err)
	}
	listener, err := peer.Listen(d.Instance.AgentSocket())
	if err != nil {
		return err
	}
	a, err := agent.Open(d.agentConfig(patterns))
	if err != nil {
		listener.Close()
		if _, isSetting := errors.AsType[agent.SettingError](err); isSetting {
			return err
		}
		return fmt.Errorf("start the agent: %w\nto check this machine: sudo %s", err, d.CommandLine("doctor"))
	}
	d.runningAgent.Store(a)
	d.serveInBackground(a.Serve, listener, d.Instance.AgentSocket())
	if d.Remote == nil {
		return nil
	}
	// Local commands reach a remote gateway through the agent.
	listener, err = peer.Listen(d.Instance.GatewaySocket())
	if err != nil {
		return err
	}
	d.serveInBackground(a.Forward, listener, d.Instance.GatewaySocket())
	return nil
}

func (d *daemon) agentConfig(patterns []byte) agent.Config {
	return agent.Config{
		Instance:           d.Instance,
		Network:            d.Network,
		LocalAuth:          localauth.Checker{Starter: d.Starter},
		OwnPorts:           d.ownPorts,
		Settings:           d.Shown,
		Logger:             d.logger,
		Metrics:            d.registry,
		FlushInterval:      d.FlushInterval,
		PollInterval:       d.PollInterval,
		ResolveDenied:      d.ResolveDenied,
		InternalDomains:    d.InternalDomains,
		Patterns:           patterns,
		NoPolicyLocal:      !d.PolicyLocal,
		InferenceTimeout:   d.InferenceTimeout,
		InferenceURL:       d.InferenceURL,
		InferenceModel:     d.InferenceModel,
		InferenceKey:       os.Getenv(InferenceKeyVariable),
		Gateway:            d.Remote,
		UpstreamProxy:      d.UpstreamProxy,
		UpstreamExceptions: d.UpstreamExceptions,
		CommandLine:        d.CommandLine,
	}
}
