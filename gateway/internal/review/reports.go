package review

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// FindRevision returns a revision of a sandbox. Version 0 means the latest.
func FindRevision(tx store.Tx, sandbox store.Sandbox, version uint32) (store.Revision, error) {
	revision, err := tx.Revision(sandbox.ID, cmp.Or(version, sandbox.PolicyVersion))
	if errors.Is(err, store.ErrNotFound) && version < sandbox.PolicyVersion {
		err = errorf(NotFound, "policy version %d of sandbox %q has been pruned, by the gateway's --keep-revisions", version,
			sandbox.Name)
	} else if errors.Is(err, store.ErrNotFound) {
		err = errorf(NotFound, "sandbox %q has no policy version %d; its latest is %d", sandbox.Name, version,
			sandbox.PolicyVersion)
	}
	return revision, err
}

// Acknowledge records that an agent has loaded a revision, or failed to.
func (s *Service) Acknowledge(ctx context.Context, report *openshellv1.ReportPolicyStatusRequest) error {
	ack := store.Acknowledgement{
		AgentID: report.GetAgentId(), Version: report.GetVersion(),
		RefusalsVersion: cmp.Or(report.GetRefusalsVersion(), math.MaxUint32),
	}
	switch report.GetStatus() {
	case openshellv1.PolicyStatus_POLICY_STATUS_LOADED:
	case openshellv1.PolicyStatus_POLICY_STATUS_FAILED:
		// A failure is worth recording whatever its text holds.
		ack.LoadError = cmp.Or(shorten(strings.ReplaceAll(report.GetLoadError(), "\x00", `\x00`)), "the agent gave no reason")
	default:
		return invalid("the status must be LOADED or FAILED")
	}
	if ack.Version == 0 {
		return invalid("a policy version is required")
	}
	if err := CheckAgentID(ack.AgentID); err != nil {
		return err
	}
	_, err := s.update(ctx, WithID(report.GetSandboxId()), "", func(c *change) error {
		revision, err := FindRevision(c.tx, c.sandbox, ack.Version)
		if err != nil {
			return err
		}
		revision.LoadError = ack.LoadError
		if ack.LoadError == "" {
			revision.LoadedAtMs = cmp.Or(revision.LoadedAtMs, c.nowMs)
			c.sandbox.LoadedVersion = max(c.sandbox.LoadedVersion, ack.Version)
		}
		c.topics |= watch.Records | watch.Agents
		if err := c.tx.SaveRevision(c.sandbox.ID, revision); err != nil {
			return err
		}
		if ack.AgentID == "" {
			return nil
		}
		return c.tx.SaveAcknowledgement(c.sandbox.ID, ack, c.nowMs)
	})
	return err
}

// RecordChecks takes what an agent found out on its host. A proposal that has been
// decided or deleted in the meantime is passed over.
func (s *Service) RecordChecks(ctx context.Context, actor string, report *controlv1.ReportChecksRequest) error {
	checked, covered := report.GetCheckedChunkIds(), report.GetCoveredChunkIds()
	if err := checkLength("proposal ids", max(len(checked), len(covered))); err != nil {
		return err
	}
	for _, id := range slices.Concat(checked, covered) {
		if err := checkWholeID(id); err != nil {
			return err
		}
	}
	_, err := s.update(ctx, WithID(report.GetSandboxId()), actor, func(c *change) error {
		c.topics |= watch.Agents
		for _, id := range checked {
			if err := c.tx.MarkChecked(c.sandbox.ID, id); err != nil {
				return err
			}
		}
		for _, id := range covered {
			found, err := c.tx.ProposalsWithPrefix(c.sandbox.ID, id, 1)
			if err == nil && len(found) == 1 && found[0].Status == store.Pending && found[0].HasRule() {
				err = c.drop(found[0], store.EventCovered, ": a rule allows it through a symbolic link")
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	return err
}

// RecordHolds replaces the list of the connections that an agent holds.
func (s *Service) RecordHolds(ctx context.Context, report *controlv1.ReportHoldsRequest) error {
	if err := CheckAgentID(report.GetAgentId()); err != nil {
		return err
	}
	if err := checkLength("holds", len(report.GetHolds())); err != nil {
		return err
	}
	var holds []store.Hold
	for _, hold := range report.GetHolds() {
		if err := checkWholeID(hold.GetChunkId()); err != nil {
			return err
		}
		until := time.Now().Add(min(time.Duration(hold.GetLeaseMs())*time.Millisecond, time.Minute))
		holds = append(holds, store.Hold{
			ProposalID: hold.GetChunkId(), Connections: hold.GetConnections(), UntilMs: until.UnixMilli(),
		})
	}
	_, err := s.update(ctx, WithID(report.GetSandboxId()), "", func(c *change) error {
		c.topics |= watch.Records
		return c.tx.ReplaceHolds(c.sandbox.ID, report.GetAgentId(), holds, c.nowMs)
	})
	return err
}

func checkWholeID(id string) error {
	if len(id) != idLength || !couldStartID(id) {
		return invalid("%s is not a whole proposal id", quote(id))
	}
	return nil
}
