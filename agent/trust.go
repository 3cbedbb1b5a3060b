package agent

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/gitguard"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/agent/internal/trust"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/localauth"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// trustService answers for the policy files that runs may have changed.
type trustService struct {
	agentv1.UnsafeTrustServiceServer
	store *trust.Store
}

func viewOfCaller(caller peer.Peer) *state.View {
	return &state.View{
		Uid: caller.UID, Gid: caller.GID, Groups: caller.Groups, RootPid: int32(caller.PID), RootStartTime: caller.StartTime,
	}
}

func policyFileOf(file *agentv1.PolicyFile) (trust.File, error) {
	if !filepath.IsAbs(string(file.GetPath())) {
		return trust.File{}, status.Error(codes.InvalidArgument, "the path of a policy file must be absolute")
	}
	return trust.File{Path: string(file.GetPath()), SHA256: file.GetSha256()}, nil
}

// CheckPolicyFile says whether a run has changed a policy file.
func (t trustService) CheckPolicyFile(ctx context.Context, request *agentv1.CheckPolicyFileRequest) (*agentv1.CheckPolicyFileResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	return checkPolicyFile(t.store, viewOfCaller(caller), request)
}

func checkPolicyFile(store *trust.Store, view *state.View, request *agentv1.CheckPolicyFileRequest) (*agentv1.CheckPolicyFileResponse, error) {
	file, err := policyFileOf(request.GetFile())
	if err != nil {
		return nil, err
	}
	verdict, err := store.Check(view, file)
	if err != nil {
		return nil, trustStatus(err)
	}
	return &agentv1.CheckPolicyFileResponse{Changed: state.Bytes(verdict.Changed), EarlierText: verdict.Earlier}, nil
}

// TrustPolicyFile accepts a policy file, and confirms what it opens.
func (t trustService) TrustPolicyFile(ctx context.Context, request *agentv1.TrustPolicyFileRequest) (*agentv1.TrustPolicyFileResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	file, err := policyFileOf(request.GetFile())
	if err != nil {
		return nil, err
	}
	if err := t.store.Accept(viewOfCaller(caller), file); err != nil {
		return nil, trustStatus(err)
	}
	var confirmed []access.File
	rules := request.GetConfirmed()
	for use, paths := range map[access.Use][]string{
		access.Read: rules.GetRead(), access.Write: rules.GetWrite(), access.Reach: rules.GetSockets(),
		access.Rewrite: request.GetRewrites(),
	} {
		for _, path := range paths {
			confirmed = append(confirmed, access.File{Path: path, Use: use})
		}
	}
	users := []uint32{caller.UID}
	if caller.UID == 0 && request.SudoUid != nil {
		users = append(users, request.GetSudoUid())
	}
	for _, uid := range users {
		if err := t.store.Confirm(uid, string(request.GetProject()), file.Path, confirmed); err != nil {
			return nil, trustStatus(err)
		}
	}
	return &agentv1.TrustPolicyFileResponse{}, nil
}

func trustStatus(err error) error {
	code := codes.FailedPrecondition
	if errors.Is(err, trust.ErrDiffers) || errors.Is(err, fs.ErrNotExist) {
		code = codes.Aborted
	}
	return status.Error(code, text.Printable(err.Error()))
}

// CheckPolicyFile is the call of that name for an instance whose agent does not run. It needs root.
func CheckPolicyFile(inst instance.Instance, request *agentv1.CheckPolicyFileRequest) (*agentv1.CheckPolicyFileResponse, error) {
	return checkPolicyFile(trust.NewReadOnly(inst.Trust(), slog.Default()), &state.View{Uid: uint32(os.Geteuid())}, request)
}

// UndoAlone takes out of git's files what an ended run has left there, when no agent does. Only the run's caller can.
// It returns the warnings that the run's summary would have had.
func UndoAlone(inst instance.Instance, runID string) ([]string, error) {
	return gitguard.UndoAlone(filepath.Join(inst.Runs(), runID))
}
