package selfservice

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/access"
)

func TestTheSandboxIsNotToldOfItsRefusedFiles(t *testing.T) {
	sink := &report.Sink{Metrics: report.NewMetrics(nil), Logger: slog.New(slog.DiscardHandler)}
	run := sink.NewSandbox("id", "box").AddRun(report.RunSetup{ID: "run"})
	run.Report(access.Denial{Access: access.Access{Host: "a.test", Port: 443}, Count: 1, Outcome: access.Denied})
	run.Report(access.Denial{Access: access.Access{File: access.File{Path: "/secret", Use: access.Read}}, Count: 1, Outcome: access.Hidden})
	site := (&Service{Recent: &sink.Recent}).Handler(Run{SandboxID: "id", Limits: NewLimits()})
	for _, target := range []string{"/v1/denials", "/v1/denials?last=1"} {
		answer := httptest.NewRecorder()
		site.ServeHTTP(answer, httptest.NewRequestWithContext(t.Context(), http.MethodGet, target, nil))
		if body := answer.Body.String(); !strings.Contains(body, "a.test:443") || strings.Contains(body, "secret") {
			t.Errorf("%s: got %s", target, body)
		}
	}
}
