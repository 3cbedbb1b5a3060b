package report

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// What the agent drops when a limit is reached, as values of the label "kind".
const (
	DroppedDetail     = "denial_detail"
	DroppedProposal   = "proposal"
	DroppedName       = "name"
	DroppedConnection = "connection"
	DroppedQuery      = "query"
	DroppedModel      = "model"
	DroppedUpload     = "upload"
	DroppedLogLine    = "log_line"
)

// Metrics are the series of one agent. No label takes a value that a sandbox can choose.
type Metrics struct {
	Denials        *prometheus.CounterVec
	Allowed        *prometheus.CounterVec
	Direct         *prometheus.CounterVec
	Dropped        *prometheus.CounterVec
	ReloadFailures *prometheus.CounterVec
	ModelCalls     *prometheus.CounterVec
	SecretUses     *prometheus.CounterVec
	PolicyVersion  *prometheus.GaugeVec
	Runs           prometheus.Gauge
	GatewayUp      prometheus.Gauge
}

// NewMetrics registers the series, unless registry is nil.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	f := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"sandbox"}, labels...))
	}
	return &Metrics{
		Denials:        counter("openshell_denials_total", "Attempts that were refused. It is exact, also when events are dropped.", "stage"),
		Allowed:        counter("openshell_allowed_connections_total", "Connections and proxied requests that a rule allowed."),
		Direct:         counter("openshell_direct_connections_total", "Those of the allowed connections that went straight to their server."),
		Dropped:        counter("openshell_shed_events_total", "What was dropped because a limit was reached.", "kind"),
		ReloadFailures: counter("openshell_policy_reload_failures_total", "Revisions that could not be loaded."),
		ModelCalls:     counter("openshell_model_calls_total", "Calls that asked the model about proposals.", "outcome"),
		SecretUses:     counter("openshell_secret_uses_total", "Requests and WebSocket messages that a secret was put into.", "secret"),
		PolicyVersion:  f.NewGaugeVec(prometheus.GaugeOpts{Name: "openshell_policy_version", Help: "The revision that was loaded last."}, []string{"sandbox"}),
		Runs:           f.NewGauge(prometheus.GaugeOpts{Name: "openshell_runs", Help: "Commands that are running."}),
		GatewayUp:      f.NewGauge(prometheus.GaugeOpts{Name: "openshell_gateway_link_up", Help: "1 while the agent is connected to its gateway."}),
	}
}

// Forget removes a sandbox's series.
func (m *Metrics) Forget(sandbox string) {
	labels := prometheus.Labels{"sandbox": sandbox}
	for _, counters := range []*prometheus.CounterVec{m.Denials, m.Allowed, m.Direct, m.Dropped, m.ReloadFailures, m.ModelCalls, m.SecretUses} {
		counters.DeletePartialMatch(labels)
	}
	m.PolicyVersion.DeletePartialMatch(labels)
}
