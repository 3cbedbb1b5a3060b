package selfservice

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	maxBodyBytes = 64 << 10
	maxTriples   = 20
)

var plainName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9][\w.-]{0,63}$`) })

type proposal struct {
	Intent     string `json:"intent_summary"`
	Operations []struct {
		AddRule struct {
			RuleName string
			Rule     json.RawMessage
		}
	}
}

func (c call) submit() {
	_ = http.NewResponseController(c.response).SetReadDeadline(time.Now().Add(callTimeout))
	var sent proposal
	err := json.NewDecoder(http.MaxBytesReader(c.response, c.request.Body, maxBodyBytes)).Decode(&sent)
	var proposals []*openshellv1.PolicyChunk
	if err == nil {
		proposals, err = c.split(sent)
	}
	if err != nil {
		c.fail(http.StatusBadRequest, "invalid_proposal", err.Error())
		return
	}
	if !c.run.Limits.proposals.AllowN(time.Now(), len(proposals)) {
		c.tooFast()
		return
	}
	ctx, cancel := context.WithTimeout(c.request.Context(), callTimeout)
	defer cancel()
	stored, err := c.service.Gateway.SubmitPolicyAnalysis(ctx, &openshellv1.SubmitPolicyAnalysisRequest{Name: c.run.SandboxName, SandboxId: c.run.SandboxID, AnalysisMode: "agent_authored", ProposedChunks: proposals})
	if err != nil {
		c.fail(http.StatusBadGateway, "proposal_submit_failed", "the gateway did not take the proposal; try again later")
		return
	}
	for i, outcome := range stored.GetOutcomes() {
		if outcome.GetChunkId() != "" && i < len(proposals) {
			c.run.Asked(outcome.GetChunkId())
		}
	}
	reply(c, http.StatusAccepted, struct {
		Status   string   `json:"status"`
		Accepted uint32   `json:"accepted_chunks"`
		Rejected uint32   `json:"rejected_chunks"`
		Reasons  []string `json:"rejection_reasons"`
		IDs      []string `json:"accepted_chunk_ids"`
	}{"submitted", stored.GetAcceptedChunks(), stored.GetRejectedChunks(), append([]string{}, stored.GetRejectionReasons()...), append([]string{}, stored.GetAcceptedChunkIds()...)})
}

// split gives each host, port and program a proposal of its own.
func (c call) split(sent proposal) (proposals []*openshellv1.PolicyChunk, err error) {
	snapshot := c.run.Snapshot()
	known := advisor.NewKnown(snapshot.Engine, snapshot.Policy)
	for _, operation := range sent.Operations {
		if operation.AddRule.Rule == nil {
			return nil, errors.New("each operation must be an addRule with a ruleName and a rule")
		}
		rule, _, err := policy.ParseRule("rule", operation.AddRule.Rule, c.service.Mapper.Site)
		if err != nil {
			return nil, err
		}
		name := cmp.Or(operation.AddRule.RuleName, rule.GetName())
		if !plainName().MatchString(name) || len(rule.GetEndpoints()) == 0 || len(rule.GetBinaries()) == 0 {
			return nil, errors.New("a rule needs endpoints, binaries, and a ruleName of up to 64 letters, digits, dots, dashes and underscores")
		}
		for _, endpoint := range rule.GetEndpoints() {
			if err := checkKeys(endpoint); err != nil {
				return nil, err
			}
			if len(proposals)+len(endpoint.GetPorts())*len(rule.GetBinaries()) > maxTriples {
				return nil, fmt.Errorf("a proposal may have up to %d combinations of host, port and program", maxTriples)
			}
			for _, port := range endpoint.GetPorts() {
				for _, binary := range rule.GetBinaries() {
					one := proto.CloneOf(endpoint)
					one.Port, one.Ports = port, []uint32{port}
					proposal, err := c.chunkFor(known, &sandboxv1.NetworkPolicyRule{Name: name, Endpoints: []*sandboxv1.NetworkEndpoint{one}, Binaries: []*sandboxv1.NetworkBinary{binary}}, sent.Intent)
					if err != nil {
						return nil, err
					}
					proposals = append(proposals, proposal)
				}
			}
		}
	}
	if len(proposals) == 0 {
		return nil, errors.New(`want {"intent_summary": "why", "operations": [{"addRule": {"ruleName": "NAME", "rule": {"endpoints": [...], "binaries": [...]}}}]}`)
	}
	return proposals, nil
}

func checkKeys(e *sandboxv1.NetworkEndpoint) error {
	allowed := &sandboxv1.NetworkEndpoint{
		Host: e.Host, Port: e.Port, Ports: e.Ports, Path: e.Path, Protocol: e.Protocol, Tls: e.Tls, Enforcement: e.Enforcement, Access: e.Access,
		Rules: e.Rules, DenyRules: e.DenyRules, AllowedIps: e.AllowedIps, AllowEncodedSlash: e.AllowEncodedSlash,
	}
	if len(e.GetPortRanges()) > 0 {
		return errors.New("a proposal takes no range of ports; list each port")
	}
	if e.GetHost() == "" || !proto.Equal(allowed, e) {
		return errors.New("an endpoint needs a host, and may have only port, ports, path, protocol, tls, enforcement, access, rules, deny_rules, allowed_ips and allow_encoded_slash")
	}
	for _, rule := range e.GetRules() {
		if strings.Contains(rule.GetAllow().GetPath(), "?") {
			return errors.New("a path may not hold a query")
		}
	}
	return nil
}

func (c call) chunkFor(known *advisor.Known, rule *sandboxv1.NetworkPolicyRule, intent string) (*openshellv1.PolicyChunk, error) {
	e, program := rule.GetEndpoints()[0], rule.GetBinaries()[0].GetPath()
	proposal := &openshellv1.PolicyChunk{
		RuleName: rule.GetName(), ProposedRule: rule, Origin: apiconst.FromProgram, TotalHits: new(int64(0)),
		Rationale:        fmt.Sprintf("The sandboxed program asks for this. In its own words: %.400q", intent),
		ValidationResult: "Not replayed, because it has a pattern. " + advisor.Reach(rule),
	}
	findings.Add(proposal, known.Risks(e.GetHost(), program)...)
	for _, operation := range access.OperationsOf(e) {
		findings.Add(proposal, advisor.OperationRisks(operation)...)
	}
	if host, err := policy.NormalizeHost(e.GetHost()); err == nil && !strings.Contains(program, "*") {
		requests := requestsIn(e)
		const replayed = 10
		var fixes bool
		asked := policy.Connection{Host: host, Port: uint16(e.GetPort()), Program: program}
		if proposal.ValidationResult, fixes = c.service.Mapper.Replay(c.request.Context(), known.Engine, rule, requests[:min(len(requests), replayed)], asked); !fixes {
			return nil, fmt.Errorf("the rule for %s would not let its own requests through: the endpoint enforces other rules, or needs a filter that cannot be enforced",
				text.Endpoint(e.GetHost(), e.GetPort()))
		}
	}
	return proposal, nil
}

// requestsIn returns a request for each of an endpoint's rules that one can stand for.
func requestsIn(e *sandboxv1.NetworkEndpoint) (requests []access.Request) {
	if policy.ProtocolOf(e) != policy.REST {
		if first := access.RequestOf(e); first.Operation.IsSet() {
			return []access.Request{first}
		}
		return nil
	}
	for _, rule := range policy.AllowRules(e) {
		if allow := rule.GetAllow(); allow.GetQuery() == nil && !strings.ContainsAny(allow.GetPath(), `[{\`) {
			requests = append(requests, access.Request{Method: allow.GetMethod(), Path: allow.GetPath()})
		}
	}
	return requests
}
