package egress

import (
	"net/netip"
	"testing"

	"github.com/openshell/openshell/internal/leaktest"
	"github.com/openshell/openshell/policy"
)

func TestMain(m *testing.M) { leaktest.Main(m) }

func TestOnlyNamesThatNoOutsiderSeesAreInternal(t *testing.T) {
	for name, want := range map[string]bool{
		"wiki": true, "db.internal": true, "nas.lan": true, "a.b.test": true, "corp.example.org": true, "a.corp.example.org": true,
		"example.org": false, "evilcorp.example.org": false, "a.co.za": false, "a.github.io": false, "a.xn--p1ai": false, "a.com": false,
		"a.local": true, "a.localdomain": true, "a.corp": true, "a.home": true, "db.shop.svc": true, "nas.home.arpa": true,
		"marker.evil.bit": false, "a.onion": false, "a.example": false, "a.plan": false, "a.test.bit": false, "a.myhome.arpa": false,
		"db.service.consul": true,
	} {
		if got := IsInternal(name, []string{"corp.example.org", "com", "github.io", ".Consul.", "."}); got != want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestAnUnknownEndingIsNotPublicEither(t *testing.T) {
	for name, want := range map[string]bool{
		"example.org": true, "db.intranet": false, "wiki": false, "nas.home.arpa": false, "a.corp.example.org": false,
	} {
		if got := IsPublic(name, []string{"corp.example.org"}); got != want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestTheProductsOwnPortsAreOutOfReach(t *testing.T) {
	var n Network
	n.ReservePort(9464)
	for to, want := range map[string]policy.Class{
		"127.0.0.1:9464": policy.Never, "[::1]:9464": policy.Never, "127.0.0.1:80": policy.Private, "93.184.216.34:9464": policy.Public,
		"169.254.169.254:80": policy.Never, "[fd6f:7065:6e73::1]:80": policy.Never,
	} {
		at := netip.MustParseAddrPort(to)
		if got, err := n.Classify([]netip.Addr{at.Addr()}, at.Port()); err != nil || got[0].Class != want {
			t.Errorf("%s: got %v, %v", to, got, err)
		}
	}
}
