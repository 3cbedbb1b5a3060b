package proxy

import (
	"net/http"

	"github.com/openshell/openshell/policy"
)

// localSite returns the handler of a site that the agent serves itself.
func (s *Session) localSite(host string) http.Handler {
	if host == policy.PolicySite {
		return s.PolicySite
	}
	return s.proxy.InferenceSite
}

// A nextStep is a call that a coding agent can make about a refusal.
type nextStep struct {
	Action string `json:"action"`
	Method string `json:"method"`
	URL    string `json:"url"`
}

const localGuidance = ` To ask for other or more access, POST {"intent_summary": "why", "operations": [{"addRule": {"ruleName": "NAME", "rule":` +
	` {"endpoints": [{"host": "HOST", "port": 443}], "binaries": [{"path": "PROGRAM"}]}}}]} to http://policy.local/v1/proposals,` +
	` and then GET http://policy.local/v1/proposals/ID/wait for the decision. Do not look for a way around the policy.`

var localSteps = []nextStep{
	{"inspect_policy", http.MethodGet, "http://policy.local/v1/policy/current"},
	{"inspect_recent_denials", http.MethodGet, "http://policy.local/v1/denials?last=10"},
	{"submit_proposal", http.MethodPost, "http://policy.local/v1/proposals"},
}
