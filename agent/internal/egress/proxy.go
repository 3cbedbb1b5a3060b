package egress

import (
	"bufio"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"
)

// proxyTimeout is how long the upstream proxy may take to accept, and then to answer a CONNECT.
const proxyTimeout = 2 * time.Minute

// Proxy is the upstream proxy: a company's HTTP proxy. A nil one takes nothing.
type Proxy struct {
	// URL may hold a password.
	URL    *url.URL
	choose func(*url.URL) (*url.URL, error)
}

// NewProxy returns nil without an address. exceptions is in the form of NO_PROXY. Its errors never hold a password.
func NewProxy(address, exceptions string) (*Proxy, error) {
	address = strings.TrimSpace(address)
	if address == "" {
		return nil, nil
	}
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil || parsed.Scheme != "http" || parsed.Hostname() == "" || strings.Trim(parsed.RequestURI(), "/") != "" || parsed.Fragment != "" {
		return nil, errors.New("OPENSHELL_UPSTREAM_PROXY must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with special characters percent-encoded")
	}
	parsed.Host = net.JoinHostPort(parsed.Hostname(), cmp.Or(parsed.Port(), "80"))
	return &Proxy{parsed, (&httpproxy.Config{HTTPProxy: parsed.Host, NoProxy: exceptions}).ProxyFunc()}, nil
}

// Takes is false for loopback, and if the name or one of its addresses is an exception.
func (p *Proxy) Takes(name string, port uint16, ips []netip.Addr) bool {
	isException := func(host string) bool {
		proxy, _ := p.choose(&url.URL{Scheme: "http", Host: net.JoinHostPort(host, strconv.Itoa(int(port)))}) // fails only under CGI
		return proxy == nil
	}
	return p != nil && !isException(name) && !slices.ContainsFunc(ips, func(ip netip.Addr) bool { return isException(ip.String()) })
}

// Dial connects to the proxy itself.
func (p *Proxy) Dial(ctx context.Context) (*net.TCPConn, error) {
	conn, err := (&net.Dialer{Timeout: proxyTimeout, KeepAlive: keepAlive}).DialContext(ctx, "tcp", p.URL.Host)
	if err != nil {
		return nil, errors.New("the upstream proxy is out of reach")
	}
	return conn.(*net.TCPConn), nil
}

// Authorization returns the value of Proxy-Authorization for this proxy, or "" if it needs none.
func (p *Proxy) Authorization() string {
	if p.URL.User == nil {
		return ""
	}
	password, _ := p.URL.User.Password()
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(p.URL.User.Username()+":"+password))
}

// Refused is the error for a proxy's answer.
func Refused(status int) error {
	return fmt.Errorf("the upstream proxy answered %d %s", status, http.StatusText(status))
}

// Tunnel asks the proxy for a HOST:PORT.
func (p *Proxy) Tunnel(ctx context.Context, target string) (*net.TCPConn, error) {
	const maxAnswerBytes = 64 << 10
	conn, err := p.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{"User-Agent": {"openshell"}}}
	if credentials := p.Authorization(); credentials != "" {
		request.Header.Set("Proxy-Authorization", credentials)
	}
	_ = conn.SetDeadline(time.Now().Add(proxyTimeout)) // a closed connection fails the write
	var answer *http.Response
	err = request.Write(conn)
	if err == nil {
		answer, err = http.ReadResponse(bufio.NewReader(io.LimitReader(byteByByte{conn}, maxAnswerBytes)), request) //nolint:bodyclose // its body is the tunnel
	}
	switch {
	case err != nil:
		err = errors.New("the upstream proxy gave no answer that could be read")
	case answer.StatusCode/100 != 2:
		err = Refused(answer.StatusCode)
	default:
		return conn, conn.SetDeadline(time.Time{})
	}
	conn.Close()
	return nil, err
}

// byteByByte leaves a server's greeting in the socket.
type byteByByte struct{ io.Reader }

func (r byteByByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
