package workload

import (
	"syscall"

	"github.com/openshell/openshell/bpf"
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

func (e events) Denied(d bpf.Denial) {
	switch r := e.env.runs.inCgroup(d.Run); {
	case r == nil:
	case d.Lost:
		r.reports.ReportLost(d.Count)
	default:
		r.policy.ReportRefused(d.Subject, d.To, d.UDP, d.Count)
	}
}
