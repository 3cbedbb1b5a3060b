package report

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/access"
)

func TestDenialsMergeByKey(t *testing.T) {
	var a Aggregator
	start := time.Unix(100, 0)
	first, otherPort, deeper := denial("a.example.com"), denial("a.example.com"), denial("a.example.com")
	first.Ancestors = []string{"/bin/make", "/bin/sh", "/bin/\xff"}
	otherPort.Port = 80
	deeper.Stage, deeper.Count, deeper.Ancestors = access.SSRF, 5, []string{"/bin/sh"}
	a.Add(first, "one", start)
	a.Add(otherPort, "one", start.Add(time.Second))
	a.Add(deeper, "two", start.Add(2*time.Second))
	for i := range 30 {
		request := deniedRequest(fmt.Sprint("/n", i, "?secret"))
		request.Ancestors = []string{"/bin/sh"}
		a.Add(request, "two", start.Add(3*time.Second))
	}
	taken := a.Take()
	got := taken[0]
	if len(taken) != 2 || got.Count != 36 || got.Stage != access.SSRF || got.Last.Sub(got.First) != 3*time.Second {
		t.Errorf("got %d aggregates, the first %+v", len(taken), got)
	}
	if len(got.Requests) != maxRequests || got.Requests[0].Path != "/n0" {
		t.Errorf("got the requests %v", got.Requests)
	}
	if len(got.Ancestors) != 2 || !slices.Equal(got.Common, []string{"/bin/sh"}) || !slices.Equal(got.Runs, []string{"one", "two"}) {
		t.Errorf("got the ancestors %q, of which %q are common, and the runs %q", got.Ancestors, got.Common, got.Runs)
	}
	again := a.Take()
	if len(again) > 0 {
		t.Errorf("%d aggregates were taken twice", len(again))
	}
}

func TestAFullAggregatorDropsOnlyNewKeys(t *testing.T) {
	const host = "a.example.com"
	for program, room := range map[string]int{curl: maxAggregates, strings.Repeat("x", 1<<20-len(host)): maxBytes >> 20} {
		var a Aggregator
		add := func(port int) bool {
			d := denial(host)
			d.Port, d.Program = uint16(port), program
			return a.Add(d, "", time.Time{})
		}
		for port := range room {
			add(port)
		}
		tookNew, tookKnown := add(room), add(0)
		taken := a.Take()
		tookLater := add(room)
		if tookNew || !tookKnown || len(taken) != room || !tookLater {
			t.Errorf("kept %d of %d; took new %t, known %t, later %t", len(taken), room, tookNew, tookKnown, tookLater)
		}
	}
}

func TestARequestThatNoRuleCanNameDoesNotProposeItsWholeHost(t *testing.T) {
	var a Aggregator
	isAdded := a.Add(deniedRequest("/files/*"), "one", time.Time{})
	taken := a.Take()
	if isAdded || len(taken) > 0 {
		t.Errorf("got %v", taken)
	}
}
