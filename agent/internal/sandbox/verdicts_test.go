package sandbox

import (
	"testing"
	"time"

	"github.com/openshell/openshell/policy"
)

func TestACachedVerdictCostsNoAllocationAndEndsInTime(t *testing.T) {
	var cache verdicts
	revision, asked := &Revision{}, question{chain: 1, host: "a.example.com", port: 443}
	kept := newVerdict(revision, policy.Decision{}, destination{})
	kept.until = time.Now().Add(time.Hour)
	cache.add(asked, kept)
	if allocations := testing.AllocsPerRun(100, func() { cache.get(asked, revision) }); allocations > 0 || cache.get(asked, revision) != kept {
		t.Errorf("%.0f allocations, and got %v", allocations, cache.get(asked, revision))
	}
	if cache.get(asked, &Revision{}) != nil || cache.get(question{chain: 2, host: asked.host, port: 443}, revision) != nil {
		t.Error("it serves another revision, or another program")
	}
	if cache.add(asked, newVerdict(revision, policy.Decision{}, destination{answerEnds: time.Now()})); cache.get(asked, revision) != nil {
		t.Error("it outlasts its DNS answer")
	}
}
