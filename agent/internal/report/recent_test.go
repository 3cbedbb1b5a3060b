package report

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// addNumbered adds the denials whose counts are first to last.
func addNumbered(r *Recent, sandboxID string, first, last uint64) {
	for n := first; n <= last; n++ {
		r.add(sandboxID, &agentv1.Denial{Count: n})
	}
}

func describe(news *agentv1.WatchDenialsResponse) string {
	denials := news.GetDenials()
	if len(denials) == 0 {
		return "none"
	}
	return fmt.Sprintf("%d to %d, %d missed", denials[0].GetCount(), denials[len(denials)-1].GetCount(), news.GetMissed())
}

func TestAFollowerGetsEachDenialOnceOrHearsThatItMissedSome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r Recent
		sent := make(chan string, 10)
		go func() {
			_ = r.Watch(t.Context(), "a", true, func(news *agentv1.WatchDenialsResponse) error {
				sent <- describe(news)
				return nil
			})
		}()
		expect := func(want string) {
			t.Helper()
			time.Sleep(time.Second)
			if got := <-sent; got != want || len(sent) > 0 {
				t.Errorf("got %s and %d more, want %s", got, len(sent), want)
			}
		}
		expect("none")
		addNumbered(&r, "b", 1, 1)
		time.Sleep(time.Second)
		addNumbered(&r, "a", 1, 3)
		expect("1 to 3, 0 missed")
		addNumbered(&r, "a", 4, recentDenials+10)
		expect("11 to 1010, 7 missed")
		for i := range recentSandboxes {
			addNumbered(&r, fmt.Sprint(i), 1, 1)
		}
		addNumbered(&r, "a", 1, 2)
		expect("1 to 2, 0 missed")
	})
}

func TestOnlyTheSandboxesThatWereLastDeniedAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r Recent
		for i := range recentSandboxes {
			addNumbered(&r, fmt.Sprint(i), 1, 1)
		}
		addNumbered(&r, "0", 2, 2)
		addNumbered(&r, "new", 1, 1)
		for id, want := range map[string]string{"0": "1 to 2, 0 missed", "1": "none", "2": "1 to 1, 0 missed"} {
			var got string
			err := r.Watch(t.Context(), id, false, func(news *agentv1.WatchDenialsResponse) error {
				got += describe(news)
				return nil
			})
			if got != want || err != nil {
				t.Errorf("%s: got %s and %v, want %s", id, got, err, want)
			}
		}
	})
}
