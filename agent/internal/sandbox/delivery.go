package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/internal/runmode"
)

// This file tells a run's user of allowed connections that failed, and sees the last bytes of a run delivered.

// DeliveryTimeout is how long a connection may make no progress after its run has ended.
const DeliveryTimeout = time.Minute

// Unreachable records that the server of an allowed connection did not answer.
func (p *Passage) Unreachable(cause error) {
	const longest = 300
	reason := cause.Error()
	if errno, ok := errors.AsType[syscall.Errno](cause); ok {
		reason = errno.Error() // without the ports, which would make each failure a kind of its own
	}
	p.report(runmode.Unreachable, reason[:min(len(reason), longest)])
}

// SetDialling says whether the server's answer is being waited for.
func (p *Passage) SetDialling(isDialling bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.diallingSince = time.Time{}
	if isDialling {
		p.diallingSince = time.Now()
	}
}

// GaveUp says that the program no longer waits. If it has waited a while for a dial, the server is recorded as silent.
func (p *Passage) GaveUp() {
	const silentAfter = 500 * time.Millisecond
	p.mu.Lock()
	since := p.diallingSince
	p.mu.Unlock()
	if !since.IsZero() && time.Since(since) > silentAfter {
		p.report(runmode.Unreachable, "the program stopped waiting for it")
	}
}

// Reserve takes a share of the sandbox's limit of connections. It returns nil at the limit.
func (p *Passage) Reserve() (release func()) { return p.caller.Reserve() }

// Undelivered records that a connection was reset after its run, with bytes that the server had not taken.
func (p *Passage) Undelivered(bytes int, why string) {
	p.caller.Run.Sandbox.shed(metrics.ShedUpload, 1)
	p.report(runmode.Undelivered, fmt.Sprintf("it was reset with at least %d bytes unsent, because %s", bytes, why))
}

func (p *Passage) report(outcome, reason string) {
	r := p.refusal(reason)
	r.Stage, r.Outcome = p.stage, outcome
	p.caller.Run.record(r)
}

// CountUnsent sets the function that says how many of the client's bytes have not left for the server yet.
func (p *Passage) CountUnsent(unsent func() int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unsent = unsent
}

func (p *Passage) hasSentAll() bool {
	p.mu.Lock()
	unsent, isDialling := p.unsent, !p.diallingSince.IsZero()
	p.mu.Unlock()
	return unsent == nil || isDialling || unsent() == 0
}

// Ended is done once the run's processes have ended. Its connections then only deliver what they hold.
func (run *Run) Ended() context.Context { return run.ended }

// End says that the run's processes have ended. It records the servers that are slow to take their last bytes.
func (run *Run) End() {
	const slowAfter = 300 * time.Millisecond
	run.end()
	s := run.Sandbox
	s.mu.Lock()
	sending := slices.Collect(maps.Keys(s.passages))
	s.mu.Unlock()
	sending = slices.DeleteFunc(sending, func(p *Passage) bool { return p.caller.Run != run })
	for _, p := range sending {
		p.GaveUp()
	}
	ctx, cancel := context.WithTimeout(run.ctx, slowAfter)
	defer cancel()
	pollUntil(ctx, func() bool {
		sending = slices.DeleteFunc(sending, (*Passage).hasSentAll)
		return len(sending) == 0
	})
	for _, p := range sending {
		p.report(runmode.Sending, "the server is slow")
	}
}

// Hangup waits until the run's connections have ended, or ctx has, and cuts those that are left.
// The proxy ends its own when they make no progress, and the kernel ends direct ones as it would outside.
func (run *Run) Hangup(ctx context.Context) {
	began := time.Now()
	pollUntil(ctx, func() bool {
		// A workload that was detached has no hooks any more, which would see its direct connections close.
		awaitsDirect := !run.Attached || time.Since(began) < DeliveryTimeout
		return run.connections.Load() == 0 && (!awaitsDirect || !run.hasDirectConnections())
	})
	run.cancel()
	run.dropGrants()
}
