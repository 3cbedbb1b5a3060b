package gateway

import (
	"context"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/openshell/openshell/gateway/internal/store"
)

const scrapeTimeout = 5 * time.Second

// metrics is a [prometheus.Collector].
type metrics struct {
	store      *store.Store
	health     *databaseHealth
	logger     *slog.Logger
	pending    *prometheus.Desc // read from the store, so that it is right after a restart
	decisions  *prometheus.CounterVec
	push       prometheus.Histogram
	calls      *prometheus.CounterVec
	watchers   prometheus.Gauge
	databaseUp *prometheus.Desc
}

func newMetrics(s *store.Store, health *databaseHealth, logger *slog.Logger) *metrics {
	return &metrics{
		store: s, health: health, logger: logger,
		pending: prometheus.NewDesc("openshell_pending_chunks", "Proposals that wait for review.", []string{"sandbox"}, nil),
		decisions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "openshell_decisions_total", Help: "Proposals that were approved, rejected or revoked.",
		}, []string{"sandbox", "decision"}),
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "openshell_gateway_calls_total", Help: "Calls that have ended.",
		}, []string{"method", "code"}),
		watchers: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "openshell_gateway_policy_streams", Help: "Streams on which policies are pushed to agents.",
		}),
		databaseUp: prometheus.NewDesc("openshell_gateway_database_up",
			"1 if the database could be read and written during this scrape.", nil, nil),
		push: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "openshell_policy_push_seconds", Help: "Time from a new revision until the agents that watch it have answered.",
			Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		}),
	}
}

func (m *metrics) Describe(descriptions chan<- *prometheus.Desc) {
	descriptions <- m.pending
	descriptions <- m.databaseUp
	m.calls.Describe(descriptions)
	m.watchers.Describe(descriptions)
	m.decisions.Describe(descriptions)
	m.push.Describe(descriptions)
}

func (m *metrics) Collect(samples chan<- prometheus.Metric) {
	m.decisions.Collect(samples)
	m.push.Collect(samples)
	m.calls.Collect(samples)
	m.watchers.Collect(samples)
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	var sandboxes []store.Summary
	err := m.store.View(ctx, func(tx store.Tx) (err error) {
		sandboxes, err = tx.Summaries(store.Everything)
		return err
	})
	up := 1.0
	if err != nil { // to fail the scrape would hide every other metric, just when they are needed
		m.logger.Warn("cannot count pending proposals", "error", err)
		up = 0
	} else if m.health.check(0) != nil {
		up = 0
	}
	samples <- prometheus.MustNewConstMetric(m.databaseUp, prometheus.GaugeValue, up)
	for _, sandbox := range sandboxes {
		samples <- prometheus.MustNewConstMetric(m.pending, prometheus.GaugeValue, float64(sandbox.Pending), sandbox.Name)
	}
}

func (m *metrics) forget(sandbox string) {
	m.decisions.DeletePartialMatch(prometheus.Labels{"sandbox": sandbox})
}
