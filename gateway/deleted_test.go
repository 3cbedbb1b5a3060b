package gateway

import (
	"testing"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func TestOnlyASandboxThatWasHereCountsAsDeleted(t *testing.T) {
	for _, database := range []string{sqliteFile(t), pgtest.Start(t)} {
		b := start(t, Config{Database: database})
		request := &controlv1.FindDeletedSandboxesRequest{SandboxIds: []string{uuid.NewString(), b.id, "\x00"}}
		equal(t, "deleted at first", len(must(b.FindDeletedSandboxes(b.ctx, request))(t).GetSandboxIds()), 0)
		must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: b.name}))(t)
		equal(t, "deleted", must(b.FindDeletedSandboxes(b.ctx, request))(t).GetSandboxIds(), []string{b.id})
		request.SandboxIds = make([]string, apiconst.MaxDeletionQueries+1)
		_, err := b.FindDeletedSandboxes(b.ctx, request)
		fails(t, err, codes.InvalidArgument, "at most")
	}
}
