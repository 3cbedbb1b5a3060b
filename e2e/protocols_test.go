package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"strings"
	"testing"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

func TestGRPCThroughAnInspectedEndpoint(t *testing.T) {
	l := newLab(t)
	outside.point("api.example.com", refusingIP)
	withTrailer := grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		check(grpc.SetTrailer(ctx, metadata.Pairs("own", "trailer")))
		return handle(ctx, request)
	})
	l.setRules(allow(enforcing+"rules: [{allow: {method: POST, path: '/grpc.health.v1.Health/{Check,Watch}'}}]", "/**"))
	for port, options := range map[string][]grpc.ServerOption{":80": nil, ":443": {grpc.Creds(credentials.NewServerTLSFromCert(outside.authority.certify("api.example.com")))}} {
		var listener net.Listener
		outside.inside(func() { listener = must(net.Listen("tcp", refusingIP+port)) })
		server := grpc.NewServer(append(options, withTrailer)...)
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
		go server.Serve(listener) //nolint:errcheck // until Stop
		t.Cleanup(server.Stop)
		for _, flag := range []string{"--transparent", "--quiet"} {
			l.run(flag, "--", l.goClient(), "grpc", "api.example.com"+port).prints("SERVING [trailer]\nSERVING\n", "code = NotFound desc = unknown service\n", "code = PermissionDenied")
		}
	}
}

func TestStreamsThroughAnInspectedEndpoint(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-write", "/**"))
	next, left := make(chan string), make(chan struct{}, len(ways))
	outside.route("/events", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for {
			select {
			case event := <-next:
				fmt.Fprintf(w, "data: %s over %s\n", event, r.Proto)
				check(http.NewResponseController(w).Flush())
			case <-r.Context().Done():
				left <- struct{}{}
				return
			}
		}
	})
	p := l.probe()
	for flags, version := range map[string]string{"https://": "2.0", "--http1.1 https://": "1.1", "http://": "1.1"} {
		p.gets("c = subprocess.Popen('curl -sN "+flags+"api.example.com/events'.split(), stdout=-1, text=True)", "ok")
		for _, event := range []string{"one", "two"} {
			next <- event
			p.gets("c.stdout.readline().strip()", "data: "+event+" over HTTP/"+version)
		}
		p.gets("c.kill()", "ok")
		l.eventually("the server to hear that the client has left", func() bool { return len(left) == 1 })
		<-left
	}

	outside.route("/socket", websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }).ServeHTTP)
	l.run(l.goClient(), "websocket", "wss://api.example.com/socket").gives("onetwo")
	l.run(l.goClient(), "websocket", "ws://api.example.com/socket").gives("onetwo")

	outside.route("/full", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusRequestEntityTooLarge) })
	for _, way := range ways[1:4] {
		expecting := []string{"-H", "Expect: 100-continue", "--expect100-timeout", "600", "-d", "12345", "-w", " %{http_code} %{size_upload}"}
		l.ask(way, "/room", expecting...).gives("ok 200 5")
		l.ask(way, "/full", expecting...).gives(" 413 0")
	}

	outside.route("/trailer", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s %s", must(io.ReadAll(r.Body)), r.Trailer.Get("Sum"))
	})
	p.hears(`say(tcp('api.example.com', 80), b'PUT /trailer HTTP/1.1\r\nHost: api.example.com\r\nTrailer: Sum\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nSum: 7\r\n\r\n')`, "x 7")
}

func TestGitThroughAnInspectedEndpoint(t *testing.T) {
	l := newLab(t)
	const commit = "git -c user.name=A -c user.email=a@example.com commit -qm"
	l.exec(bash, "-ec", "git init -q --bare -b main repo.git; git -C repo.git config http.receivepack true; git init -q -b main seed; cd seed; "+commit+" first --allow-empty; git push -q ../repo.git main").succeeds()
	backend := &cgi.Handler{Path: "/usr/bin/git", Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + l.directory, "GIT_HTTP_EXPORT_ALL=1"}}
	outside.route("/repo.git", func(w http.ResponseWriter, r *http.Request) {
		if r.ProtoMajor != 1 {
			t.Errorf("git spoke %s, in which a push may hang", r.Proto)
		}
		r.TransferEncoding = nil // git reads to the end, but net/http/cgi refuses such a body
		if r.ContentLength < 0 {
			body := string(must(io.ReadAll(r.Body)))
			r.Body, r.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
		}
		backend.ServeHTTP(w, r)
	})
	l.setRules(allow(enforcing+"rules: [{allow: {method: GET, path: /*/info/refs}}, {allow: {method: POST, path: /*/git-upload-pack}}]", "/usr/bin/git"))
	l = l.with("SSL_CERT_FILE=", "CURL_CA_BUNDLE=")
	l.shell("git clone -q https://api.example.com/repo.git copy && cd copy && head -c 5M /dev/urandom >big && git add big && " + commit + " second").succeeds()
	l.run("git", "-C", "copy", "push").fails().says("denied POST api.example.com:443/repo.git/git-receive-pack")
	l.approve(l.proposal())
	l.run("git", "-C", "copy", "push").succeeds()
	l.exec("/usr/bin/git", "-C", "repo.git", "log", "--oneline").prints("second")
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestAGibibytePassesEachWayInConstantMemory(t *testing.T) {
	const size, allowanceKiB = 1 << 30, 48 << 10
	l := newBareLab(t)
	l.call("up", "--detach").succeeds() // without the race detector, which has a memory of its own
	l.setRules(allow(enforcing+"access: full", curl))
	outside.route("/down", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.CopyN(w, zeros{}, size) })
	outside.route("/up", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, must(io.Copy(io.Discard, r.Body))) })
	l.ask(ways[0], "/").gives("ok")
	before := l.daemonKiB("VmHWM")
	l.ask(ways[0], "/down", "-o", "/dev/null", "-w", "%{size_download}").gives(fmt.Sprint(size))
	l.shell(fmt.Sprintf("head -c %d /dev/zero | curl -sS --http1.1 -T - https://api.example.com/up", size)).gives(fmt.Sprint(size))
	l.expect(l.daemonKiB("VmHWM")-before < allowanceKiB, "the daemon's peak grew from %.0f to %.0f KiB", before, l.daemonKiB("VmHWM"))
	t.Logf("the daemon's peak grew from %.0f to %.0f KiB", before, l.daemonKiB("VmHWM"))
}
