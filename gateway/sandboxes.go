package gateway

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/pki"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	datamodelv1 "github.com/openshell/openshell/proto/openshell/datamodel/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const defaultSandboxPage = 100

func (s *service) GetSandbox(
	ctx context.Context, request *openshellv1.GetSandboxRequest,
) (*openshellv1.SandboxResponse, error) {
	sandbox, err := s.sandboxWithBase(ctx, review.Named(request.GetName()))
	return &openshellv1.SandboxResponse{Sandbox: sandbox}, err
}

func (s *service) ListSandboxes(
	ctx context.Context, request *openshellv1.ListSandboxesRequest,
) (*openshellv1.ListSandboxesResponse, error) {
	response := &openshellv1.ListSandboxesResponse{}
	return response, s.store.View(ctx, func(tx store.Tx) error {
		limit := min(cmp.Or(request.GetLimit(), defaultSandboxPage), maxPageItems)
		sandboxes := list[store.Summary, *openshellv1.Sandbox]{
			name: "sandboxes", unpaged: store.Page{Limit: limit, Offset: request.GetOffset()}, convert: sandboxMessage,
			read: tx.Summaries,
		}
		var err error
		response.Sandboxes, response.NextPageToken, err = sandboxes.page(request)
		return err
	})
}

func (s *service) OpenSandbox(
	ctx context.Context, request *controlv1.OpenSandboxRequest,
) (*controlv1.OpenSandboxResponse, error) {
	caller := auth.CallerOf(ctx)
	open := review.OpenRequest{
		Name: request.GetName(), Project: projectFor(caller.UID, request.GetPlace()), Permit: caller.Permit,
		User: userKey(caller, request.GetPlace()),
	}
	asAgent := caller.Role != pki.Admin
	if asAgent && (request.GetPolicy() != nil || request.GetForgetSockets()) {
		return nil, status.Error(codes.PermissionDenied, "only an admin may set a sandbox's base policy or its sockets; "+
			"to enforce a file in one run, add --locked")
	} else if !asAgent {
		open.Policy, open.DefaultPolicy = request.GetPolicy(), request.GetDefaultPolicy()
		open.Sockets, open.ForgetSockets = request.GetSockets(), request.GetForgetSockets()
		open.Files, open.Nested = request.GetFiles(), request.GetNested()
		open.Layer, open.Answered = request.GetUserLayer(), request.GetAnswered()
	}
	opened, err := s.reviews.Open(ctx, caller.Actor(), open)
	if err != nil {
		return nil, err
	}
	s.announce(caller.Actor(), opened.Decisions)
	result := opened.Result
	response := &controlv1.OpenSandboxResponse{Created: opened.Created, Rollout: rolloutMessage(result), AsAgent: asAgent}
	if request.GetPolicy() != nil || len(opened.Decided)+len(opened.Elsewhere) > 0 || (result.Revised && !opened.Created) {
		response.Rollout = s.awaitAllRollouts(ctx, opened.Decisions)
	}
	response.Offers = each(opened.Offers, func(o store.Offer) *controlv1.Offer {
		return &controlv1.Offer{Name: o.Name, Digest: o.Digest, Everywhere: o.Scope != result.Sandbox.ID, Pending: o.Pending}
	})
	response.Sandbox, err = s.sandboxWithBase(ctx, review.WithID(result.Sandbox.ID))
	return response, err
}

func (s *service) FindSandbox(
	ctx context.Context, request *controlv1.FindSandboxRequest,
) (*controlv1.FindSandboxResponse, error) {
	caller := auth.CallerOf(ctx)
	project := projectFor(caller.UID, request.GetPlace())
	name, ofPlace, err := s.reviews.Find(ctx, project, request.GetOrLastUsed(), caller.Permit)
	return &controlv1.FindSandboxResponse{Name: name, OfPlace: ofPlace}, err
}

func (s *service) DeleteSandbox(
	ctx context.Context, request *controlv1.DeleteSandboxRequest,
) (*controlv1.DeleteSandboxResponse, error) {
	if err := s.reviews.Delete(ctx, review.Named(request.GetName())); err != nil {
		return nil, err
	}
	s.metrics.forget(request.GetName())
	s.logger.Info("sandbox deleted", "sandbox", request.GetName(), "actor", actorOf(ctx))
	return &controlv1.DeleteSandboxResponse{}, nil
}

// projectFor returns the project that a request names. Only root and a remote caller may name another owner.
func projectFor(callerUID uint32, sent *controlv1.Place) review.Project {
	return review.Project{
		Directory: sent.GetDirectory(), Repository: sent.GetRepository(), OwnerUID: cmp.Or(callerUID, sent.GetOwnerUid()),
	}
}

func (s *service) sandboxWithBase(ctx context.Context, ref review.Ref) (message *openshellv1.Sandbox, err error) {
	err = s.reviews.View(ctx, ref, func(tx store.Tx, sandbox store.Sandbox) error {
		summary, err := tx.Summary(sandbox.ID)
		if err != nil {
			return err
		}
		message = sandboxMessage(summary)
		message.Spec = &openshellv1.SandboxSpec{}
		if message.Spec.Sockets, err = tx.Sockets(sandbox.ID); err != nil {
			return err
		}
		message.Spec.Policy, err = tx.Base(sandbox.ID, sandbox.PolicyVersion)
		return err
	})
	return message, err
}

func sandboxMessage(s store.Summary) *openshellv1.Sandbox {
	return &openshellv1.Sandbox{
		Metadata: &datamodelv1.ObjectMeta{
			Id: s.ID, Name: s.Name, CreatedAtMs: s.CreatedAtMs, ResourceVersion: uint64(s.ResourceVersion), Workspace: workspace,
		},
		Status: &openshellv1.SandboxStatus{
			SandboxName: s.Name, Phase: openshellv1.SandboxPhase_SANDBOX_PHASE_READY, CurrentPolicyVersion: s.PolicyVersion,
			Directory: s.Directory, OwnerUid: s.OwnerUID, LastUsedMs: s.LastUsedMs, PendingChunks: s.Pending,
			ApprovedChunks: s.Approved,
		},
	}
}

func each[Record, Message any](records []Record, convert func(Record) Message) []Message {
	messages := make([]Message, len(records))
	for i, record := range records {
		messages[i] = convert(record)
	}
	return messages
}
