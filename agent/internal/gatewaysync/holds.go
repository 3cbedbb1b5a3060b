package gatewaysync

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// holdLease is how long a proposal stays marked after its agent has died.
const holdLease = 6 * time.Second

// heldReports is what the gateway knows of held connections.
type heldReports struct {
	last *controlv1.ReportHoldsRequest
	// renewal is nil once it is due, and while nothing is held.
	renewal <-chan time.Time
}

func (s *Syncer) reportHolds(ctx context.Context) error {
	report := &controlv1.ReportHoldsRequest{SandboxId: s.reports.ID, AgentId: s.client.AgentID, Holds: s.reports.Holds()}
	for _, hold := range report.GetHolds() {
		hold.LeaseMs = uint32(holdLease.Milliseconds())
	}
	if len(report.GetHolds())+len(s.holds.last.GetHolds()) == 0 || (s.holds.renewal != nil && proto.Equal(report, s.holds.last)) {
		return nil
	}
	s.holds.renewal = nil
	if len(report.GetHolds()) > 0 {
		s.holds.renewal = time.After(holdLease / 3)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := s.client.Gateway.ReportHolds(ctx, report)
	if err == nil {
		s.holds.last = report
	}
	return err
}
