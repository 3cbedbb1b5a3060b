package link

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// holdLease is how long a chunk stays marked after its agent has died.
const holdLease = 6 * time.Second

// heldReports is what the gateway knows of held connections. Only submitLoop uses it.
type heldReports struct {
	last *controlv1.ReportHoldsRequest
	// renewal is nil once it is due, and while nothing is held.
	renewal <-chan time.Time
}

func (f *Feed) reportHolds(ctx context.Context) error {
	report := &controlv1.ReportHoldsRequest{SandboxId: f.sandbox.ID, AgentId: f.link.AgentID, Holds: f.sandbox.Holds()}
	for _, hold := range report.GetHolds() {
		hold.LeaseMs = uint32(holdLease.Milliseconds())
	}
	if len(report.GetHolds())+len(f.holds.last.GetHolds()) == 0 || (f.holds.renewal != nil && proto.Equal(report, f.holds.last)) {
		return nil
	}
	if f.holds.renewal = nil; len(report.GetHolds()) > 0 {
		f.holds.renewal = time.After(holdLease / 3)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := f.link.Gateway.ReportHolds(ctx, report)
	if err == nil {
		f.holds.last = report
	}
	return err
}
