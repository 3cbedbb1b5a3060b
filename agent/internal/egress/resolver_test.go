package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
)

func must[T comparable](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A nameServer answers from a list of records, and follows a CNAME as a recursive one does.
type nameServer struct {
	records []string
	// rcode is its answer to everything, unless it is zero.
	rcode int

	mu sync.Mutex
	// asked has the network and the name of each query for IPv4.
	asked []string
}

func (s *nameServer) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	name, kind, network := query.Question[0].Name, query.Question[0].Qtype, w.LocalAddr().Network()
	if kind == dns.TypeA {
		s.mu.Lock()
		s.asked = append(s.asked, network+" "+name)
		s.mu.Unlock()
	}
	reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
	for _, text := range s.records {
		record := must(dns.NewRR(text))
		if record.Header().Name != name {
			continue
		}
		reply.Rcode = dns.RcodeSuccess
		alias, isAlias := record.(*dns.CNAME)
		if isAlias {
			name = alias.Target
		}
		if isAlias || record.Header().Rrtype == kind {
			reply.Answer = append(reply.Answer, record)
		}
	}
	if s.rcode != 0 {
		reply.Rcode = s.rcode
	}
	if network == "udp" {
		reply.Truncate(int(query.IsEdns0().UDPSize()))
	}
	_ = w.WriteMsg(reply)
}

func (s *nameServer) wantAsked(t *testing.T, want ...string) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(s.asked, want) {
		t.Errorf("the server was asked %q, want %q", s.asked, want)
	}
	s.asked = nil
}

// serve starts servers on 127.0.0.1 and the next addresses. They share a port, as those in a resolv.conf do.
func serve(t *testing.T, servers ...*nameServer) resolverConfig {
	var err error
	for range 10 { // a port that is free for one socket may be taken for another
		config := parseConfig(nil)
		config.Servers, config.Port = nil, "0"
		for _, server := range servers {
			err = addServer(t, config, server)
			if err != nil {
				break
			}
		}
		if err == nil {
			return config
		}
	}
	t.Fatal(err)
	return resolverConfig{}
}

func addServer(t *testing.T, config resolverConfig, handler dns.Handler) error {
	ip := fmt.Sprint("127.0.0.", len(config.Servers)+1)
	listener, err := net.Listen("tcp", net.JoinHostPort(ip, config.Port))
	if err != nil {
		return err
	}
	socket, err := net.ListenPacket("udp", listener.Addr().String())
	if err != nil {
		listener.Close()
		return err
	}
	config.Servers = append(config.Servers, ip)
	_, config.Port, _ = net.SplitHostPort(listener.Addr().String())
	for _, server := range []*dns.Server{{Listener: listener}, {PacketConn: socket}} {
		started := make(chan struct{})
		server.Handler, server.NotifyStartedFunc = handler, func() { close(started) }
		go func() { _ = server.ActivateAndServe() }()
		<-started
		t.Cleanup(func() { _ = server.Shutdown() })
	}
	return nil
}

func TestAnAnswerLastsAsLongAsItsShortestRecord(t *testing.T) {
	config := serve(t, &nameServer{records: []string{
		"both.test. 7 AAAA 2001:db8::1", "both.test. 20 A 192.0.2.1", "both.test. 20 AAAA ::ffff:192.0.2.1",
		"alias.test. 3 CNAME long.test.", "long.test. 3600 A 192.0.2.2", "never.test. 0 A 192.0.2.3",
	}})
	for host, want := range map[string]struct {
		ips string
		ttl time.Duration
	}{
		"both.test":  {"[192.0.2.1 2001:db8::1]", 7 * time.Second},
		"alias.test": {"[192.0.2.2]", 3 * time.Second},
		"long.test":  {"[192.0.2.2]", maxTTL},
		"never.test": {"[192.0.2.3]", 0},
	} {
		before := time.Now()
		answer, err := resolveBy(t.Context(), config, host)
		asked := answer.Until.Add(-want.ttl)
		if err != nil || fmt.Sprint(answer.IPs) != want.ips || asked.Before(before) || asked.After(time.Now()) {
			t.Errorf("%s: got %v for %s and %v, want %v", host, answer.IPs, answer.Until.Sub(before), err, want)
		}
	}
}

func TestSearchDomainsAreTriedInTheCLibrarysOrder(t *testing.T) {
	server := &nameServer{records: []string{"db.one.test. TXT empty", "db.two.test. A 192.0.2.1", "a.b. A 192.0.2.2"}}
	config := serve(t, server)
	config.Search = []string{"one.test", "two.test"}
	for host, want := range map[string]struct {
		ips   string
		asked []string
	}{
		"db":   {"[192.0.2.1]", []string{"udp db.one.test.", "udp db.two.test."}},
		"a.b":  {"[192.0.2.2]", []string{"udp a.b."}},
		"none": {"[]", []string{"udp none.one.test.", "udp none.two.test.", "udp none."}},
	} {
		answer, err := resolveBy(t.Context(), config, host)
		if fmt.Sprint(answer.IPs) != want.ips || (err != nil) != (want.ips == "[]") {
			t.Errorf("%s: got %v and %v, want %s", host, answer.IPs, err, want.ips)
		}
		server.wantAsked(t, want.asked...)
	}
}

func TestATruncatedAnswerIsFetchedAgainOverTCP(t *testing.T) {
	server := &nameServer{}
	for i := range 100 {
		server.records = append(server.records, fmt.Sprint("many.test. A 192.0.2.", i))
	}
	answer, err := resolveBy(t.Context(), serve(t, server), "many.test")
	if err != nil || len(answer.IPs) != maxAddresses {
		t.Errorf("got %d addresses and %v", len(answer.IPs), err)
	}
	server.wantAsked(t, "udp many.test.", "tcp many.test.")
}

func TestWithUseVCNoDatagramIsSent(t *testing.T) {
	for file, network := range map[string]string{"options edns0 use-vc\r\n": "tcp", "# options use-vc\n": "udp"} {
		server := &nameServer{records: []string{"a.test. A 192.0.2.1"}}
		config := serve(t, server)
		config.onlyTCP = parseConfig([]byte(file)).onlyTCP
		if _, err := resolveBy(t.Context(), config, "a.test"); err != nil {
			t.Error(err)
		}
		server.wantAsked(t, network+" a.test.")
	}
}

func TestTheNextServerIsAskedOnlyIfTheFirstFails(t *testing.T) {
	for rcode, want := range map[int]bool{dns.RcodeServerFailure: true, dns.RcodeRefused: true, dns.RcodeNameError: false} {
		first, second := &nameServer{rcode: rcode}, &nameServer{records: []string{"a.test. A 192.0.2.1"}}
		answer, err := resolveBy(t.Context(), serve(t, first, second), "a.test")
		if (err == nil) != want {
			t.Errorf("after %s: got %v and %v", dns.RcodeToString[rcode], answer.IPs, err)
		}
		first.wantAsked(t, "udp a.test.")
	}
}

func TestFailingServersAreAskedAsOftenAsConfigured(t *testing.T) {
	server := &nameServer{rcode: dns.RcodeServerFailure}
	_, err := resolveBy(t.Context(), serve(t, server), "a.test")
	if err == nil || !strings.Contains(err.Error(), "a.test does not resolve") {
		t.Errorf("got %v", err)
	}
	server.wantAsked(t, "udp a.test.", "udp a.test.")
}

func TestATimeoutIsNotTakenForAnUnknownName(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	_, err := resolveBy(ctx, serve(t, &nameServer{}), "a.test")
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
