package workload

import "github.com/prometheus/client_golang/prometheus"

var inForce = prometheus.NewDesc("openshell_attachment_in_force",
	"1 while an attached cgroup has its hooks and its policy.", []string{"sandbox", "cgroup"}, nil)

// Describe is part of [prometheus.Collector].
func (*Manager) Describe(descriptions chan<- *prometheus.Desc) { descriptions <- inForce }

// Collect looks at each attachment anew, so that its gauge is never stale.
func (m *Manager) Collect(metrics chan<- prometheus.Metric) {
	for _, a := range m.attachments.list() {
		value := 0.0
		if a.GetInForce() {
			value = 1
		}
		metrics <- prometheus.MustNewConstMetric(inForce, prometheus.GaugeValue, value, a.GetSandbox(), a.GetCgroup())
	}
}
