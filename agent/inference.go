package agent

import (
	"context"
	"net/http"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor/llm"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/policy"
)

// inferenceSite returns where inference.local leads, and the binding of the daemon's key to it. model may be nil.
func inferenceSite(model *llm.Server) (*proxy.Alias, []secrets.Binding) {
	if model == nil {
		return nil, nil
	}
	alias := &proxy.Alias{
		URL: model.URL, Prefix: "/v1", Headers: []string{"Accept", "Content-Type", "User-Agent"},
		// The key may open more, such as stored files, than a sandbox was meant to have.
		Requests:  []string{"POST /v1/chat/completions", "POST /v1/completions", "POST /v1/embeddings", "POST /v1/responses", "GET /v1/models"},
		Transport: &http.Transport{DisableCompression: true, IdleConnTimeout: time.Minute},
	}
	if model.Key == "" {
		return alias, nil
	}
	alias.Headers = append(alias.Headers, credential.Authorization)
	return alias, []secrets.Binding{{
		ID: policy.InferenceSite, Name: "the daemon's key for its model", IsUnasked: true,
		Hosts: []credential.Host{{Name: policy.InferenceSite}},
		Read:  func(context.Context) (secrets.Value, error) { return secrets.Value{Text: model.Key}, nil },
	}}
}
