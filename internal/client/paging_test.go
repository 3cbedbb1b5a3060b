package client

import (
	"context"
	"errors"
	"strconv"
	"testing"

	"google.golang.org/grpc"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// revisionServer has the revisions 1 to total, and cuts its pages short as a gateway does for their bytes.
type revisionServer struct {
	grpc.ClientConnInterface
	// failAt is the revision that cannot be read, or 0.
	total, failAt int
}

var errUnreadable = errors.New("unreadable")

func (s revisionServer) Invoke(_ context.Context, _ string, in, out any, _ ...grpc.CallOption) error {
	request := in.(*openshellv1.ListSandboxPoliciesRequest)
	response := out.(*openshellv1.ListSandboxPoliciesResponse)
	after, _ := strconv.Atoi(request.GetPageToken())
	last := min(after+int(request.GetPageSize()), after+100, s.total)
	for version := after + 1; version <= last; version++ {
		if version == s.failAt {
			return errUnreadable
		}
		response.Revisions = append(response.Revisions, &openshellv1.SandboxPolicyRevision{Version: uint32(version)})
	}
	if last < s.total {
		response.NextPageToken = strconv.Itoa(last)
	}
	return nil
}

func TestPagesAreJoinedUpToTheLimit(t *testing.T) {
	gateway := openshellv1.NewOpenShellClient(pagingConn{revisionServer{total: 1234}})
	for limit, want := range map[uint32]int{0: 1234, 5: 5, 100: 100, 301: 301, 9999: 1234} {
		list, err := gateway.ListSandboxPolicies(t.Context(), &openshellv1.ListSandboxPoliciesRequest{Limit: limit})
		if err != nil || len(list.GetRevisions()) != want || list.GetNextPageToken() != "" {
			t.Fatalf("limit %d: %d revisions, token %q, error %v; want %d",
				limit, len(list.GetRevisions()), list.GetNextPageToken(), err, want)
		}
		for i, revision := range list.GetRevisions() {
			if int(revision.GetVersion()) != i+1 {
				t.Fatalf("limit %d: item %d is revision %d", limit, i+1, revision.GetVersion())
			}
		}
	}
}

func TestAFailedPageFailsTheWholeList(t *testing.T) {
	gateway := openshellv1.NewOpenShellClient(pagingConn{revisionServer{total: 300, failAt: 150}})
	list, err := gateway.ListSandboxPolicies(t.Context(), &openshellv1.ListSandboxPoliciesRequest{})
	if !errors.Is(err, errUnreadable) || list != nil {
		t.Errorf("got %d revisions and error %v", len(list.GetRevisions()), err)
	}
}
