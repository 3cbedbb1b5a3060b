package dns

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
)

// fakeRuntime has one container with several names, and notes what it is asked.
type fakeRuntime struct{ asked []string }

func (r *fakeRuntime) Ask(_ context.Context, name string, kind uint16) ([]netip.Addr, int, error) {
	r.asked = append(r.asked, name)
	switch {
	case name == "silent":
		return nil, 0, errors.New("timeout")
	case name == "printer": // the host's resolver knows it, and it is no neighbour
		return nil, dns.RcodeSuccess, nil
	case kind == dns.TypeA && slices.Contains([]string{"db", "db.dns.podman", "shop_db_1.shop_default", "db.internal"}, name):
		return []netip.Addr{netip.MustParseAddr("10.89.0.2")}, dns.RcodeSuccess, nil
	}
	return nil, dns.RcodeNameError, nil
}

func TestARuntimeIsAskedOnlyForNamesThatNoOutsiderSees(t *testing.T) {
	const neighbour, synthetic = "NOERROR 10.89.0.2", "NOERROR 198.1"
	f := newFixture()
	f.RuleGives = func(name string) bool { return name == "ruled" }
	f.IsInternal = func(name string) bool { return strings.HasSuffix(name, ".internal") }
	for _, c := range []struct {
		name    string
		kind    uint16
		isAsked bool
		want    string
	}{
		{"DB.", dns.TypeA, true, neighbour},
		{"db.dns.podman.", dns.TypeA, true, neighbour},
		{"shop_db_1.shop_default.", dns.TypeA, true, neighbour},
		{"db.internal.", dns.TypeA, true, neighbour},
		{"db.", dns.TypeAAAA, true, "NOERROR"},
		{"later.", dns.TypeA, true, "NXDOMAIN"},
		{"ruled.", dns.TypeA, true, synthetic},
		{"printer.", dns.TypeA, true, synthetic},
		{"silent.", dns.TypeA, true, synthetic},
		{"other.internal.", dns.TypeA, true, synthetic},
		{"secret.example.com.", dns.TypeA, false, synthetic},
		{"se_cret.example.com.", dns.TypeA, false, "N"},
		{"localhost.", dns.TypeA, false, "NOERROR 127.0.0.1"},
		{"db.", dns.TypeTXT, false, "NOERROR"},
	} {
		runtime := &fakeRuntime{}
		got := f.askIn(runtime, pack(question(c.name, c.kind)))
		if !strings.HasPrefix(got, c.want) || (len(runtime.asked) > 0) != c.isAsked {
			t.Errorf("%s %s: got %s after asking for %q, want %s", c.name, dns.TypeToString[c.kind], got, runtime.asked, c.want)
		}
	}

	f.IsInternal = nil
	runtime := &fakeRuntime{}
	if got := f.askIn(runtime, pack(question("db.", dns.TypeA))); !strings.HasPrefix(got, synthetic) || len(runtime.asked) > 0 {
		t.Errorf("with no look-ups allowed, got %s after asking for %q", got, runtime.asked)
	}
}
