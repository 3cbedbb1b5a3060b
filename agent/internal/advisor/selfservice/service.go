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

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const callTimeout = 15 * time.Second

// Service serves every run of an agent.
type Service struct {
	Gateway *client.Gateway
	Recent  *report.Recent
	Mapper  advisor.Mapper
	Off     bool
}

// Limits bound one sandbox's use of the service.
type Limits struct {
	calls, proposals *rate.Limiter
	waiters          *semaphore.Weighted
}

// NewLimits returns the limits for a sandbox.
func NewLimits() *Limits {
	const callsPerSecond, callBurst, proposalInterval, proposalBurst, maxWaiters = 20, 100, 2 * time.Second, 40, 8
	return &Limits{
		calls:     rate.NewLimiter(callsPerSecond, callBurst),
		proposals: rate.NewLimiter(rate.Every(proposalInterval), proposalBurst),
		waiters:   semaphore.NewWeighted(maxWaiters),
	}
}

// Run is what the service needs to know of a run.
type Run struct {
	SandboxID, SandboxName string
	Limits                 *Limits
	Snapshot               func() *enforce.Snapshot
	// Asked hears the id of each proposal that the run has written.
	Asked func(proposalID string)
}

// A call is one request of a run.
type call struct {
	service  *Service
	run      Run
	response http.ResponseWriter
	request  *http.Request
}

// Handler returns the site as one run sees it.
func (s *Service) Handler(run Run) http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, serve func(call)) {
		mux.HandleFunc(pattern, func(response http.ResponseWriter, request *http.Request) {
			c := call{s, run, response, request}
			switch {
			case s.Off:
				c.fail(http.StatusNotFound, "feature_disabled", "policy.local is switched off; ask the user to review the proposals")
			case !run.Limits.calls.Allow():
				c.tooFast()
			default:
				serve(c)
			}
		})
	}
	route("GET /v1/policy/current", call.currentPolicy)
	route("GET /v1/denials", call.denials)
	route("POST /v1/proposals", call.submit)
	route("GET /v1/proposals/{id}", call.status)
	route("GET /v1/proposals/{id}/wait", call.wait)
	route("/", call.notFound)
	return mux
}

func (c call) notFound() {
	c.fail(http.StatusNotFound, "not_found", "the routes are GET /v1/policy/current, GET /v1/denials?last=N, "+
		"POST /v1/proposals, GET /v1/proposals/ID and GET /v1/proposals/ID/wait?timeout=S")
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
	encoded, err := c.run.Snapshot().YAML()
	if err != nil {
		c.fail(http.StatusNotFound, "policy_unavailable", "the policy could not be written as YAML")
		return
	}
	reply(c, http.StatusOK, map[string]string{"format": "yaml", "policy_yaml": string(encoded)})
}

func (c call) denials() {
	const usual, most = 10, 100
	lines, wanted := []string{}, c.number("last", usual, most)
	_ = c.service.Recent.Watch(context.Background(), c.run.SandboxID, false, func(kept *agentv1.WatchDenialsResponse) error {
		// A hidden file looks missing to the sandbox, and must not be told apart here.
		network := slices.DeleteFunc(kept.GetDenials(), func(d *agentv1.Denial) bool { return !apiconst.IsNetworkKind(d.GetKind()) })
		for _, d := range slices.Backward(network[max(len(network)-wanted, 0):]) {
			verb := d.GetMethod()
			if d.GetOperation() != "" {
				verb = d.GetOperation() + " at"
			}
			lines = append(lines, fmt.Sprintf("%s %s %s%s for %s (%s)", time.UnixMilli(d.GetTimeMs()).UTC().Format(time.RFC3339), d.GetOutcome(),
				strings.TrimSpace(verb+" "+text.Endpoint(d.GetHost(), d.GetPort())), d.GetPath(), d.GetBinary(), d.GetReason()))
		}
		return nil
	})
	reply(c, http.StatusOK, struct {
		Denials      []string `json:"denials"`
		LogAvailable bool     `json:"log_available"`
	}{lines, true})
}
