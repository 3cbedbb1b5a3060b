// Package selfservice is http://policy.local, where a sandboxed program reads its
// policy and its denials, asks for a rule, and waits for the decision.
package selfservice

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const callTimeout = 15 * time.Second

// Service serves every run of an agent.
type Service struct {
	Gateway *client.Gateway
	Journal *sandbox.Journal
	Mapper  advisor.Mapper
	Off     bool
}

// A call is one request of a run.
type call struct {
	*Service
	run      *sandbox.Run
	response http.ResponseWriter
	request  *http.Request
}

// Serve answers a run's request.
func (s *Service) Serve(response http.ResponseWriter, request *http.Request, run *sandbox.Run) {
	c := call{s, run, response, request}
	route := request.Method + " " + request.URL.Path
	id, aboutOne := strings.CutPrefix(route, "GET /v1/proposals/")
	id, waits := strings.CutSuffix(id, "/wait")
	switch {
	case s.Off:
		c.fail(http.StatusNotFound, "feature_disabled", "policy.local is switched off; ask the user to review the proposals")
	case !run.Sandbox.Asking.Calls.Allow():
		c.tooFast()
	case route == "GET /v1/policy/current":
		c.currentPolicy()
	case route == "GET /v1/denials":
		c.denials()
	case route == "POST /v1/proposals":
		c.submit()
	case aboutOne:
		c.status(id, waits)
	default:
		c.fail(http.StatusNotFound, "not_found",
			"the routes are GET /v1/policy/current, GET /v1/denials?last=N, POST /v1/proposals, GET /v1/proposals/ID and GET /v1/proposals/ID/wait?timeout=S")
	}
}

func reply[Body any](c call, status int, body Body) {
	c.response.Header().Set("Content-Type", "application/json")
	c.response.WriteHeader(status)
	_ = json.NewEncoder(c.response).Encode(body) // the client may have gone
}

func (c call) fail(status int, code, detail string) {
	reply(c, status, map[string]string{"error": code, "detail": detail})
}

func (c call) tooFast() {
	c.response.Header().Set("Retry-After", "2")
	c.fail(http.StatusTooManyRequests, "rate_limited", "this sandbox asks too often; wait a moment")
}

// number keeps a parameter within its range.
func (c call) number(name string, usual, most int) int {
	n, err := strconv.Atoi(c.request.URL.Query().Get(name))
	if err != nil {
		return usual
	}
	return min(max(n, 1), most)
}

func (c call) currentPolicy() {
	encoded, err := c.run.Revision().YAML()
	if err != nil {
		c.fail(http.StatusNotFound, "policy_unavailable", "the policy could not be written as YAML")
		return
	}
	reply(c, http.StatusOK, map[string]string{"format": "yaml", "policy_yaml": string(encoded)})
}

func (c call) denials() {
	const usual, most = 10, 100
	lines, wanted := []string{}, c.number("last", usual, most)
	_ = c.Journal.Watch(context.Background(), c.run.Sandbox.ID, false, func(kept *agentv1.WatchDenialsResponse) error {
		for _, d := range slices.Backward(kept.GetDenials()[max(len(kept.GetDenials())-wanted, 0):]) {
			lines = append(lines, fmt.Sprintf("%s %s %s%s for %s (%s)", time.UnixMilli(d.GetTimeMs()).UTC().Format(time.RFC3339), d.GetOutcome(),
				strings.TrimSpace(d.GetMethod()+" "+text.Endpoint(d.GetHost(), d.GetPort())), d.GetPath(), d.GetBinary(), d.GetReason()))
		}
		return nil
	})
	reply(c, http.StatusOK, struct {
		Denials      []string `json:"denials"`
		LogAvailable bool     `json:"log_available"`
	}{lines, true})
}
