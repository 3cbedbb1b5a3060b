package enforce

import (
	"slices"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func hasCredentialKeys(e *sandboxv1.NetworkEndpoint) bool {
	return e.GetCredentialBinding() != nil || e.GetCredentialSigning() != "" || e.GetTls() == "skip" ||
		e.GetRequestBodyCredentialRewrite() || e.GetWebsocketCredentialRewrite()
}

// noteCredentials finds the endpoints of the snapshot's policy that bear on secrets.
func (s *Snapshot) noteCredentials() {
	s.CredentialEndpoints, s.providers = nil, map[string]bool{}
	for _, rule := range s.Policy.GetNetworkPolicies() {
		for _, e := range rule.GetEndpoints() {
			if hasCredentialKeys(e) {
				s.CredentialEndpoints = append(s.CredentialEndpoints, e)
			}
			if provider := e.GetCredentialBinding().GetProvider(); provider != "" {
				s.providers[provider] = true
			}
		}
	}
}

// secretsAt has none for the sandbox's own server, which would get their values.
func (r *Run) secretsAt(q query) []string {
	if r.SecretsAt == nil || q.OwnListener || q.UDP {
		return nil
	}
	return r.SecretsAt(q.Host, q.Port)
}

// bindSecrets has a connection read if it leads to a bound host. Where the policy wants TLS left alone, it still is.
func (r *Run) bindSecrets(v *verdict) {
	v.to.Secrets = r.secretsAt(v.query)
	if len(v.to.Secrets) == 0 || v.to.Inspection != policy.NotInspected {
		return
	}
	v.to.SkipsTLS = slices.ContainsFunc(v.decision.Granting, func(e *sandboxv1.NetworkEndpoint) bool {
		return e.GetTls() == "skip" || e.GetAllowUninspectedCredentials()
	})
}

// termsOf counts an endpoint with a path only for a request that every server takes for that path.
func (s *Snapshot) termsOf(request *policy.Request, decision policy.Decision) access.CredentialTerms {
	terms := access.CredentialTerms{Providers: s.providers}
	for _, e := range decision.Granting {
		if !hasCredentialKeys(e) {
			continue
		}
		isPlain := request != nil && request.RawPath == "" && request.TargetOverrides == ""
		if e.GetPath() == "" || (isPlain && policy.HasPath(e, request.Path)) {
			terms.Endpoints = append(terms.Endpoints, e)
		}
	}
	return terms
}
