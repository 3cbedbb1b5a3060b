package gateway

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/review"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (b *bench) runFrom(directory, name string) string {
	b.t.Helper()
	request := &controlv1.OpenSandboxRequest{Name: name, Place: &controlv1.Place{Directory: directory}}
	return must(b.OpenSandbox(b.ctx, request))(b.t).GetSandbox().GetMetadata().GetName()
}

func (b *bench) find(directory string, orLastUsed bool) (*controlv1.FindSandboxResponse, error) {
	return b.FindSandbox(b.ctx, &controlv1.FindSandboxRequest{Place: &controlv1.Place{Directory: directory}, OrLastUsed: orLastUsed})
}

func namesFollowFromPlaces(t *testing.T, b *bench) {
	equal(t, "first", b.runFrom("/code/api", ""), "api")
	second := b.runFrom("/downloads/api", "")
	equal(t, "second has a suffix", strings.HasPrefix(second, "api-"), true)
	equal(t, "first again", b.runFrom("/code//api/", ""), "api")
	must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: "api"}))(t)
	equal(t, "second, once the name is free", b.runFrom("/downloads/api", ""), second)

	b.runFrom("/code/web", "web")
	equal(t, "after the same name was given", b.runFrom("/code/web", ""), "web")
	long := "/" + strings.Repeat("x", 4000)
	for directory, want := range map[string]string{"/": "sandbox", "/a/.my app (2)": "my-app-2-", long: strings.Repeat("x", 63)} {
		equal(t, "name", b.runFrom(directory, ""), want)
	}
	for _, directory := range []string{"/b" + long, "/проект"} {
		must(b.GetSandbox(b.ctx, &openshellv1.GetSandboxRequest{Name: b.runFrom(directory, "")}))(t)
	}
}

func placesFindTheirSandbox(t *testing.T, b *bench) {
	found := func(directory string) *controlv1.FindSandboxResponse { return must(b.find(directory, true))(t) }
	b.runFrom("/work", "first")
	b.runFrom("/work", "second")
	b.runFrom("/elsewhere", "second")
	equal(t, "last run from there", found("/work"), &controlv1.FindSandboxResponse{Name: "second", OfPlace: true})
	b.runFrom("/work", "")
	b.runFrom("/work", "first")
	equal(t, "made for it", found("/work"), &controlv1.FindSandboxResponse{Name: "work", OfPlace: true})
	equal(t, "fallback", found("/unknown"), &controlv1.FindSandboxResponse{Name: "first"})
	fails(t, errorOf(b.find("/unknown", false)), codes.NotFound, `"/unknown"`)
}

// The desk is called directly, because only root may name another owner.
func ownersDoNotShareAPlace(t *testing.T, b *bench) {
	open := func(owner uint32) string {
		result, err := b.server.reviews.Open(b.ctx, "test", review.OpenRequest{Permit: func(string) error { return nil }, Project: review.Project{Directory: "/srv/app", OwnerUID: owner}})
		return must(result, err)(t).Sandbox.Name
	}
	first, second := open(70001), open(70002)
	equal(t, "one sandbox", first == second, false)
	for owner, want := range map[uint32]string{70001: first, 70003: second} {
		name, _, err := b.server.reviews.Find(b.ctx, review.Project{Directory: "/unknown", OwnerUID: owner}, true, func(string) error { return nil })
		equal(t, "fallback", must(name, err)(t), want)
	}
}

func TestOnlyRootNamesAnotherOwner(t *testing.T) {
	sent := &controlv1.Place{OwnerUid: 1001}
	equal(t, "for root", projectFor(0, sent).OwnerUID, 1001)
	equal(t, "for a user", projectFor(1000, sent).OwnerUID, 1000)
}

func defaultPoliciesAreForNewSandboxes(t *testing.T, b *bench) {
	open := func(name, host, defaultHost string) *controlv1.OpenSandboxResponse {
		request := &controlv1.OpenSandboxRequest{Name: name, DefaultPolicy: policyOf(map[string]*rule{"r": allow(defaultHost, 443, curl)})}
		if host != "" {
			request.Policy = policyOf(map[string]*rule{"r": allow(host, 443, curl)})
		}
		return must(b.OpenSandbox(b.ctx, request))(t)
	}
	hostOf := func(opened *controlv1.OpenSandboxResponse) string {
		return opened.GetSandbox().GetSpec().GetPolicy().GetNetworkPolicies()["r"].GetEndpoints()[0].GetHost()
	}
	created, reopened := open("new", "", "a.example"), open("new", "", "b.example")
	equal(t, "created", []bool{created.GetCreated(), reopened.GetCreated()}, []bool{true, false})
	equal(t, "hosts", []string{hostOf(created), hostOf(reopened)}, []string{"a.example", "a.example"})
	equal(t, "first version", created.GetRollout().GetVersion(), 1)

	b.grant(denial("example.com", curl))
	replaced := open(b.name, "c.example", "b.example")
	equal(t, "host from policy", hostOf(replaced), "c.example")
	equal(t, "approvals", replaced.GetSandbox().GetStatus().GetApprovedChunks(), 1)
	equal(t, "still allowed", b.allows("example.com", curl), true)
}

func deletingLeavesNothing(t *testing.T, b *bench) {
	b.grant(denial("example.com", curl))
	b.in("Zed").propose(denial("example.com", curl))
	b.in("alpha")
	list := func(limit, offset uint32) []*openshellv1.Sandbox {
		return must(b.ListSandboxes(b.ctx, &openshellv1.ListSandboxesRequest{Limit: limit, Offset: offset}))(t).GetSandboxes()
	}
	nameOf := func(s *openshellv1.Sandbox) string { return s.GetMetadata().GetName() }
	equal(t, "page", each(list(2, 1), nameOf), []string{"alpha", "box"})
	for _, name := range []string{"alpha", b.name} {
		must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: name}))(t)
	}
	equal(t, "left", each(list(0, 0), nameOf), []string{"Zed"})
	equal(t, "its pending chunks", list(0, 0)[0].GetStatus().GetPendingChunks(), 1)
	unchecked := must(must(b.WatchChanges(b.ctx, &controlv1.WatchChangesRequest{}))(t).Recv())(t)
	equal(t, "sandboxes with grants", len(unchecked.GetUncheckedSandboxIds()), 0)
	b = b.in(b.name)
	equal(t, "a namesake", []int{len(b.chunks("")), len(b.history()), int(b.config().GetVersion())}, []int{0, 0, 1})
}

func socketsAreRememberedUntilForgotten(t *testing.T, b *bench) {
	open := func(forget bool, sockets *openshellv1.HostSockets) (string, error) {
		opened, err := b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: "sockets", Sockets: sockets, ForgetSockets: forget})
		kept := opened.GetSandbox().GetSpec().GetSockets()
		return fmt.Sprint(kept.GetPaths(), kept.GetSshAgent()), err
	}
	must(open(false, &openshellv1.HostSockets{Paths: []string{"/run/b"}, SshAgent: true}))(t)
	equal(t, "added", must(open(false, &openshellv1.HostSockets{Paths: []string{"/run/a", "/run/b"}}))(t), "[/run/a /run/b] true")
	_, err := open(true, &openshellv1.HostSockets{Paths: []string{"relative"}})
	equal(t, "a relative path", status.Code(err), codes.InvalidArgument)
	equal(t, "kept", must(open(false, nil))(t), "[/run/a /run/b] true")
	equal(t, "forgotten", must(open(true, nil))(t), "[] false")
}
