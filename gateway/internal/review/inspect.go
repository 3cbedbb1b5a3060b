package review

import (
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// inspect approves a proposal in audit mode.
// Past revisions refer to a decided proposal's rule, so that one gets a follow-up.
func (d *decisionTx) inspect(proposal *store.Proposal, duration time.Duration) error {
	if !proposal.HasRule() {
		return errorf(WrongState, "proposal %s is for a %s, and has no requests to inspect; approve or reject it",
			shortID(proposal.ID), proposal.Kind)
	}
	if proposal.Operation != "" {
		return errorf(WrongState, "proposal %s is for one operation, which is inspected already; approve or reject it", shortID(proposal.ID))
	}
	audit := audited(proposal.Rule)
	if d.seen[proposal.ID] || policy.Hash(audit) == Token(proposal) {
		return d.approveFor(proposal, duration)
	}
	active, err := d.activePolicy()
	if err != nil {
		return err
	}
	now, err := active.decide(d.ctx, proposal, nil, nil)
	if err != nil {
		return err
	}
	pastAudit := proposal.Status == store.Approved || enforces(proposal.Endpoint())
	if now.Inspection == policy.Enforced || (now.Inspection == policy.Audited && pastAudit) {
		return errorf(WrongState, "the requests of proposal %s are inspected already, in %s mode, by rule %s; "+
			"approve or reject what they propose",
			shortID(proposal.ID), now.Inspection, quote(now.Rule))
	}
	if audit, err = normalizeRule(audit.GetName(), audit, d.network); err != nil {
		return invalid("%v", err)
	}
	if proposal.Status == store.Pending {
		d.changeRule(proposal, audit)
		proposal.Inherited = false
		if err := d.tx.SaveEvidence(proposal); err != nil {
			return err
		}
		return d.approveFor(proposal, duration)
	}
	d.sandbox.DraftVersion++
	followUp := &store.Proposal{
		ID: uuid.NewString(), SandboxID: proposal.SandboxID, ParentID: parentID(proposal), Key: proposal.Key,
		DraftVersion: d.sandbox.DraftVersion, RuleVersion: d.sandbox.DraftVersion, CreatedAtMs: d.nowMs,
		Status: store.Pending, Origin: proposal.Origin, Rule: audit, HostChecked: true,
		Rationale: proposal.Rationale, SecurityNotes: proposal.SecurityNotes, Findings: proposal.Findings,
		Ancestors: proposal.Ancestors, CommonAncestors: proposal.CommonAncestors, Stage: proposal.Stage,
		Confidence: proposal.Confidence, FirstSeenMs: proposal.FirstSeenMs, LastSeenMs: proposal.LastSeenMs,
	}
	if err := d.tx.InsertProposal(followUp); err != nil {
		return err
	}
	d.seen[proposal.ID] = true
	return d.approveFor(followUp, duration)
}

// audited returns a copy of a rule under which every request passes, and is seen.
func audited(rule *sandboxv1.NetworkPolicyRule) *sandboxv1.NetworkPolicyRule {
	audit := proto.CloneOf(rule)
	for i, e := range audit.GetEndpoints() {
		audit.Endpoints[i] = &sandboxv1.NetworkEndpoint{
			Host: e.GetHost(), Port: e.GetPort(), Ports: e.GetPorts(), PortRanges: e.GetPortRanges(), AllowedIps: e.GetAllowedIps(),
			Protocol: "rest", Tls: "terminate", Enforcement: string(policy.Audited), AllowEncodedSlash: true,
		}
	}
	return audit
}
