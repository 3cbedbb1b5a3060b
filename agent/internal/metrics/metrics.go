// Package metrics holds the agent's Prometheus series. No label takes a value
// that a sandbox can choose.
package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// What the agent sheds, as values of the label "kind".
const (
	ShedDetail     = "denial_detail"
	ShedProposal   = "proposal"
	ShedName       = "name"
	ShedConnection = "connection"
	ShedQuery      = "query"
	ShedModel      = "model"
	ShedUpload     = "upload"
	ShedLogLine    = "log_line"
)

// Set is the series of one agent.
type Set struct {
	Denials        *prometheus.CounterVec
	Allowed        *prometheus.CounterVec
	Direct         *prometheus.CounterVec
	Shed           *prometheus.CounterVec
	ReloadFailures *prometheus.CounterVec
	ModelCalls     *prometheus.CounterVec
	PolicyVersion  *prometheus.GaugeVec
	Runs           prometheus.Gauge
	LinkUp         prometheus.Gauge
}

// New registers the series, unless registry is nil.
func New(registry prometheus.Registerer) *Set {
	f := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"sandbox"}, labels...))
	}
	return &Set{
		Denials:        counter("openshell_denials_total", "Attempts that were refused. It is exact, also when events are shed.", "stage"),
		Allowed:        counter("openshell_allowed_connections_total", "Connections and proxied requests that a rule allowed."),
		Direct:         counter("openshell_direct_connections_total", "Those of the allowed connections that went straight to their server."),
		Shed:           counter("openshell_shed_events_total", "What was dropped because a limit was reached.", "kind"),
		ReloadFailures: counter("openshell_policy_reload_failures_total", "Revisions that could not be loaded."),
		ModelCalls:     counter("openshell_model_calls_total", "Calls that asked the model about proposals.", "outcome"),
		PolicyVersion:  f.NewGaugeVec(prometheus.GaugeOpts{Name: "openshell_policy_version", Help: "The revision that was loaded last."}, []string{"sandbox"}),
		Runs:           f.NewGauge(prometheus.GaugeOpts{Name: "openshell_runs", Help: "Commands that are running."}),
		LinkUp:         f.NewGauge(prometheus.GaugeOpts{Name: "openshell_gateway_link_up", Help: "1 while the agent is connected to its gateway."}),
	}
}
