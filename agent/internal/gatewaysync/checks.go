package gatewaysync

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// check looks up a sandbox's approved hosts. It reports whether that failed only because the gateway is unavailable.
func (c *Client) check(ctx context.Context, sandboxID string) (tryAgain bool) {
	err := c.checkApprovals(ctx, sandboxID)
	if status.Code(err) == codes.Unavailable {
		return true
	}
	if err != nil && ctx.Err() == nil {
		c.Logger.Warn("approved hosts were not looked up", "sandbox_id", sandboxID, "error", err)
	}
	return false
}

// checkApprovals looks up newly approved names, and proposes a follow-up for each
// that would still be refused for its address.
func (c *Client) checkApprovals(ctx context.Context, id string) error {
	config, err := c.Gateway.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: id})
	if err != nil {
		return err
	}
	known := sync.OnceValues(func() (*advisor.Known, error) {
		engine, err := policy.NewEngine(config.GetPolicy(), c.Mapper.Site)
		return advisor.NewKnown(engine, config.GetPolicy()), err
	})
	for grants := range slices.Chunk(config.GetUncheckedGrants(), maxBatchProposals) {
		followUps := make([]proposal, len(grants))
		report := &controlv1.ReportChecksRequest{SandboxId: id}
		var group errgroup.Group
		group.SetLimit(lookUpsAtOnce)
		for i, grant := range grants {
			report.CheckedChunkIds = append(report.CheckedChunkIds, grant.GetChunkId())
			group.Go(func() (err error) {
				followUps[i].PolicyChunk, err = c.followUp(ctx, grant, known)
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		for waiting := slices.DeleteFunc(followUps, func(p proposal) bool { return p.PolicyChunk == nil }); len(waiting) > 0; {
			batch := firstBatch(waiting)
			if _, err := c.Gateway.SubmitPolicyAnalysis(ctx, newSubmission(id, config.GetSandboxName(), batch)); err != nil {
				return err
			}
			waiting = waiting[len(batch):]
		}
		if _, err := c.Gateway.ReportChecks(ctx, report); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) followUp(ctx context.Context, grant *sandboxv1.Grant, compile func() (*advisor.Known, error)) (*openshellv1.PolicyChunk, error) {
	key := access.Key{Host: grant.GetHost(), Port: uint16(grant.GetPort()), Program: grant.GetBinary()}
	if key.Host == policy.InferenceSite {
		return nil, nil
	}
	lookUp, cancel := context.WithTimeout(ctx, lookUpTimeout)
	defer cancel()
	answer, _ := egress.Resolve(lookUp, key.Host) // if it does not resolve now, the first connection will tell
	addresses, err := c.Mapper.Classify(answer.IPs, key.Port)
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
	if strings.Contains(key.Program, "*") {
		return advisor.OfferAddresses(key, answer.IPs), nil
	}
	now := time.Now()
	denial := access.Denial{
		Subject: access.Subject{Program: key.Program, Ancestors: grant.GetAncestors()},
		Access:  access.Access{Host: key.Host, Port: key.Port, Stage: access.SSRF, Addresses: answer.IPs},
	}
	return c.Mapper.Checked(ctx, known, &access.Aggregate{Denial: denial, First: now, Last: now}), nil
}

// reportCovered names the pending proposals that a rule allows through a symbolic
// link, which the gateway cannot see.
func (s *Syncer) reportCovered(ctx context.Context) error {
	isCovered := s.runs.LinkCheck()
	if isCovered == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	drafts, err := s.client.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: s.reports.Name, StatusFilter: apiconst.Pending})
	report := &controlv1.ReportChecksRequest{SandboxId: s.reports.ID}
	for _, proposal := range drafts.GetChunks() {
		if replay, ok := s.client.replayOf(proposal); ok && isCovered(replay) {
			report.CoveredChunkIds = append(report.CoveredChunkIds, proposal.GetId())
		}
	}
	if len(report.CoveredChunkIds) > 0 {
		_, err = s.client.Gateway.ReportChecks(ctx, report)
	}
	return err
}

func (c *Client) replayOf(proposal *openshellv1.PolicyChunk) (_ policy.Connection, ok bool) {
	var ips []netip.Addr
	for _, endpoint := range proposal.GetProposedRule().GetEndpoints() {
		for _, entry := range endpoint.GetAllowedIps() {
			ip, err := netip.ParseAddr(entry)
			if err != nil {
				return policy.Connection{}, false
			}
			ips = append(ips, ip)
		}
	}
	port := uint16(proposal.GetPort())
	addresses, err := c.Mapper.Classify(ips, port)
	replay := policy.Connection{Host: proposal.GetHost(), Port: port, Program: proposal.GetBinary(), Ancestors: proposal.GetCommonAncestors(), Addresses: addresses}
	return replay, err == nil && proposal.GetOrigin() == apiconst.FromDenial && apiconst.IsNetworkKind(proposal.GetKind())
}
