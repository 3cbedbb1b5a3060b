package policy

import (
	"slices"
	"strings"
	"testing"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func TestARangeAllowsItsPortsAndNoOthers(t *testing.T) {
	engine := mustEngine(t, mustParse(t, withEndpoint(`host: a.test, ports: [80, 6990-6992, "65534-65535"]`)))
	want := []uint16{80, 6990, 6991, 6992, 65534, 65535}
	for _, port := range append([]uint16{79, 81, 6989, 6993, 65533}, want...) {
		if got := decide(t, engine, Connection{Host: "a.test", Port: port, Program: curl}).Allows(); got != slices.Contains(want, port) {
			t.Errorf("port %d: allowed is %t", port, got)
		}
	}
	if got, err := engine.Ports(t.Context(), "a.test"); err != nil || !slices.Equal(got, want) {
		t.Errorf("Ports = %v, %v", got, err)
	}
}

func TestARangeIsExportedAsItWasWritten(t *testing.T) {
	for written, want := range map[string]string{
		"port: 6990-7010": `port: "6990-7010"`, "port: 80-80": "port: 80\n", "port: 443, ports: [1-5]": `port: "1-5"`,
		"port: 1-5, ports: [443]": "port: 443\n", "ports: [1-5, 9, 1-5]": `ports: [9, "1-5"]`,
	} {
		if got := mustEncode(t, mustParse(t, withEndpoint("host: a.test, "+written))); !strings.Contains(got, want) {
			t.Errorf("%s: want %q in\n%s", written, want, got)
		}
	}
}

func TestARangeInheritsTheRequestRulesOfAnyOfItsPorts(t *testing.T) {
	engine := mustEngine(t, mustParse(t, withEndpoint("host: a.test, port: 7000-7005, access: read-only")))
	for ports, want := range map[PortRange]string{{6990, 7010}: "read-only", {7002, 7002}: "read-only", {7006, 7010}: ""} {
		own := &sandboxv1.NetworkEndpoint{Host: "a.test"}
		SetPorts(own, ports)
		got, _, err := engine.Restrict(t.Context(), own)
		if err != nil || got.GetAccess() != want || !slices.Equal(PortsOf(got), PortsOf(own)) {
			t.Errorf("%s: got %v, %v", ports, got, err)
		}
	}
}

func TestLearningTakesARangeOfTheLoopback(t *testing.T) {
	engine := mustEngine(t, mustParse(t, "version: 1"))
	learning := &Learning{LoopbackRanges: []PortRange{{3000, 3010}}}
	for port, want := range map[uint16]bool{2999: false, 3000: true, 3010: true, 3011: false} {
		if got := decide(t, engine, Connection{Host: Localhost, Port: port, Program: curl, Learning: learning}).Learnable; got != want {
			t.Errorf("port %d: learnable is %t", port, got)
		}
	}
}

func TestNestedSurvivesMergeAndCombine(t *testing.T) {
	plain, nested := mustParse(t, "nested: false"), mustParse(t, "nested: true")
	combined, err := Combine(nested, plain)
	if err != nil || !combined.GetNested() || !Merge(nested, nil).GetNested() || Merge(plain, nil).GetNested() {
		t.Errorf("nested is lost or gained; %v", err)
	}
	if Hash(plain) != Hash(mustParse(t, "version: 1")) || Hash(plain) == Hash(nested) {
		t.Error("only nested: true may change the hash")
	}
}
