package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync/atomic"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/gateway"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/door"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/pki"
)

// A daemon is the gateway, the agent or both, in this process.
type daemon struct {
	*app
	halves
	settings *settings
	log      io.Writer
	// ready is called once every socket answers.
	ready func() error

	inst     instance.Instance
	remote   *client.Remote
	door     door.Door
	logger   *slog.Logger
	registry *prometheus.Registry
	shown    map[string]string
	ownPorts []uint16
	running  atomic.Pointer[agent.Agent]
	undo     []func() error
}

func (d *daemon) serve(ctx context.Context) (err error) {
	ctx, stop := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM)
	defer stop()
	// In reverse, so that the gateway is there for the agent's last denials.
	defer func() {
		for i := range d.undo {
			err = errors.Join(err, d.undo[len(d.undo)-1-i]())
		}
	}()
	if d.halves.gateway {
		d.choice.takeLocal()
	} else if d.choice.isGiven() { // not root's own selection, which is for its commands
		if d.remote, err = d.choice.remote(); err != nil {
			return err
		}
	}
	if err := d.claimInstance(); err != nil {
		return err
	}
	if err := d.serveMetrics(); err != nil {
		return err
	}
	if d.halves.gateway {
		if err := d.startGateway(ctx, stop); err != nil {
			return err
		}
	}
	if d.halves.agent {
		if err := d.startAgent(stop); err != nil {
			return err
		}
	}
	if err := d.ready(); err != nil {
		return err
	}
	d.logger.Info("serving", "gateway", d.halves.gateway, "agent", d.halves.agent, "pid", os.Getpid())
	_, _ = systemd.SdNotify(false, systemd.SdNotifyReady) // systemd gives up on a unit that it does not hear from
	<-ctx.Done()
	_, _ = systemd.SdNotify(false, systemd.SdNotifyStopping)
	return nil
}

func (a *app) needRoot(purpose string, command ...string) error {
	if insideSandbox() {
		return fmt.Errorf("cannot %s from inside a sandbox", purpose)
	} else if os.Geteuid() != 0 {
		return fmt.Errorf("only root can %s; use: sudo %s", purpose, a.commandLine(command...))
	}
	return nil
}

func (d *daemon) claimInstance() (err error) {
	if d.inst, err = d.instance(); err != nil {
		return err
	}
	if d.door.Starter, err = callerUID(); err != nil {
		return err
	}
	if err := d.inst.Create(); err != nil {
		return fmt.Errorf("make the instance's folders: %w", err)
	}
	for name, wanted := range map[string]bool{"gateway": d.halves.gateway || d.remote != nil, "agent": d.halves.agent} {
		if !wanted {
			continue
		}
		lock, err := d.inst.TryLock(name)
		if errors.Is(err, instance.ErrLocked) {
			return fmt.Errorf("the %s is running already; see: %s", name, d.commandLine("status"))
		} else if err != nil {
			return err
		}
		d.undo = append(d.undo, lock.Close)
	}
	d.logger, d.registry = slog.New(slog.NewTextHandler(d.log, nil)), prometheus.NewRegistry()
	if d.halves.gateway {
		d.settings.database = cmp.Or(d.settings.database, d.inst.Database())
	}
	if d.shown = d.settings.inForce(); d.remote != nil {
		d.shown[endpointFlag] = d.remote.Endpoints
	}
	return nil
}

func (d *daemon) serveMetrics() error {
	if d.settings.metrics == metricsOff {
		return nil
	}
	listener, err := net.Listen("tcp", d.settings.metrics)
	if errors.Is(err, unix.EADDRINUSE) && !isGiven(d.settings.flags.Lookup("metrics")) {
		d.notice("warning: %s is busy, so there are no metrics; choose another address with --metrics", defaultMetrics)
		d.shown["metrics"] = metricsOff
		return nil
	} else if err != nil {
		return fmt.Errorf("serve metrics: %w", err)
	}
	d.ownPorts = append(d.ownPorts, listener.Addr().(*net.TCPAddr).AddrPort().Port())
	d.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes, series := http.NewServeMux(), promhttp.HandlerFor(d.registry, promhttp.HandlerOpts{})
	routes.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if running := d.running.Load(); running != nil {
			running.CountDenials()
		}
		series.ServeHTTP(w, r)
	})
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go server.Serve(listener) //nolint:errcheck // it ends only with Close
	d.undo = append(d.undo, server.Close)
	return nil
}

func (d *daemon) startGateway(ctx context.Context, ended func()) error {
	remotes, err := d.listenForRemotes()
	if err != nil {
		return err
	}
	g, err := gateway.Open(ctx, gateway.Config{
		KeepRevisions: d.settings.keepRevisions,
		Database:      d.settings.database, Network: d.network(), Door: d.door, Settings: d.shown, Logger: d.logger, Metrics: d.registry,
	})
	if err != nil {
		return err
	}
	d.undo = append(d.undo, g.Close)
	listener, err := peer.Listen(d.inst.GatewaySocket())
	if err == nil {
		d.inBackground(func(ctx context.Context, l net.Listener) error { return g.Serve(ctx, l, remotes...) }, listener, d.inst.GatewaySocket(), ended)
	}
	return err
}

func (d *daemon) listenForRemotes() (_ []gateway.Remote, err error) {
	s := d.settings
	var config *tls.Config
	switch {
	case s.listenFiles == pki.Files{}:
	case s.listen == "" || s.listenFiles.Certificate == "":
		return nil, errors.New("--listen-cert, --listen-key and --client-ca need --listen, and the last needs the first two")
	default:
		if config, err = s.listenFiles.Config(); err != nil {
			return nil, err
		}
	}
	if s.listen == "" {
		return nil, nil
	}
	remote, err := gateway.Listen(s.listen, config)
	if errors.Is(err, gateway.ErrNeedsTLS) {
		return nil, fmt.Errorf("%w; give --listen-cert and --listen-key, which this makes: openshell gateway cert server --help", err)
	} else if err != nil {
		return nil, err
	}
	d.shown["listen"], d.ownPorts = remote.Addr().String(), append(d.ownPorts, remote.Addr().(*net.TCPAddr).AddrPort().Port())
	return []gateway.Remote{remote}, nil
}

func (d *daemon) startAgent(ended func()) error {
	s := d.settings
	patterns, err := os.ReadFile(cmp.Or(s.patterns, os.DevNull))
	if err != nil {
		return fmt.Errorf("read the patterns: %w", err)
	}
	listener, err := peer.Listen(d.inst.AgentSocket())
	if err != nil {
		return err
	}
	a, err := agent.Open(agent.Config{
		Instance: d.inst, Network: d.network(), Door: d.door, OwnPorts: d.ownPorts, Settings: d.shown, Logger: d.logger, Metrics: d.registry,
		FlushInterval: time.Duration(s.flushInterval), PollInterval: time.Duration(s.pollInterval),
		ResolveDenied: s.resolveDenied, InternalDomains: s.internalDomains,
		Patterns: patterns, NoPolicyLocal: !s.policyLocal, InferenceTimeout: time.Duration(s.inferenceTimeout),
		InferenceURL: s.inferenceURL, InferenceModel: s.inferenceModel, InferenceKey: os.Getenv(inferenceKeyVariable),
		Gateway: d.remote, UpstreamProxy: s.upstreamProxy, UpstreamExceptions: s.upstreamExceptions,
		ReviewCommand: func(sandbox string) string { return d.commandLine("rule", "get", sandbox) },
	})
	if err != nil {
		listener.Close()
		if _, isSetting := errors.AsType[agent.SettingError](err); isSetting {
			return err
		}
		return fmt.Errorf("start the agent: %w\nto check this machine: sudo %s", err, d.commandLine("doctor"))
	}
	d.running.Store(a)
	d.inBackground(a.Serve, listener, d.inst.AgentSocket(), ended)
	if d.remote != nil {
		if listener, err = peer.Listen(d.inst.GatewaySocket()); err == nil {
			d.inBackground(a.Forward, listener, d.inst.GatewaySocket(), ended)
		}
	}
	return err
}

func (d *daemon) inBackground(serve func(context.Context, net.Listener) error, listener net.Listener, socket string, ended func()) {
	ctx, stop := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() {
		result <- serve(ctx, listener)
		ended()
	}()
	d.undo = append(d.undo, func() error {
		stop()
		defer os.Remove(socket)
		return <-result
	})
}
