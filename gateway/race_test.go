package gateway

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Two gateways share the database, so that only its locks keep order.
func concurrentChangesLoseNothingAndDoubleNothing(t *testing.T, b *bench) {
	const hosts, senders, batches = 12, 4, 4
	benches := []*bench{b, start(t, Config{Database: b.server.config.Database})}
	var known, fresh []*chunk
	for i := range hosts {
		known = append(known, denial(fmt.Sprint("known", i, ".example"), curl))
		fresh = append(fresh, denial(fmt.Sprint("fresh", i, ".example"), curl))
	}
	ids := b.submit(known...).GetAcceptedChunkIds()
	toRevoke, toApprove := ids[:hosts/2], ids[hosts/2:]
	b.approve(toRevoke...)

	var calls errgroup.Group
	for _, via := range benches { // so that everything is asked twice
		for i := range hosts / 2 {
			calls.Go(func() error { return errorOf(via.decide(controlv1.Verdict_VERDICT_APPROVE, toApprove[i])) })
			calls.Go(func() error { return errorOf(via.decide(controlv1.Verdict_VERDICT_REJECT, toRevoke[i])) })
		}
	}
	for sender := range senders {
		calls.Go(func() error {
			for number := range uint64(batches) {
				var repeats errgroup.Group
				batch := &submitted{Name: b.name, SenderId: fmt.Sprint(sender), BatchNumber: number + 1, ProposedChunks: slices.Concat(known, fresh)}
				for _, via := range benches {
					repeats.Go(func() error { return errorOf(via.SubmitPolicyAnalysis(b.ctx, batch)) })
				}
				if err := repeats.Wait(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := calls.Wait(); err != nil {
		t.Fatal(err)
	}

	chunks, total := b.chunks(""), int64(0)
	for _, c := range chunks {
		total += c.GetTotalHits()
	}
	equal(t, "chunks", len(chunks), 2*hosts)
	equal(t, "hits", total, hosts+2*hosts*senders*batches)
	equal(t, "approved", slices.Sorted(slices.Values(b.ids("approved"))), slices.Sorted(slices.Values(toApprove)))
	for event, want := range map[string]int{"proposed": 2 * hosts, "approved": hosts, "revoked": hosts / 2} {
		equal(t, event+" events", strings.Count(b.events(), event), want)
	}
	merged := policy.Merge(nil, each(b.chunks("approved"), (*chunk).GetProposedRule))
	for _, via := range benches {
		equal(t, "version", via.config().GetVersion(), 2+hosts)
		equal(t, "policy", via.config().GetPolicy(), merged)
	}
	for _, listed := range must(b.ListSandboxPolicies(b.ctx, &openshellv1.ListSandboxPoliciesRequest{Name: b.name}))(t).GetRevisions() {
		equal(t, "a revision's hash", policy.Hash(b.revision(listed.GetVersion()).GetRevision().GetPolicy()), listed.GetPolicyHash())
	}
}

func concurrentRunsMakeOneSandboxForEachPlace(t *testing.T, b *bench) {
	const places, runs = 4, 4
	var calls errgroup.Group
	opened := make([]*controlv1.OpenSandboxResponse, places*runs)
	for i := range opened {
		calls.Go(func() (err error) {
			opened[i], err = b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Place: &controlv1.Place{Directory: fmt.Sprint("/", i%places, "/api")}})
			return err
		})
	}
	if err := calls.Wait(); err != nil {
		t.Fatal(err)
	}
	created := 0
	for i, response := range opened {
		equal(t, "id", response.GetSandbox().GetMetadata().GetId(), opened[i%places].GetSandbox().GetMetadata().GetId())
		if response.GetCreated() {
			created++
		}
	}
	equal(t, "created", created, places)
}
