package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

const prometheusAt, scrapedAt = "127.0.0.1:19090", "127.0.0.1:19466"

func monitoringFile(name string) string { return must(filepath.Abs("../packaging/monitoring/" + name)) }

func dashboardQueries() (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(json.Unmarshal(must(os.ReadFile(monitoringFile("dashboard.json"))), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$sandbox", ".*", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	return queries
}

func alertQueries() (queries []string) {
	var alerts struct {
		Groups []struct{ Rules []struct{ Expr string } }
	}
	check(yaml.Unmarshal(must(os.ReadFile(monitoringFile("alerts.yaml"))), &alerts))
	for _, rule := range alerts.Groups[0].Rules {
		queries = append(queries, rule.Expr)
	}
	return queries
}

func TestPrometheusAnswersEveryQueryOfTheDashboardAndTheAlerts(t *testing.T) {
	l := newBareLab(t).up("--metrics", scrapedAt, "--stand-in-range", "198.18.0.0/24")
	l.exec("promtool", "check", "rules", monitoringFile("alerts.yaml")).succeeds()
	l.exec("promtool", "test", "rules", monitoringFile("alerts_test.yaml")).succeeds()
	config := l.file("prometheus.yaml", fmt.Sprintf("{global: {scrape_interval: 200ms}, scrape_configs: [{job_name: openshell, static_configs: [{targets: [%q]}]}]}", scrapedAt))
	l.serveAt(prometheusAt, "prometheus", "--config.file", config, "--storage.tsdb.path", "series", "--web.listen-address", prometheusAt)
	query := func(expression string) outcome {
		return l.exec("promtool", "query", "instant", "http://"+prometheusAt, expression)
	}
	hasValue := func(expression string) bool {
		answer := query(expression).stdout
		return strings.Contains(answer, "=>") && !strings.Contains(answer, "NaN")
	}
	l.eventually("a scrape", func() bool { return hasValue("up == 1") })

	p := l.directProbe()
	l.attach("--cgroup", string(l.newCgroup())).succeeds()
	p.gets("tcp('b.example.com')", "EPERM")
	l.approve(l.proposal("b.example.com"))
	p.gets("len([gethostbyname(f'n{i}.example.com') for i in range(300)])", "300")
	for _, expression := range dashboardQueries() {
		l.eventually("a value for "+expression, func() bool { return hasValue(expression) })
	}
	// A healthy daemon raises no alert, so a misspelt name would go unseen.
	for _, expression := range alertQueries() {
		query(expression).succeeds()
		for _, name := range regexp.MustCompile(`openshell_\w+`).FindAllString(expression, -1) {
			l.expect(hasValue(name), "the daemon has no %s", name)
		}
	}
	l.exec(bash, "-o", "pipefail", "-c", "curl -sSf http://"+scrapedAt+"/metrics | promtool check metrics").succeeds()
}
