package bpf

import (
	"net/netip"
	"slices"
	"testing"
	"unsafe"
)

func TestCountsAreExactWhenTheRingIsFull(t *testing.T) {
	r := newPausedRig(t)
	flood, quiet := r.newRun(1), r.newRun(2)
	flood.expect("s = socket(); [s.connect_ex(('192.0.2.1', 1000 + i % 10000)) for i in range(20000)]", "ok")
	// These take the rest of the ring, so that the quiet run's event finds no room.
	r.newRun(3).expect("s = socket(); [s.connect_ex(('192.0.2.1', 1000 + i)) for i in range(4000)]", "ok")
	if free := r.denialRing.reader.BufferSize() - r.denialRing.reader.AvailableBytes(); free > int(unsafe.Sizeof(hooksAttempt{})) {
		t.Fatalf("the ring has %d bytes free", free)
	}
	quiet.expect("s = socket(); [s.connect_ex(('192.0.2.2', 80)) for i in range(7)]", "ok")
	r.Start(r)

	denials := r.swept()
	of := func(run testRun) []Denial {
		return slices.DeleteFunc(slices.Clone(denials), func(d Denial) bool { return d.Run != run.id })
	}
	if got := of(flood); total(got) != 20000 || !slices.ContainsFunc(got, func(d Denial) bool { return d.Lost }) {
		t.Errorf("the flood counts %d, and should have lost the detail of some", total(got))
	}
	if got := of(quiet); len(got) != 1 || got[0].Count != 7 || got[0].Program == "" || got[0].To != netip.MustParseAddrPort("192.0.2.2:80") {
		t.Errorf("the quiet run has %+v", got)
	}
	if again := r.swept(); len(again) > 0 {
		t.Errorf("%d denials were passed on twice", total(again))
	}
}

func TestCountsAreExactWhileSweeping(t *testing.T) {
	r := newRig(t)
	flood := r.newRun(1).command(python, "-c", `
import os, socket
child = os.fork(); s = socket.socket()
for i in range(20000): s.connect_ex(('192.0.2.1', 80 + i % 3))
child and os.wait()`)
	done := make(chan error, 1)
	go func() { done <- flood.Run() }()
	var count uint64
	for len(done) == 0 {
		count += total(r.swept())
	}
	check(t, <-done)
	count += total(r.swept())
	if count != 40000 {
		t.Errorf("counted %d of 40000", count)
	}
}

func TestPinnedHooksDenyAndCountWithoutTheirLoader(t *testing.T) {
	r := newRig(t)
	run := r.newRun(1)
	synthetic := netip.MustParseAddr("198.18.0.9")
	check(t, r.Table(1).SaveName(synthetic, "example.com"))
	const attempt = "create_connection(('192.0.2.1', 80))"
	run.expect(attempt, "EPERM")
	r.onlyDenial()
	check(t, r.Checkpoint(run.id)())
	run.expect(attempt, "EPERM")
	r.onlyDenial()

	check(t, r.Close())
	run.expect(attempt, "EPERM")
	r.attach()
	r.Start(r)
	if d := r.onlyDenial(); d.Count != 2 || d.Program == "" {
		t.Errorf("want the two denials since the checkpoint, got %+v", d)
	}
	if names, err := r.Table(1).Names(); err != nil || names[synthetic] != "example.com" {
		t.Errorf("names are %v, %v", names, err)
	}
}
