package auth

import (
	"slices"

	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"

	"github.com/openshell/openshell/internal/pki"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A rule says who may make a call, beside an admin.
type rule struct {
	roles []pki.Role
	// An agent must name one of its sandboxes, unless the call is about none, or sees to that itself.
	unscoped bool
}

func (r rule) lets(role pki.Role) bool { return role == pki.Admin || slices.Contains(r.roles, role) }

var (
	anyRole   = rule{[]pki.Role{pki.Viewer, pki.Reviewer, pki.Agent}, true}
	readers   = rule{anyRole.roles, false}
	people    = rule{[]pki.Role{pki.Viewer, pki.Reviewer}, false}
	reviewers = rule{[]pki.Role{pki.Reviewer}, false}
	agents    = rule{[]pki.Role{pki.Agent}, false}
	admins    = rule{}
)

// openCall is the one call that needs no credential, since a load balancer has none.
const openCall = grpc_health_v1.Health_Check_FullMethodName

// calls says who may make each call. One that is not here is refused, also to an admin.
var calls = map[string]rule{
	grpc_health_v1.Health_List_FullMethodName:                                    anyRole,
	grpc_health_v1.Health_Watch_FullMethodName:                                   anyRole,
	grpc_reflection_v1.ServerReflection_ServerReflectionInfo_FullMethodName:      anyRole,
	grpc_reflection_v1alpha.ServerReflection_ServerReflectionInfo_FullMethodName: anyRole,
	openshellv1.OpenShell_Health_FullMethodName:                                  anyRole,
	controlv1.ControlService_GetGatewayStatus_FullMethodName:                     anyRole,
	controlv1.ControlService_FindDeletedSandboxes_FullMethodName:                 anyRole,
	controlv1.ControlService_FindSandbox_FullMethodName:                          anyRole,

	openshellv1.OpenShell_GetSandbox_FullMethodName:             readers,
	openshellv1.OpenShell_GetSandboxConfig_FullMethodName:       readers,
	openshellv1.OpenShell_GetSandboxPolicyStatus_FullMethodName: readers,
	openshellv1.OpenShell_ListSandboxPolicies_FullMethodName:    readers,
	openshellv1.OpenShell_GetDraftPolicy_FullMethodName:         readers,
	controlv1.ControlService_GetChunk_FullMethodName:            readers,
	controlv1.ControlService_NoteShown_FullMethodName:           readers,
	controlv1.ControlService_WatchChanges_FullMethodName:        readers,
	openshellv1.OpenShell_ListSandboxes_FullMethodName:          people,
	openshellv1.OpenShell_GetDraftHistory_FullMethodName:        people,

	openshellv1.OpenShell_ApproveDraftChunk_FullMethodName:     reviewers,
	openshellv1.OpenShell_RejectDraftChunk_FullMethodName:      reviewers,
	openshellv1.OpenShell_ApproveAllDraftChunks_FullMethodName: reviewers,
	openshellv1.OpenShell_EditDraftChunk_FullMethodName:        reviewers,
	openshellv1.OpenShell_ClearDraftChunks_FullMethodName:      reviewers,
	controlv1.ControlService_DecideChunks_FullMethodName:       reviewers,
	controlv1.ControlService_AwaitFollowUps_FullMethodName:     reviewers,

	controlv1.ControlService_OpenSandbox_FullMethodName:       {agents.roles, true},
	openshellv1.OpenShell_SubmitPolicyAnalysis_FullMethodName: agents,
	openshellv1.OpenShell_ReportPolicyStatus_FullMethodName:   agents,
	controlv1.ControlService_WatchPolicy_FullMethodName:       agents,
	controlv1.ControlService_ReportChecks_FullMethodName:      agents,
	controlv1.ControlService_ReportHolds_FullMethodName:       agents,
	controlv1.ControlService_AnnotateChunks_FullMethodName:    agents,
	controlv1.ControlService_LeaveSandbox_FullMethodName:      agents,

	controlv1.ControlService_AddChunks_FullMethodName:      admins,
	openshellv1.OpenShell_UpdateConfig_FullMethodName:      admins,
	controlv1.ControlService_RollbackPolicy_FullMethodName: admins,
	controlv1.ControlService_DeleteSandbox_FullMethodName:  admins,
	controlv1.ControlService_CreateToken_FullMethodName:    admins,
	controlv1.ControlService_ListTokens_FullMethodName:     admins,
	controlv1.ControlService_RevokeToken_FullMethodName:    admins,
}
