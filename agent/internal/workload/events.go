package workload

import (
	"syscall"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/access"
)

// events passes each of the kernel's events to its owner. It is a [bpf.Handler].
type events struct{ env *shared }

func (e events) Connecting(flow bpf.Flow, header []byte, by bpf.Attempt) {
	e.env.capture.Connecting(flow, header, by)
}

func (e events) Abandoned(flow bpf.Flow) { e.env.capture.Abandoned(flow) }

func (e events) Failed(permit bpf.PermitID, cause syscall.Errno) { e.env.direct.Failed(permit, cause) }

func (e events) Referred(packet bpf.DroppedPacket) { e.env.direct.Referred(e.env.ctx, packet) }

func (e events) Acknowledged(flow bpf.Flow) { e.env.direct.Acknowledged(flow) }

func (e events) Asked(query bpf.Query) { e.env.capture.Asked(query) }

func (e events) Denied(d bpf.Denial) {
	switch r := e.env.runs.inCgroup(d.Run); {
	case r == nil:
	case d.Lost:
		r.reports.ReportLost(d.Count)
	case d.IsInbound:
		r.reportCaller(d)
	default:
		r.policy.ReportRefused(d.Subject, d.To, d.UDP, d.Count)
	}
}

// reportCaller reports calls from the network to a run's listener. They are quiet, as they are not the command's doing.
func (r *run) reportCaller(d bpf.Denial) {
	r.reports.Report(access.Denial{
		Subject: d.Subject, Access: access.Access{Host: d.To.Addr().String(), Port: d.To.Port(), UDP: d.UDP, Stage: access.Inbound},
		Count: int64(d.Count), Outcome: access.Expected, Reason: "a caller from the network was refused; only this host can reach a sandbox's server",
	})
}
