package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/gateway"
	"github.com/openshell/openshell/internal/pki"
)

func (d *daemon) serveMetrics() error {
	if d.Metrics == MetricsOff {
		return nil
	}
	listener, err := net.Listen("tcp", d.Metrics)
	if errors.Is(err, unix.EADDRINUSE) && !d.MetricsGiven {
		d.Notice("warning: %s is busy, so there are no metrics; choose another address with --metrics", d.Metrics)
		d.Shown["metrics"] = MetricsOff
		return nil
	} else if err != nil {
		return fmt.Errorf("serve metrics: %w", err)
	}
	d.ownPorts = append(d.ownPorts, portOf(listener))
	d.registry.MustRegister(collectors.NewGoCollector())
	d.registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes, series := http.NewServeMux(), promhttp.HandlerFor(d.registry, promhttp.HandlerOpts{})
	routes.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if running := d.runningAgent.Load(); running != nil {
			running.RefreshMetrics(r.Context())
		}
		series.ServeHTTP(w, r)
	})
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go server.Serve(listener) //nolint:errcheck // it ends only with Close
	d.closers = append(d.closers, server.Close)
	return nil
}

func portOf(listener net.Listener) uint16 { return listener.Addr().(*net.TCPAddr).AddrPort().Port() }

// listenForRemotes opens the gateway's TCP listener, if it is to have one.
func (d *daemon) listenForRemotes() ([]gateway.Remote, error) {
	config, err := d.listenerTLS()
	if err != nil || d.Listen == "" {
		return nil, err
	}
	remote, err := gateway.Listen(d.Listen, config)
	if errors.Is(err, gateway.ErrNeedsTLS) {
		const hint = "give --listen-cert and --listen-key, which this makes: openshell gateway cert server --help"
		return nil, fmt.Errorf("%w; %s", err, hint)
	} else if err != nil {
		return nil, err
	}
	d.Shown["listen"] = remote.Addr().String()
	d.ownPorts = append(d.ownPorts, portOf(remote))
	return []gateway.Remote{remote}, nil
}

// listenerTLS returns nil for cleartext.
func (d *daemon) listenerTLS() (*tls.Config, error) {
	if d.ListenFiles == (pki.Files{}) {
		return nil, nil
	}
	if d.Listen == "" || d.ListenFiles.Certificate == "" {
		return nil, errors.New("--listen-cert, --listen-key and --client-ca need --listen, and the last needs the first two")
	}
	return d.ListenFiles.Config()
}

// serveInBackground serves a Unix socket until the daemon stops, and then removes it.
// If serve returns early, the daemon stops.
func (d *daemon) serveInBackground(serve func(context.Context, net.Listener) error, listener net.Listener, path string) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() {
		result <- serve(ctx, listener)
		d.stop()
	}()
	d.closers = append(d.closers, func() error {
		cancel()
		defer os.Remove(path)
		return <-result
	})
}
