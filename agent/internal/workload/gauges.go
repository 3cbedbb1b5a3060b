package workload

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

var inForce = prometheus.NewDesc("openshell_attachment_in_force",
	"1 while an attached cgroup has its hooks and its policy.", []string{"sandbox", "cgroup"}, nil)

// Describe is part of [prometheus.Collector].
func (*Manager) Describe(descriptions chan<- *prometheus.Desc) { descriptions <- inForce }

// Collect looks at each attachment anew, so that its gauge is never stale.
// Those whose declarations cannot be read have no cgroup. They share one series, since a repeated one fails the whole scrape.
func (m *Manager) Collect(metrics chan<- prometheus.Metric) {
	sameCgroup := func(x, y *agentv1.Attachment) bool { return x.GetCgroup() == y.GetCgroup() }
	for _, a := range slices.CompactFunc(m.attachments.list(), sameCgroup) {
		value := 0.0
		if a.GetInForce() {
			value = 1
		}
		metrics <- prometheus.MustNewConstMetric(inForce, prometheus.GaugeValue, value, a.GetSandbox(), a.GetCgroup())
	}
}
