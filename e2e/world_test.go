package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

// The lab's addresses. The daemons are told that the documentation ranges are public.
const (
	hostIP      = "198.51.100.1"
	publicIP    = "198.51.100.20"
	secondIP    = "198.51.100.21"
	refusingIP  = "198.51.100.22" // nothing listens
	resolverIP  = "198.51.100.53"
	vpnResolver = "198.51.100.54" // answers every name with secondIP
	publicIPv6  = "2001:db8:5::20"
	privateIP   = "10.42.0.20"
	privateIP2  = "10.42.0.21"

	publicRanges = "198.51.100.0/24,2001:db8:5::/64"

	echoPort     = 7777
	greetingPort = 2525
)

// A world is the network beyond the host. It notes all that reaches it.
type world struct {
	namespace netns.NsHandle
	authority *authority

	mu      sync.Mutex
	events  []string
	records map[string][]string
	routes  map[string]http.HandlerFunc
	ttl     uint32
}

var quietLog = log.New(io.Discard, "", 0)

var worldIPs = []string{publicIP, secondIP, publicIPv6, privateIP, privateIP2}

func newWorld() *world {
	w := &world{authority: newAuthority()}
	w.reset()
	onOwnThread(func() { w.namespace = must(netns.New()) })
	check(netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "host0"}, PeerName: "world0", PeerNamespace: netlink.NsFd(w.namespace)}))
	bringUp("host0", hostIP, "10.42.0.1", "2001:db8:5::1")
	w.inside(func() {
		bringUp("lo")
		bringUp("world0", append([]string{refusingIP, resolverIP, vpnResolver}, worldIPs...)...)
		for _, ip := range worldIPs {
			w.serveAt(ip)
		}
		for _, ip := range []string{resolverIP, vpnResolver} {
			go (&dns.Server{PacketConn: must(net.ListenPacket("udp", ip+":53")), Handler: w}).ActivateAndServe() //nolint:errcheck // for good
		}
	})
	return w
}

func bringUp(device string, ips ...string) {
	const noDuplicateCheck = 2
	link := must(netlink.LinkByName(device))
	for _, ip := range ips {
		address := must(netlink.ParseAddr(ip + map[bool]string{false: "/24", true: "/64"}[strings.Contains(ip, ":")]))
		address.Flags = noDuplicateCheck
		check(netlink.AddrAdd(link, address))
	}
	check(netlink.LinkSetUp(link))
}

// onOwnThread never unlocks, so the thread ends with whatever namespace it was moved to.
func onOwnThread(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		work()
	}()
	<-done
}

func init() { runtime.LockOSThread() } // the main thread cannot end, so it must not be moved

// inside makes sockets in the world.
func (w *world) inside(work func()) {
	onOwnThread(func() {
		check(netns.Set(w.namespace))
		work()
	})
}

func (w *world) serveAt(ip string) {
	at := func(port int) string { return net.JoinHostPort(ip, fmt.Sprint(port)) }
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	web := &http.Server{Handler: w, Protocols: &protocols, ErrorLog: quietLog, TLSConfig: &tls.Config{
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			w.note("hello %s", hello.ServerName)
			return w.authority.certify(hello.ServerName), nil
		},
	}}
	go web.Serve(must(net.Listen("tcp", at(80))))             //nolint:errcheck // for good
	go web.ServeTLS(must(net.Listen("tcp", at(443))), "", "") //nolint:errcheck // for good
	for port, greeting := range map[int]string{echoPort: "", 5432: "", greetingPort: "220 ready\n"} {
		go serveEach(must(net.Listen("tcp", at(port))), func(conn net.Conn) {
			w.note("tcp %s", at(port))
			_, _ = io.WriteString(conn, greeting)
			_, _ = io.Copy(conn, struct{ io.Reader }{conn})
		})
	}
	datagrams := must(net.ListenPacket("udp", at(echoPort)))
	go func() {
		for buffer := make([]byte, 1500); ; w.note("udp %s", at(echoPort)) {
			if _, _, err := datagrams.ReadFrom(buffer); err != nil {
				return
			}
		}
	}()
}

func serveEach(listener net.Listener, serve func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

func (w *world) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	w.note("%s %s%s", request.Method, request.Host, request.RequestURI)
	w.mu.Lock()
	routes := maps.Clone(w.routes)
	w.mu.Unlock()
	for prefix, handler := range routes {
		if strings.HasPrefix(request.URL.Path, prefix) {
			handler(response, request)
			return
		}
	}
	_, _ = io.Copy(io.Discard, request.Body)
	_, _ = io.WriteString(response, "ok")
}

// ServeDNS puts names under .internal at privateIP and others at publicIP, unless a test has said otherwise.
func (w *world) ServeDNS(client dns.ResponseWriter, query *dns.Msg) {
	question := query.Question[0]
	name, reply := strings.TrimSuffix(question.Name, "."), new(dns.Msg).SetReply(query)
	w.note("query %s %s", name, dns.TypeToString[question.Qtype])
	w.mu.Lock()
	ips, isSet := w.records[name]
	ttl := w.ttl
	w.mu.Unlock()
	switch {
	case strings.HasPrefix(client.LocalAddr().String(), vpnResolver):
		ips = []string{secondIP}
	case isSet && len(ips) == 0:
		reply.Rcode = dns.RcodeNameError
	case !isSet && strings.HasSuffix(name, ".internal"):
		ips = []string{privateIP}
	case !isSet:
		ips = []string{publicIP}
	}
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: ttl}
	for _, text := range ips {
		switch ip := netip.MustParseAddr(text); {
		case ip.Is4() && question.Qtype == dns.TypeA:
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: ip.AsSlice()})
		case ip.Is6() && question.Qtype == dns.TypeAAAA:
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: ip.AsSlice()})
		case question.Qtype == dns.TypeTXT:
			reply.Answer = append(reply.Answer, &dns.TXT{Hdr: header, Txt: []string{"from the world"}})
		}
	}
	reply.RecursionAvailable = true
	_ = client.WriteMsg(reply)
}

func (w *world) reset() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ttl = 0
	w.events, w.records, w.routes = nil, map[string][]string{}, map[string]http.HandlerFunc{}
}

// answerFor gives later answers a life. Without one, nothing is cached and every connection takes the relay.
func (w *world) answerFor(seconds uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ttl = seconds
}

// forget drops the events so far.
func (w *world) forget() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = nil
}

// point gives a name addresses. With none it does not exist.
func (w *world) point(name string, ips ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records[name] = ips
}

func (w *world) route(pathPrefix string, handler http.HandlerFunc) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.routes[pathPrefix] = handler
}

func (w *world) note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.events) < 100_000 {
		w.events = append(w.events, fmt.Sprintf(format, args...))
	}
}

// saw returns the events that hold a text.
func (w *world) saw(part string) []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.events), func(event string) bool { return !strings.Contains(event, part) })
}

// trustFile is the bundle that the lab's clients and daemons go by.
func trustFile() string { return scratch + "/authority.pem" }

func writeTrustFile(pem []byte) { check(os.WriteFile(trustFile(), pem, 0o644)) }
