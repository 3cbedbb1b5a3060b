package workload

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestALeaseLingersUntilItsTimeItsDeletionOrTheStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool sandboxPool
		var released atomic.Int32
		release := func() { released.Add(1) }
		expect := func(want int32, when string) {
			t.Helper()
			synctest.Wait()
			if got := released.Load(); got != want {
				t.Fatalf("%d leases have ended %s, want %d", got, when, want)
			}
		}
		deleted := make(chan struct{})
		pool.linger(release, nil)
		pool.linger(release, deleted)
		time.Sleep(sandboxLinger - time.Millisecond)
		expect(0, "before their time")
		close(deleted)
		expect(1, "after a deletion")
		time.Sleep(time.Millisecond)
		expect(2, "at their time")
		pool.linger(release, nil)
		pool.stopLingering()
		expect(3, "after the stop")
		pool.linger(release, nil)
		expect(4, "once nothing lingers")
	})
}
