package e2e

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

const (
	loadConnections = 1000
	bulkBytes       = 1 << 30
	burstBytes      = 256 << 10
	askForBurst     = 0xfd
	askForEcho      = 0xfe
	askForBulk      = 0xff
)

// runLoad is the measuring side of the benchmarks. It prints its figures.
func runLoad(kind, target string, more []string) {
	switch kind {
	case "stream":
		timeStreams(dialer(target, more[0]))
	case "requests":
		timeRequests(target, requestMakers[more[0]])
	case "reverse":
		serveReverseProxy(target, more[0], more[1])
	case "tunnels":
		holdTunnels(dialer(target, "env"), must(strconv.Atoi(more[0])), more[1] == "download")
	case "denials":
		to := &unix.SockaddrInet4{Addr: netip.MustParseAddr(target).As4(), Port: echoPort}
		for range must(strconv.Atoi(more[0])) {
			fd := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
			if err := unix.Connect(fd, to); !errors.Is(err, unix.EPERM) {
				panic(err)
			}
			unix.Close(fd)
		}
	case "names":
		tryNames(target, must(strconv.Atoi(more[0])))
	}
}

// dialer takes the address of a proxy, "env" for the sandbox's, or "none".
func dialer(target, proxy string) func() net.Conn {
	switch proxy {
	case "none":
		address := must(net.ResolveTCPAddr("tcp4", target)).String()
		return func() net.Conn { return must(net.Dial("tcp", address)) }
	case "env":
		proxy = must(url.Parse(os.Getenv("HTTPS_PROXY"))).Host
	}
	return func() net.Conn {
		conn, err := net.Dial("tcp", proxy)
		for tries := 0; errors.Is(err, unix.ENOBUFS) && tries < 1000; tries++ { // the run is at its limit of new connections
			time.Sleep(5 * time.Millisecond)
			conn, err = net.Dial("tcp", proxy)
		}
		check(err)
		fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", target)
		if answer := must(http.ReadResponse(bufio.NewReaderSize(conn, 256), &http.Request{Method: http.MethodConnect})); answer.StatusCode != http.StatusOK { //nolint:bodyclose // it is the tunnel
			panic(answer.Status)
		}
		return conn
	}
}

func echoOver(conn net.Conn) net.Conn {
	must(conn.Write([]byte{askForEcho}))
	must(conn.Read(make([]byte, 1)))
	return conn
}

// timeStreams prints the median microseconds to connect and echo, and the megabytes a second of one download.
func timeStreams(dial func() net.Conn) {
	times := make([]time.Duration, loadConnections)
	for i := range times {
		start := time.Now()
		conn := echoOver(dial())
		times[i] = time.Since(start)
		conn.Close()
	}
	slices.Sort(times)
	conn, buffer, start := dial(), make([]byte, 256<<10), time.Now()
	must(conn.Write([]byte{askForBulk}))
	for left := bulkBytes; left > 0; {
		left -= must(conn.Read(buffer))
	}
	fmt.Println(times[len(times)/2].Seconds()*1e6, bulkBytes/1e6/time.Since(start).Seconds())
}

func serveStreams(conn net.Conn) {
	asked := make([]byte, 1)
	for _, err := conn.Read(asked); err == nil; _, err = conn.Read(asked) {
		switch asked[0] {
		case askForEcho:
			_, _ = conn.Write(asked)
		case askForBurst:
			_, _ = conn.Write(make([]byte, burstBytes))
		default:
			for block, left := make([]byte, 1<<20), bulkBytes; left > 0; left -= len(block) {
				_, _ = conn.Write(block)
			}
		}
	}
}

// timeRequests prints how many GETs a second eight kept-alive TLS connections to an address make.
// benchDocument is about what gh sends to list issues.
const benchDocument = `query IssueList($owner: String!, $repo: String!, $limit: Int, $after: String, $states: [IssueState!] = OPEN) {` +
	` repository(owner: $owner, name: $repo) { hasIssuesEnabled issues(first: $limit, after: $after, orderBy: {field: CREATED_AT, direction: DESC}, states: $states) {` +
	` totalCount nodes { ...issue } pageInfo { hasNextPage endCursor } } } } fragment issue on Issue { number title url state updatedAt labels(first: 100) { nodes { id name color } } }`

const benchSite = "https://bench.example.com:8443"

// postTo sends the same document each time, with other variables.
func postTo(path string) func(*http.Client, int64) (*http.Response, error) {
	return func(web *http.Client, n int64) (*http.Response, error) {
		body := fmt.Sprintf(`{"query": "%s", "variables": {"owner": "acme", "repo": "app", "limit": 30, "after": "%d"}}`, benchDocument, n)
		return web.Post(benchSite+path, "application/json", strings.NewReader(body))
	}
}

var requestMakers = map[string]func(web *http.Client, n int64) (*http.Response, error){
	"repeated": func(web *http.Client, n int64) (*http.Response, error) {
		return web.Get(fmt.Sprint(benchSite, "/items/", n%100))
	},
	"distinct": func(web *http.Client, n int64) (*http.Response, error) {
		return web.Get(fmt.Sprint(benchSite, "/items/", n))
	},
	"bearer": func(web *http.Client, n int64) (*http.Response, error) {
		request := must(http.NewRequest(http.MethodGet, fmt.Sprint(benchSite, "/items/", n%100), nil))
		request.Header.Set("Authorization", "Bearer "+os.Getenv("SHOP_TOKEN"))
		return web.Do(request)
	},
	"rest":    postTo("/items/1"),
	"graphql": postTo("/graphql"),
}

func timeRequests(address string, send func(*http.Client, int64) (*http.Response, error)) {
	const length = 2 * time.Second
	var done atomic.Int64
	var clients sync.WaitGroup
	start := time.Now()
	for range 8 {
		web := &http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", address) }}}
		clients.Go(func() {
			for time.Since(start) < length {
				answer, err := send(web, done.Add(1))
				check(err)
				must(io.Copy(io.Discard, answer.Body))
				if answer.StatusCode != http.StatusOK || answer.Body.Close() != nil {
					panic(answer.Status)
				}
			}
		})
	}
	clients.Wait()
	fmt.Println(float64(done.Load()) / time.Since(start).Seconds())
}

func serveReverseProxy(address, certificateFile, keyFile string) {
	server := &http.Server{Addr: address, Handler: &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "https", Host: publicIP + ":8443"}) },
		Transport: &http.Transport{MaxIdleConnsPerHost: 64, TLSClientConfig: &tls.Config{ServerName: "bench.example.com"}, DisableCompression: true},
	}}
	check(server.ListenAndServeTLS(certificateFile, keyFile))
}

func holdTunnels(dial func() net.Conn, count int, download bool) {
	held := make([]net.Conn, count)
	for i := range held {
		held[i] = echoOver(dial())
		if download {
			must(held[i].Write([]byte{askForBurst}))
			must(io.CopyN(io.Discard, held[i], burstBytes))
		}
	}
	fmt.Println("held")
	_, _ = io.Copy(io.Discard, os.Stdin)
	for _, conn := range held {
		conn.Close()
	}
}

// tryNames looks up different names, and connects to each. It waits when the run is at its limit of queries.
func tryNames(domain string, count int) {
	resolver := must(dns.Dial("udp", "127.0.0.53:53"))
	for i := range count {
		query := new(dns.Msg).SetQuestion(fmt.Sprintf("n%d.%s.", i, strings.Trim(domain, ".")), dns.TypeA)
		for tries := 0; resolver.WriteMsg(query) != nil && tries < 1000; tries++ {
			time.Sleep(5 * time.Millisecond)
		}
		check(resolver.SetReadDeadline(time.Now().Add(time.Minute)))
		fd := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
		if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte(must(resolver.ReadMsg()).Answer[0].(*dns.A).A.To4()), Port: echoPort}); !errors.Is(err, unix.EPERM) {
			panic(err)
		}
		unix.Close(fd)
	}
}
