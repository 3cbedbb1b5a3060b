package advisor

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestDenialsMergeByKey(t *testing.T) {
	var a Aggregator
	key, start := Key{"a.example.com", 443, curl}, time.Unix(100, 0)
	a.Add(Denial{Key: key, Stage: Connect, Count: 1, Ancestors: []string{"/bin/make", "/bin/sh"}}, "one", start)
	a.Add(Denial{Key: Key{"a.example.com", 80, curl}, Count: 1}, "one", start.Add(time.Second))
	a.Add(Denial{Key: key, Stage: SSRF, Count: 5, Ancestors: []string{"/bin/sh"}}, "two", start.Add(2*time.Second))
	for i := range 30 {
		a.Add(Denial{Key: key, Stage: L7, Count: 1, Ancestors: []string{"/bin/sh"}, Requests: []Request{{"GET", fmt.Sprint("/n", i, "?secret")}}}, "two", start.Add(3*time.Second))
	}
	summaries := a.Take()
	s := summaries[0]
	if len(summaries) != 2 || s.Count != 36 || s.Stage != SSRF || s.Last.Sub(s.First) != 3*time.Second || len(s.Requests) != 20 || s.Requests[0].Path != "/n0" ||
		len(s.Ancestors) != 2 || !slices.Equal(s.Common, []string{"/bin/sh"}) || !slices.Equal(s.Runs, []string{"one", "two"}) {
		t.Errorf("got %d summaries, the first %+v", len(summaries), s)
	}
	if again := a.Take(); len(again) > 0 {
		t.Errorf("%d summaries were taken twice", len(again))
	}
}

func TestAFullAggregatorShedsOnlyNewKeys(t *testing.T) {
	var a Aggregator
	add := func(port int) bool {
		return a.Add(Denial{Key: Key{"a.example.com", uint16(port), curl}, Count: 1}, "", time.Time{})
	}
	for port := range maxSummaries {
		add(port)
	}
	if add(maxSummaries) || !add(0) || len(a.Take()) != maxSummaries || !add(maxSummaries) {
		t.Error("the limit is not kept, or outlasts a Take")
	}
}
