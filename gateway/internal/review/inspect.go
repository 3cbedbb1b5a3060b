package review

import (
	"cmp"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// inspect approves a chunk in audit mode. Past revisions refer to a decided chunk's rule, so that one gets a follow-up.
func (v *verdicts) inspect(chunk *store.Chunk, duration time.Duration) error {
	audit := audited(chunk.Rule)
	if v.seen[chunk.ID] || policy.Hash(audit) == Token(chunk) {
		return v.approveFor(chunk, duration)
	}
	active, err := v.activePolicy()
	if err != nil {
		return err
	}
	now, err := active.decide(v.ctx, chunk, nil, nil)
	if err != nil {
		return err
	}
	if now.Inspection == policy.Enforced || (now.Inspection == policy.Audited && (chunk.Status == store.Approved || enforces(chunk.Endpoint()))) {
		return status.Errorf(codes.FailedPrecondition, "the requests of chunk %s are inspected already, in %s mode, by rule %s; approve or reject what they propose",
			shortID(chunk.ID), now.Inspection, quote(now.Rule))
	}
	if audit, err = normalizeRule(audit.GetName(), audit, v.network); err != nil {
		return invalid("%v", err)
	}
	if chunk.Status == store.Pending {
		v.changeRule(chunk, audit)
		chunk.Inherited = false
		return cmp.Or(v.tx.SaveEvidence(chunk), v.approveFor(chunk, duration))
	}
	v.sandbox.DraftVersion++
	followUp := &store.Chunk{
		ID: uuid.NewString(), SandboxID: chunk.SandboxID, ParentID: parentID(chunk), Key: chunk.Key,
		DraftVersion: v.sandbox.DraftVersion, RuleVersion: v.sandbox.DraftVersion, CreatedAtMs: v.nowMs,
		Status: store.Pending, Origin: chunk.Origin, Rule: audit, HostChecked: true,
		Rationale: chunk.Rationale, SecurityNotes: chunk.SecurityNotes, Findings: chunk.Findings,
		Ancestors: chunk.Ancestors, CommonAncestors: chunk.CommonAncestors, Stage: chunk.Stage,
		Confidence: chunk.Confidence, FirstSeenMs: chunk.FirstSeenMs, LastSeenMs: chunk.LastSeenMs,
	}
	if err := v.tx.InsertChunk(followUp); err != nil {
		return err
	}
	v.seen[chunk.ID] = true
	return v.approveFor(followUp, duration)
}

// audited returns a copy of a rule under which every request passes, and is seen.
func audited(rule *sandboxv1.NetworkPolicyRule) *sandboxv1.NetworkPolicyRule {
	audit := proto.CloneOf(rule)
	for i, e := range audit.GetEndpoints() {
		audit.Endpoints[i] = &sandboxv1.NetworkEndpoint{
			Host: e.GetHost(), Port: e.GetPort(), Ports: e.GetPorts(), AllowedIps: e.GetAllowedIps(),
			Protocol: "rest", Tls: "terminate", Enforcement: string(policy.Audited), AllowEncodedSlash: true,
		}
	}
	return audit
}
