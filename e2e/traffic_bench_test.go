package e2e

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	interleavedRounds = 31 // one round can be a fifth off
	streamTarget      = "bench.example.com:7001"
)

// inTurn runs each command once in every round, and returns the median of each figure that it prints.
func (l *lab) inTurn(commands map[string][]string) map[string][]float64 {
	samples := map[string][][]float64{}
	for range interleavedRounds {
		for _, name := range slices.Sorted(maps.Keys(commands)) {
			for i, figure := range strings.Fields(l.exec(commands[name][0], commands[name][1:]...).succeeds().stdout) {
				if i == len(samples[name]) {
					samples[name] = append(samples[name], nil)
				}
				samples[name][i] = append(samples[name][i], must(strconv.ParseFloat(figure, 64)))
			}
		}
	}
	medians := map[string][]float64{}
	for _, name := range slices.Sorted(maps.Keys(samples)) {
		for _, figures := range samples[name] {
			medians[name] = append(medians[name], median(figures))
		}
		l.Logf("%s: %.0f", name, medians[name])
	}
	return medians
}

func median(figures []float64) float64 { return slices.Sorted(slices.Values(figures))[len(figures)/2] }

func (l *lab) listenInWorld(port string) (listener net.Listener) {
	outside.inside(func() { listener = must(net.Listen("tcp", publicIP+port)) })
	l.Cleanup(func() { listener.Close() })
	return listener
}

func (l *lab) sandboxed(flag string, command ...string) []string {
	return append([]string{program}, l.runArgs(append([]string{flag, "--"}, command...)...)...)
}

// serveAt starts a server, and waits for its port.
func (l *lab) serveAt(address string, command ...string) {
	l.background(l.command(l.Context(), command[0], command[1:]...))
	l.eventually(command[0], func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
}

func newStreamLab(b *testing.B) (l *lab, load string) {
	l = newBareLab(b).up()
	// Or a fast machine leaves every port of the lab's namespace in TIME_WAIT.
	check(os.WriteFile("/proc/sys/net/ipv4/tcp_tw_reuse", []byte("1"), 0))
	outside.answerFor(300)
	load = l.goClient()
	l.setRules(allow("host: bench.example.com, port: 7001", load))
	go serveEach(l.listenInWorld(":7001"), serveStreams)
	b.ReportMetric(0, "ns/op")
	return l, load
}

func BenchmarkCaptured(b *testing.B) {
	l, load := newStreamLab(b)
	got := l.inTurn(map[string][]string{"no sandbox": {load, "stream", streamTarget, "none"}, "openshell": l.sandboxed("--transparent", load, "stream", streamTarget, "none")})
	b.ReportMetric(got["openshell"][0]/got["no sandbox"][0], "echo/bare")
	b.ReportMetric(got["openshell"][1]/got["no sandbox"][1], "bulk/bare")
}

func BenchmarkProxied(b *testing.B) {
	l, load := newStreamLab(b)
	peers := map[string][]string{
		"127.0.0.1:3129": {"/usr/sbin/squid", "-N", "-f", l.file("squid.conf",
			"http_port 127.0.0.1:3129\nhttp_access allow all\ncache deny all\naccess_log none\ncache_log /dev/null\npid_filename none\npinger_enable off\nvisible_hostname lab\ncache_effective_user nobody\n")},
		"127.0.0.1:8888": {"/usr/bin/tinyproxy", "-d", "-c", l.file("tinyproxy.conf", "Port 8888\nListen 127.0.0.1\nMaxClients 500\nLogLevel Critical\n")},
	}
	if path, err := exec.LookPath(cmp.Or(os.Getenv("SMOKESCREEN"), "smokescreen")); err == nil {
		peers["127.0.0.1:4750"] = []string{path, "--listen-ip", "127.0.0.1", "--listen-port", "4750", "--allow-range", "198.51.100.0/24"}
	}
	commands := map[string][]string{"openshell": l.sandboxed("--quiet", load, "stream", streamTarget, "env")}
	for address, command := range peers {
		l.serveAt(address, command...)
		commands[command[0]] = []string{load, "stream", publicIP + ":7001", address} // by address, because not every peer caches names
	}
	got := l.inTurn(commands)
	ours, echo, bulk := got["openshell"], 0.0, 0.0
	delete(got, "openshell")
	for _, theirs := range got {
		echo, bulk = min(cmp.Or(echo, theirs[0]), theirs[0]), max(bulk, theirs[1])
	}
	b.ReportMetric(ours[0]/echo, "echo/best-peer")
	b.ReportMetric(ours[1]/bulk, "bulk/best-peer")
}

// serveAnswer gives every request to benchSite one answer, and returns its certificate.
func (l *lab) serveAnswer(body string) *tls.Certificate {
	leaf := outside.authority.certify("bench.example.com")
	server := &http.Server{ErrorLog: quietLog, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) })}
	go server.Serve(tls.NewListener(l.listenInWorld(":8443"), &tls.Config{Certificates: []tls.Certificate{*leaf}})) //nolint:errcheck // until its listener closes
	return leaf
}

func BenchmarkGraphQL(b *testing.B) {
	l, load := newStreamLab(b)
	const site = "host: bench.example.com, port: 8443, "
	l.setRules(allow(site+"rules: [{allow: {method: POST, path: /items/*}}]", load),
		allow(site+"path: /graphql, protocol: graphql, rules: [{allow: {operation_type: query, fields: [repository]}}]", load))
	l.serveAnswer("ok")
	got := l.inTurn(map[string][]string{
		"REST":    l.sandboxed("--transparent", load, "requests", "bench.example.com:8443", "rest"),
		"GraphQL": l.sandboxed("--transparent", load, "requests", "bench.example.com:8443", "graphql"),
	})
	b.ReportMetric(got["GraphQL"][0]/got["REST"][0], "graphql/rest")
}

func BenchmarkSecret(b *testing.B) {
	l, load := newStreamLab(b)
	l = l.with("SHOP_TOKEN=" + madeUpToken)
	l.setRules(allow("host: bench.example.com, port: 8443, rules: [{allow: {method: GET, path: /items/*}}]", load))
	l.serveAnswer(strings.Repeat(`{"id": 1, "name": "an item", "url": "https://bench.example.com/items/1"}`, 25))
	with := func(flag string) []string {
		return append([]string{program}, l.runArgs(flag, "--transparent", "--", load, "requests", "bench.example.com:8443", "bearer")...)
	}
	got := l.inTurn(map[string][]string{"inspected": with("--env=SHOP_TOKEN=" + madeUpToken), "injected": with("--secret=SHOP_TOKEN@bench.example.com:8443")})
	b.ReportMetric(got["injected"][0]/got["inspected"][0], "injected/inspected")
}

func BenchmarkInspected(b *testing.B) {
	l, load := newStreamLab(b)
	l.setRules(allow("host: bench.example.com, port: 8443, protocol: rest, enforcement: enforce, rules: [{allow: {method: GET, path: /items/*}}]", load))
	leaf := l.serveAnswer("ok")
	asFile := func(kind string, der []byte) string {
		return l.file(kind, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	l.serveAt("127.0.0.1:8443", load, "reverse", "127.0.0.1:8443", asFile("CERTIFICATE", leaf.Certificate[0]), asFile("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(leaf.PrivateKey))))
	got := l.inTurn(map[string][]string{
		"ReverseProxy":     {load, "requests", "127.0.0.1:8443", "distinct"},
		"100 paths":        l.sandboxed("--transparent", load, "requests", "bench.example.com:8443", "repeated"),
		"each path is new": l.sandboxed("--transparent", load, "requests", "bench.example.com:8443", "distinct"),
	})
	b.ReportMetric(got["100 paths"][0]/got["ReverseProxy"][0], "repeated/bare")
	b.ReportMetric(got["each path is new"][0]/got["ReverseProxy"][0], "distinct/bare")
}
