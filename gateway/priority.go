package gateway

import (
	"github.com/openshell/openshell/gateway/internal/store"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// priorities has the calls that are not ordinary on a full disk: those that can take access away
// or confirm that it is gone, and those that a sandbox can cause.
var priorities = map[string]store.Priority{
	openshellv1.OpenShell_RejectDraftChunk_FullMethodName:   store.Urgent,
	openshellv1.OpenShell_UpdateConfig_FullMethodName:       store.Urgent,
	openshellv1.OpenShell_ReportPolicyStatus_FullMethodName: store.Urgent,
	controlv1.ControlService_DecideChunks_FullMethodName:    store.Urgent,
	controlv1.ControlService_RollbackPolicy_FullMethodName:  store.Urgent,
	controlv1.ControlService_DeleteSandbox_FullMethodName:   store.Urgent,
	controlv1.ControlService_RevokeToken_FullMethodName:     store.Urgent,

	controlv1.ControlService_ReportHolds_FullMethodName:    store.Deferrable,
	controlv1.ControlService_AnnotateChunks_FullMethodName: store.Deferrable,
}
