package gateway

import (
	"cmp"
	"context"

	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/apiconst"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const defaultRevisionPage = 50

func (s *service) GetSandboxConfig(
	ctx context.Context, request *sandboxv1.GetSandboxConfigRequest,
) (config *sandboxv1.GetSandboxConfigResponse, err error) {
	err = s.reviews.View(ctx, review.WithID(request.GetSandboxId()), func(tx store.Tx, sandbox store.Sandbox) error {
		unchecked, err := tx.UncheckedProposals(sandbox.ID)
		if err != nil {
			return err
		}
		config = &sandboxv1.GetSandboxConfigResponse{
			Version: sandbox.PolicyVersion, PolicyHash: sandbox.PolicyHash, ConfigRevision: uint64(sandbox.PolicyVersion),
			PolicySource: sandboxv1.PolicySource_POLICY_SOURCE_SANDBOX, Workspace: workspace,
			SandboxName: sandbox.Name, UncheckedGrants: each(unchecked, grantMessage), RefusalsVersion: sandbox.RefusalsVersion,
		}
		if request.GetKnownVersion() != sandbox.PolicyVersion {
			parts, err := s.reviews.Policy(tx, sandbox, sandbox.PolicyVersion)
			if err != nil {
				return err
			}
			config.Policy, config.LastingPolicy, config.TimedRules = parts.Whole, parts.Lasting, parts.Timed
			config.BaseFiles, config.FileGrants = parts.BaseFiles, parts.FileGrants
			config.UserFiles, config.NestedUntilMs = parts.UserFiles, parts.NestedUntilMs
		}
		if request.GetKnownRefusalsVersion() != sandbox.RefusalsVersion {
			config.Refusals, err = refusalsOf(tx, sandbox)
		}
		return err
	})
	return config, err
}

func (s *service) UpdateConfig(
	ctx context.Context, request *openshellv1.UpdateConfigRequest,
) (*openshellv1.UpdateConfigResponse, error) {
	actor := actorOf(ctx)
	result, kept, err := s.reviews.SetBase(ctx, review.Named(request.GetName()), actor, request.GetPolicy(),
		request.GetExpectedResourceVersion())
	if err != nil {
		return nil, err
	}
	if result.Revised {
		s.logger.Info("base policy set", "sandbox", result.Sandbox.Name, "actor", actor, "version", result.Sandbox.PolicyVersion)
	}
	rollout := s.awaitRollout(ctx, result)
	return &openshellv1.UpdateConfigResponse{
		Version: rollout.Version, PolicyHash: rollout.PolicyHash, Rollout: rollout, ApprovalsKept: kept,
	}, nil
}

func (s *service) GetSandboxPolicyStatus(
	ctx context.Context, request *openshellv1.GetSandboxPolicyStatusRequest,
) (*openshellv1.GetSandboxPolicyStatusResponse, error) {
	response := &openshellv1.GetSandboxPolicyStatusResponse{}
	return response, s.reviews.View(ctx, review.Named(request.GetName()), func(tx store.Tx, sandbox store.Sandbox) error {
		revision, err := review.FindRevision(tx, sandbox, request.GetVersion())
		if err != nil {
			return err
		}
		response.Revision, response.ActiveVersion = revisionMessage(sandbox, revision), sandbox.LoadedVersion
		if response.BasePolicy, err = tx.Base(sandbox.ID, revision.Version); err != nil {
			return err
		}
		if response.UserLayer, err = tx.Layer(sandbox.ID, revision.LayerHash); err != nil {
			return err
		}
		parts, err := s.reviews.Policy(tx, sandbox, revision.Version)
		response.Revision.Policy, response.LastingPolicy = parts.Whole, parts.Lasting
		return err
	})
}

func (s *service) ListSandboxPolicies(
	ctx context.Context, request *openshellv1.ListSandboxPoliciesRequest,
) (*openshellv1.ListSandboxPoliciesResponse, error) {
	response := &openshellv1.ListSandboxPoliciesResponse{}
	return response, s.reviews.View(ctx, review.Named(request.GetName()), func(tx store.Tx, sandbox store.Sandbox) error {
		limit := min(cmp.Or(request.GetLimit(), defaultRevisionPage), maxPageItems)
		revisions := list[store.Revision, *openshellv1.SandboxPolicyRevision]{
			name: "revisions " + sandbox.ID, unpaged: store.Page{Limit: limit, Offset: request.GetOffset()},
			convert: func(r store.Revision) *openshellv1.SandboxPolicyRevision { return revisionMessage(sandbox, r) },
			read:    func(page store.Page) ([]store.Revision, error) { return tx.Revisions(sandbox.ID, page) },
		}
		var err error
		response.Revisions, response.NextPageToken, err = revisions.page(request)
		return err
	})
}

func (s *service) ReportPolicyStatus(
	ctx context.Context, request *openshellv1.ReportPolicyStatusRequest,
) (*openshellv1.ReportPolicyStatusResponse, error) {
	return &openshellv1.ReportPolicyStatusResponse{}, s.reviews.Acknowledge(ctx, request)
}

func (s *service) ReportChecks(
	ctx context.Context, request *controlv1.ReportChecksRequest,
) (*controlv1.ReportChecksResponse, error) {
	return &controlv1.ReportChecksResponse{}, s.reviews.RecordChecks(ctx, actorOf(ctx), request)
}

func refusalsOf(tx store.Tx, sandbox store.Sandbox) (refusals []*sandboxv1.Refusal, err error) {
	rejected, err := tx.Proposals(sandbox.ID, store.Rejected)
	for _, c := range rejected {
		switch {
		case c.Expired, c.EndedWithParent, c.Access == apiconst.Hide:
		case c.Kind == store.Capability:
			refusals = append(refusals, &sandboxv1.Refusal{Kind: string(c.Kind), Capability: c.Access})
		case c.IsFile():
			refusals = append(refusals, &sandboxv1.Refusal{Kind: string(c.Kind), Path: c.Path, Access: c.Access})
		case c.Origin == store.FromPreset:
			refusals = append(refusals, &sandboxv1.Refusal{Rule: c.Rule})
		case c.Operation != "":
			refusals = append(refusals, &sandboxv1.Refusal{
				Host: c.Host, Port: uint32(c.Port), Binary: c.Binary, FollowUp: true, Operation: c.Endpoint(),
			})
		default:
			refusals = append(refusals, &sandboxv1.Refusal{
				Host: c.Host, Port: uint32(c.Port), Binary: c.Binary, AllowedIps: c.Endpoint().GetAllowedIps(),
				FollowUp: c.ParentID != "",
				Requests: c.Endpoint().GetRules(),
			})
		}
	}
	return refusals, err
}

func grantMessage(c *store.Proposal) *sandboxv1.Grant {
	return &sandboxv1.Grant{ChunkId: c.ID, Host: c.Host, Port: uint32(c.Port), Binary: c.Binary, Ancestors: c.Ancestors}
}

func revisionMessage(sandbox store.Sandbox, r store.Revision) *openshellv1.SandboxPolicyRevision {
	state := openshellv1.PolicyStatus_POLICY_STATUS_PENDING
	switch {
	case r.LoadError != "":
		state = openshellv1.PolicyStatus_POLICY_STATUS_FAILED
	case r.Version < sandbox.PolicyVersion:
		state = openshellv1.PolicyStatus_POLICY_STATUS_SUPERSEDED
	case r.LoadedAtMs != 0:
		state = openshellv1.PolicyStatus_POLICY_STATUS_LOADED
	}
	return &openshellv1.SandboxPolicyRevision{
		Version: r.Version, PolicyHash: r.PolicyHash, Status: state, LoadError: r.LoadError, CreatedAtMs: r.CreatedAtMs,
		LoadedAtMs: r.LoadedAtMs,
	}
}
