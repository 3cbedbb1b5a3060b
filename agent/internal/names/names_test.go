package names

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/policy"
)

func TestStandInsAreStableDistinctAndBounded(t *testing.T) {
	small, dropped := netip.MustParsePrefix("198.18.7.0/24"), 0
	table := NewTable(small, func(netip.Addr) { dropped++ })
	kept, _ := table.Assign("kept.example.com", false)
	for i := range 1000 {
		name := fmt.Sprint("n", i)
		addr, isNew := table.Assign(name, false)
		if behind, _ := table.Name(addr); !isNew || behind != name || !small.Contains(addr) || addr.As4()[3]%255 == 0 {
			t.Fatalf("%s got %s, which stands for %q", name, addr, behind)
		}
		if behind, _ := table.Name(kept); behind != "kept.example.com" {
			t.Fatalf("a name in use was dropped after %d others", i)
		}
	}
	if again, _ := NewTable(small, nil).Assign("kept.example.com", false); again != kept || len(table.All()) != 128 || dropped != 1001-128 {
		t.Errorf("%s became %s in a new table; %d are kept and %d dropped", kept, again, len(table.All()), dropped)
	}
}

type zone struct{ *Table }

func newZone() zone { return zone{NewTable(policy.DefaultStandIns(), func(netip.Addr) {})} }

func (z zone) StandIn(name string, v6 bool) (addr netip.Addr, _ error) {
	if !v6 {
		addr, _ = z.Assign(name, v6)
	}
	return addr, nil
}
func (z zone) NameOf(addr netip.Addr) (string, bool) { return z.Name(addr) }
func (zone) RuleGives(name string) bool              { return name == "given.example.com" }

func query(name string, kind uint16) []byte {
	wire, _ := new(dns.Msg).SetQuestion(name, kind).Pack()
	return wire
}

func TestAnswers(t *testing.T) {
	z := newZone()
	standIn, _ := z.Assign("a.example.com", false)
	reverse, _ := dns.ReverseAddr(standIn.String())
	for _, c := range []struct {
		name string
		kind uint16
		want string
	}{
		{"A.Example.com.", dns.TypeA, "NOERROR " + standIn.String()},
		{"a.example.com.", dns.TypeAAAA, "NOERROR"},
		{"app.localhost.", dns.TypeA, "NOERROR 127.0.0.1"},
		{"host.openshell.internal.", dns.TypeAAAA, "NOERROR ::1"},
		{reverse, dns.TypePTR, "NOERROR a.example.com."},
		{"1.0.0.10.in-addr.arpa.", dns.TypePTR, "NXDOMAIN"},
		{"*.example.com.", dns.TypeA, "NXDOMAIN"},
		{"a.example.com.", dns.TypeTXT, "NOERROR"},
		{"given.example.com.", dns.TypeMX, "forwarded"},
		{"_ldap._tcp.given.example.com.", dns.TypeSRV, "forwarded"},
		{"data.given.example.com.", dns.TypeTXT, "NOERROR"},
		{"given.example.com.", dns.TypeHTTPS, "NOERROR"},
	} {
		reply, forward := Answer(z, query(c.name, c.kind))
		got := dns.RcodeToString[reply.Rcode]
		for _, record := range reply.Answer {
			got += " " + strings.TrimPrefix(record.String(), record.Header().String())
		}
		if forward != nil {
			got = "forwarded"
		}
		if got != c.want {
			t.Errorf("%s %s: got %s, want %s", c.name, dns.TypeToString[c.kind], got, c.want)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	for _, name := range []string{"a.example.com.", "given.example.com.", `a\.b\000.`, "_a._b.given.example.com.", "4.3.2.1.in-addr.arpa.", "."} {
		for _, kind := range []uint16{dns.TypeA, dns.TypeTXT, dns.TypePTR} {
			f.Add(query(name, kind))
		}
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		z := newZone()
		reply, forward := Answer(z, wire)
		if forward != nil && !strings.HasSuffix(strings.ToLower(reply.Question[0].Name), "given.example.com.") {
			t.Errorf("%q would be forwarded", reply.Question[0].Name)
		}
		for _, name := range z.All() {
			if normal, err := policy.NormalizeHost(name); err != nil || normal != name {
				t.Errorf("%q got a stand-in", name)
			}
		}
	})
}

func TestSearchDomainsGetIntoNoProposal(t *testing.T) {
	pod := ReadSearch(strings.NewReader("search shop.svc.cluster.local svc.cluster.local Cluster.Local.\noptions ndots:5\n"))
	for name, want := range map[string]bool{
		"api.example.com.shop.svc.cluster.local": true, "api.example.com.cluster.local": true, "db.shop.svc.cluster.local.svc.cluster.local": true,
		"api.example.com": false, "db.shop.svc.cluster.local": false,
	} {
		if pod.IsGuess(name) != want || ReadSearch(strings.NewReader("search cluster.local")).IsGuess(name) {
			t.Errorf("%s: want %v", name, want)
		}
	}
}
