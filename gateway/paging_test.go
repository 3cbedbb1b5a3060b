package gateway

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/gateway/internal/store"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

type draftRequest = openshellv1.GetDraftPolicyRequest

func pagesStaySmall(t *testing.T, b *bench) {
	proposals := manyDenials("host", 300)
	for _, proposal := range proposals {
		under(strings.Repeat("/a", 4000))(proposal)
	}
	ids := b.submit(proposals...).GetAcceptedChunkIds()
	slices.Reverse(ids)
	request, limit := &draftRequest{Name: b.name}, grpc.MaxCallRecvMsgSize(2<<20)
	joined := must(b.GetDraftPolicy(b.ctx, request, limit))(t)
	equal(t, "the joined pages", each(joined.GetChunks(), (*chunk).GetId), ids)
	equal(t, "the request afterwards", request, &draftRequest{Name: b.name})
	equal(t, "events", len(b.history()), len(ids))

	unpaged := openshellv1.NewOpenShellClient(b.ClientConn)
	equal(t, "the answer without pages", must(unpaged.GetDraftPolicy(b.ctx, request))(t), joined)
	fails(t, errorOf(unpaged.GetDraftPolicy(b.ctx, request, limit)), codes.ResourceExhausted, "larger than max")
}

func pagesSurviveChanges(t *testing.T, b *bench) {
	ids := b.submit(manyDenials("host", 6)...).GetAcceptedChunkIds()
	request := &draftRequest{Name: b.name, StatusFilter: "pending", PageSize: 2}
	next := func() []string {
		page := must(b.GetDraftPolicy(b.ctx, request))(t)
		request.PageToken = page.GetNextPageToken()
		return each(page.GetChunks(), (*chunk).GetId)
	}
	equal(t, "the first page", next(), []string{ids[5], ids[4]})
	b.reject(ids[5], ids[4])
	equal(t, "after removals", next(), []string{ids[3], ids[2]})
	b.submit(manyDenials("later", 3)...)
	equal(t, "after additions", next(), []string{ids[1], ids[0]})
	equal(t, "the last token", request.GetPageToken(), "")
}

// inPages follows a list's tokens to its end.
func inPages[Item any](fetch func(token string) ([]Item, string), name func(Item) string) (pages [][]string) {
	for token := ""; len(pages) == 0 || (token != "" && len(pages) < 10); {
		var items []Item
		items, token = fetch(token)
		pages = append(pages, each(items, name))
	}
	return pages
}

func everyListHasPages(t *testing.T, b *bench) {
	for _, name := range []string{"c", "d", "e"} {
		b.in(name)
		b.token(name, "viewer")
		b.setBase(map[string]*rule{name: allow(name+".example", 443, curl)})
	}
	sandboxName := func(s *openshellv1.Sandbox) string { return s.GetMetadata().GetName() }
	equal(t, "sandboxes after an offset", inPages(func(token string) ([]*openshellv1.Sandbox, string) {
		page := must(b.ListSandboxes(b.ctx, &openshellv1.ListSandboxesRequest{Offset: 1, PageSize: 2, PageToken: token}))(t)
		return page.GetSandboxes(), page.GetNextPageToken()
	}, sandboxName), [][]string{{"c", "d"}, {"e"}})
	limited := must(b.ListSandboxes(b.ctx, &openshellv1.ListSandboxesRequest{Limit: 2}))(t)
	equal(t, "sandboxes up to a limit", each(limited.GetSandboxes(), sandboxName), []string{"box", "c"})

	equal(t, "tokens", inPages(func(token string) ([]*controlv1.Token, string) {
		page := must(b.ListTokens(b.ctx, &controlv1.ListTokensRequest{PageSize: 2, PageToken: token}))(t)
		return page.GetTokens(), page.GetNextPageToken()
	}, (*controlv1.Token).GetName), [][]string{{"c", "d"}, {"e"}})

	equal(t, "revisions", inPages(func(token string) ([]*openshellv1.SandboxPolicyRevision, string) {
		request := &openshellv1.ListSandboxPoliciesRequest{Name: b.name, PageSize: 2, PageToken: token}
		page := must(b.ListSandboxPolicies(b.ctx, request))(t)
		return page.GetRevisions(), page.GetNextPageToken()
	}, func(r *openshellv1.SandboxPolicyRevision) string { return fmt.Sprint(r.GetVersion()) }), [][]string{{"4", "3"}, {"2", "1"}})

	events := each(b.history(), (*openshellv1.DraftHistoryEntry).GetDescription)
	equal(t, "the history", inPages(func(token string) ([]*openshellv1.DraftHistoryEntry, string) {
		page := must(b.GetDraftHistory(b.ctx, &openshellv1.GetDraftHistoryRequest{Name: b.name, PageSize: 2, PageToken: token}))(t)
		return page.GetEntries(), page.GetNextPageToken()
	}, (*openshellv1.DraftHistoryEntry).GetDescription), [][]string{events[:2], events[2:]})
}

func badPageTokensAreRefused(t *testing.T, b *bench) {
	b.submit(manyDenials("host", 2)...)
	token := must(b.GetDraftPolicy(b.ctx, &draftRequest{Name: b.name, PageSize: 1}))(t).GetNextPageToken()
	for _, request := range []*draftRequest{
		{Name: b.name, PageSize: 1, PageToken: "?"},
		{Name: b.name, PageSize: 1, PageToken: token, StatusFilter: "pending"},
		{Name: b.in("other").name, PageSize: 1, PageToken: token},
	} {
		fails(t, errorOf(b.GetDraftPolicy(b.ctx, request)), codes.InvalidArgument, "not from this list")
	}
	withNUL := &openshellv1.ListSandboxesRequest{PageSize: 1, PageToken: pageToken{"sandboxes", store.Position{Name: "\x00"}}.encode()}
	fails(t, errorOf(b.ListSandboxes(b.ctx, withNUL)), codes.InvalidArgument, "not from this list")
	unpaged := openshellv1.NewOpenShellClient(b.ClientConn)
	fails(t, errorOf(unpaged.GetDraftPolicy(b.ctx, &draftRequest{Name: b.name, PageToken: token})), codes.InvalidArgument, "page size")
}
