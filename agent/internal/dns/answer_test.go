package dns

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/internal/leaktest"
	"github.com/openshell/openshell/policy"
)

func TestMain(m *testing.M) { leaktest.Main(m) }

// given is the one name that a rule has.
const given = "given.example.com."

// A fixture is a resolver with a zone of its own.
type fixture struct {
	Resolver
	dropped atomic.Int32
}

func newFixture() *fixture {
	f := &fixture{}
	f.Resolver = Resolver{
		Zone:      NewZone(policy.DefaultStandIns(), nil, func() {}),
		RuleGives: func(name string) bool { return name+"." == given },
		OnlyIPv6:  func() bool { return false },
		Forward:   hostsServer,
		OverLimit: func() { f.dropped.Add(1) },
	}
	return f
}

// hostsServer gives records of several types, whichever was asked for.
func hostsServer(_ context.Context, name string, kind uint16) (*dns.Msg, error) {
	switch kind {
	case dns.TypeNS:
		return nil, errors.New("no server answers")
	case dns.TypeCAA:
		return &dns.Msg{MsgHdr: dns.MsgHdr{Rcode: dns.RcodeNameError}}, nil
	}
	texts := []string{"CNAME alias.", "A 192.0.2.1", "MX 10 mail.", "SRV 0 0 389 ldap."}
	for range 4 { // more than a datagram takes
		texts = append(texts, "TXT "+strings.Repeat("x", 200))
	}
	reply := &dns.Msg{}
	for _, text := range texts {
		record, err := dns.NewRR(name + ". " + text)
		if err != nil {
			return nil, err
		}
		reply.Answer = append(reply.Answer, record)
	}
	return reply, nil
}

func question(name string, kind uint16) *dns.Msg { return new(dns.Msg).SetQuestion(name, kind) }

func pack(message *dns.Msg) []byte {
	wire, err := message.Pack()
	if err != nil {
		panic(err)
	}
	return wire
}

// ask returns the reply's code and its records.
func (f *fixture) ask(wire []byte) string { return f.askIn(nil, wire) }

func (f *fixture) askIn(runtime Runtime, wire []byte) string {
	reply, forward := f.answer(wire, nil, runtime)
	if reply == nil {
		return "no reply"
	}
	if forward != nil {
		forward(context.Background())
	}
	got := dns.RcodeToString[reply.Rcode]
	for _, record := range reply.Answer {
		got += " " + strings.TrimPrefix(record.String(), record.Header().String())
	}
	return got
}

func TestAnswers(t *testing.T) {
	f := newFixture()
	f.Search = Search{Domains: []string{".cluster.local"}, Dots: 5}
	synthetic := f.Zone.Assign("a.example.com", false).String()
	reverse, _ := dns.ReverseAddr(synthetic)
	for _, c := range []struct {
		name string
		kind uint16
		want string
	}{
		{"A.Example.com.", dns.TypeA, "NOERROR " + synthetic},
		{"a.example.com.", dns.TypeAAAA, "NOERROR"},
		{"app.localhost.", dns.TypeA, "NOERROR 127.0.0.1"},
		{"host.openshell.internal.", dns.TypeAAAA, "NOERROR ::1"},
		{reverse, dns.TypePTR, "NOERROR a.example.com."},
		{"1.0.0.10.in-addr.arpa.", dns.TypePTR, "NXDOMAIN"},
		{"*.example.com.", dns.TypeA, "NXDOMAIN"},
		{"a.example.com.cluster.local.", dns.TypeA, "NXDOMAIN"},
		{"a.example.com.", dns.TypeMX, "NOERROR"},
		{given, dns.TypeMX, "NOERROR alias. 10 mail."},
		{"_ldap._tcp." + given, dns.TypeSRV, "NOERROR alias. 0 0 389 ldap."},
		{given, dns.TypeNS, "SERVFAIL"},
		{given, dns.TypeCAA, "NXDOMAIN"},
		{"data." + given, dns.TypeTXT, "NOERROR"},
		{"_data.more." + given, dns.TypeTXT, "NOERROR"},
		{given, dns.TypeHTTPS, "NOERROR"},
		{given, dns.TypeANY, "NOERROR"},
	} {
		got := f.ask(pack(question(c.name, c.kind)))
		if got != c.want {
			t.Errorf("%s %s: got %s, want %s", c.name, dns.TypeToString[c.kind], got, c.want)
		}
	}
}

func TestAHostWithOnlyIPv6GivesSyntheticAddressesOfThatFamily(t *testing.T) {
	f := newFixture()
	f.OnlyIPv6 = func() bool { return true }
	got := f.ask(pack(question("a.example.com.", dns.TypeAAAA)))
	address := strings.TrimPrefix(got, "NOERROR ")
	if !strings.HasPrefix(address, "fd6f:7065:6e73::") || f.Zone.HostBehind(address) != "a.example.com" {
		t.Errorf("got %s, which stands for %s", got, f.Zone.HostBehind(address))
	}
}

func TestOnlyAPlainQueryIsAnswered(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*dns.Msg)
		want   string
	}{
		"a response":    {func(m *dns.Msg) { m.Response = true }, "no reply"},
		"an update":     {func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate }, "REFUSED"},
		"another class": {func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS }, "REFUSED"},
		"no question":   {func(m *dns.Msg) { m.Question = nil }, "REFUSED"},
		"two questions": {func(m *dns.Msg) { m.Question = append(m.Question, m.Question[0]) }, "REFUSED"},
	} {
		query := question(given, dns.TypeMX)
		c.change(query)
		got := newFixture().ask(pack(query))
		if got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	for _, name := range []string{"a.example.com.", given, `a\.b\000.`, "_a._b." + given, "4.3.2.1.in-addr.arpa.", "."} {
		for _, kind := range []uint16{dns.TypeA, dns.TypeTXT, dns.TypePTR} {
			f.Add(pack(question(name, kind)))
		}
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		resolver := newFixture()
		reply, forward := resolver.answer(wire, nil, nil)
		if forward != nil && !strings.HasSuffix(strings.ToLower(reply.Question[0].Name), given) {
			t.Errorf("%q would be forwarded", reply.Question[0].Name)
		}
		for _, name := range resolver.Zone.All() {
			normal, err := policy.NormalizeHost(name)
			if err != nil || normal != name {
				t.Errorf("%q got a synthetic address", name)
			}
		}
	})
}
