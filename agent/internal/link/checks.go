package link

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// checkGrants looks up newly approved names, and proposes a follow-up for each
// that would still be refused for its address.
func (l *Link) checkGrants(ctx context.Context, id string) error {
	config, err := l.Gateway.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: id})
	if err != nil {
		return err
	}
	known := sync.OnceValues(func() (*advisor.Known, error) {
		engine, err := policy.NewEngine(config.GetPolicy(), l.Registry.Network.Site)
		return advisor.NewKnown(engine, config.GetPolicy()), err
	})
	for grants := range slices.Chunk(config.GetUncheckedGrants(), maxBatchChunks) {
		followUps := make([]proposal, len(grants))
		report := &controlv1.ReportChecksRequest{SandboxId: id}
		var group errgroup.Group
		group.SetLimit(lookUpsAtOnce)
		for i, grant := range grants {
			report.CheckedChunkIds = append(report.CheckedChunkIds, grant.GetChunkId())
			group.Go(func() (err error) {
				followUps[i].chunk, err = l.followUp(ctx, grant, known)
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		for waiting := slices.DeleteFunc(followUps, func(p proposal) bool { return p.chunk == nil }); len(waiting) > 0; {
			batch := firstBatch(waiting)
			if _, err := l.Gateway.SubmitPolicyAnalysis(ctx, newSubmission(id, config.GetSandboxName(), batch)); err != nil {
				return err
			}
			waiting = waiting[len(batch):]
		}
		if _, err := l.Gateway.ReportChecks(ctx, report); err != nil {
			return err
		}
	}
	return nil
}

func (l *Link) followUp(ctx context.Context, grant *sandboxv1.Grant, compile func() (*advisor.Known, error)) (*openshellv1.PolicyChunk, error) {
	key := advisor.Key{Host: grant.GetHost(), Port: uint16(grant.GetPort()), Program: grant.GetBinary()}
	if key.Host == advisor.InferenceSite {
		return nil, nil
	}
	lookUp, cancel := context.WithTimeout(ctx, lookUpTimeout)
	defer cancel()
	ips, _ := host.Resolve(lookUp, key.Host) // if it does not resolve now, the first connection will tell
	addresses, err := l.Registry.Network.Classify(ips, key.Port)
	if err != nil || !slices.ContainsFunc(addresses, func(a policy.Address) bool { return a.Class != policy.Public }) {
		return nil, err
	}
	known, err := compile()
	if err != nil {
		return nil, err
	}
	decision, err := known.Engine.Decide(ctx, policy.Connection{Host: key.Host, Port: key.Port, Program: key.Program, Addresses: addresses})
	if decision.Reason != policy.AddressRefused {
		return nil, err
	}
	now := time.Now()
	denial := advisor.Denial{Key: key, Stage: advisor.SSRF, Addresses: ips, Ancestors: grant.GetAncestors()}
	return l.Mapper.Checked(ctx, known, &advisor.Summary{Denial: denial, First: now, Last: now}), nil
}

// reportCovered names the pending chunks that a rule allows through a symbolic
// link, which the gateway cannot see.
func (f *Feed) reportCovered(ctx context.Context) error {
	runs := f.sandbox.Runs()
	if len(runs) == 0 || !runs[0].HasLinks() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	drafts, err := f.link.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: f.sandbox.Name, StatusFilter: "pending"})
	report := &controlv1.ReportChecksRequest{SandboxId: f.sandbox.ID}
	for _, chunk := range drafts.GetChunks() {
		if replay, ok := f.link.replayOf(chunk); ok && runs[0].CoversByLink(ctx, replay) {
			report.CoveredChunkIds = append(report.CoveredChunkIds, chunk.GetId())
		}
	}
	if len(report.CoveredChunkIds) > 0 {
		_, err = f.link.Gateway.ReportChecks(ctx, report)
	}
	return err
}

func (l *Link) replayOf(chunk *openshellv1.PolicyChunk) (_ policy.Connection, ok bool) {
	var ips []netip.Addr
	for _, endpoint := range chunk.GetProposedRule().GetEndpoints() {
		for _, entry := range endpoint.GetAllowedIps() {
			ip, err := netip.ParseAddr(entry)
			if err != nil {
				return policy.Connection{}, false
			}
			ips = append(ips, ip)
		}
	}
	port := uint16(chunk.GetPort())
	addresses, err := l.Registry.Network.Classify(ips, port)
	replay := policy.Connection{Host: chunk.GetHost(), Port: port, Program: chunk.GetBinary(), Ancestors: chunk.GetCommonAncestors(), Addresses: addresses}
	return replay, err == nil && chunk.GetOrigin() == "denial"
}

// Undecided counts how many of some chunks are pending, and how many have run out.
func (f *Feed) Undecided(ctx context.Context, chunkIDs []string) (pending, expired uint32, err error) {
	if len(chunkIDs) == 0 {
		return 0, 0, nil
	}
	drafts, err := f.link.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: f.sandbox.Name})
	slices.Sort(chunkIDs)
	for _, chunk := range drafts.GetChunks() {
		if _, ours := slices.BinarySearch(chunkIDs, chunk.GetId()); ours && chunk.GetStatus() == "pending" {
			pending++
		} else if ours && chunk.GetExpired() {
			expired++
		}
	}
	return pending, expired, err
}
