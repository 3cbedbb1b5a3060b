package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestARefusalSaysWhatToDo(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: listed.example.com, port: 80", python))
	for host, reason := range map[string]string{"listed.example.com": "not this program", "other.example.com": "no rule"} {
		got := decoded[struct{ Error, Detail, Reason, Review string }](l.curl("http://" + host + "/a?secret"))
		l.expect(got.Error == "policy_denied" && strings.HasSuffix(got.Detail, "GET "+host+":80/a") && strings.Contains(got.Reason, reason) &&
			strings.HasPrefix(got.Review, "openshell rule get "+l.name), "the body is %+v", got)
	}
}

func TestEachRequestOnAProxyConnectionIsJudged(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 80", curl))
	l.curl("-o/dev/null", "-o/dev/null", "-o/dev/null", "-w", "%{http_code}:%{num_connects} ", "http://a.example.com/1", "http://a.example.com/2", "http://b.example.com/").
		gives("200:1 200:0 403:0 ")
	l.unreached("b.example.com")
}

func TestAForwardedRequestArrivesAsItWasSent(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 80", curl))
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Content-Type"] = nil
		fmt.Fprintf(w, "%s %s body=%s ", r.Host, r.RequestURI, must(io.ReadAll(r.Body)))
		_ = r.Header.Write(w)
	})
	l.curl("-i", "--path-as-is", "-d", "data", "-H", "X-Forwarded-For: me", "-H", "Content-Type:", "-U", "user:password", "http://a.example.com/a%2Fb/../c?x=1;y=%zz").
		prints("a.example.com /a%2Fb/../c?x=1;y=%zz body=data", "X-Forwarded-For: me").
		omits("Proxy-").omits("Content-Type").omits("Accept-Encoding").omits("Via")
	l.curl("-H", "Host: other.example.com", "http://a.example.com/").prints("request_authority_mismatch")
	l.unreached("other")
}

func TestAnHTTPSURLIsFetchedOverVerifiedTLS(t *testing.T) {
	l := newLab(t)
	p := l.probe()
	const fetch = `say(proxy(), b'GET https://%s.example.com/ HTTP/1.1\r\n\r\n')`
	p.hears(fmt.Sprintf(fetch, "a"), "403")
	l.proposal("a.example.com:443", "forward")
	l.setRules(allow("host: '*.example.com', port: 443", python))
	p.hears(fmt.Sprintf(fetch, "a"), "200 OK", "ok'")
	p.hears(fmt.Sprintf(fetch, "forged"), "ECONNRESET")
	p.awaitNotice("forged.example.com:443", "is allowed, but did not answer", "certificate")
	l.unreached("GET forged")
}

func TestEarlyBytesAndHalfClosesLoseNothing(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, ports: [7777, 80]", python, curl))
	p := l.probe()
	p.hears(`say(proxy(), b'CONNECT a.example.com:7777 HTTP/1.1\r\n\r\nearly bytes')`, `200 Connection Established\r\n\r\nearly bytes'`)
	p.gets(`say(tcp('a.example.com'), b'last words')`, "b'last words'")

	upload := strings.Repeat("0123456789abcdef", 1<<19)
	outside.route("/sum", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%x", sha256.Sum256(must(io.ReadAll(r.Body))))
	})
	for _, how := range [][]string{{}, {"--proxytunnel"}, {"--noproxy", "*"}, {"--noproxy", "*", "-H", "Transfer-Encoding: chunked"}, {"--noproxy", "*", "--http2-prior-knowledge"}} {
		l.curl(append(how, "--data-binary", "@"+l.file("upload", upload), "http://a.example.com/sum")...).gives(fmt.Sprintf("%x", sha256.Sum256([]byte(upload))))
	}
}

func TestWhatIsSentJustBeforeExitArrives(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 80", bash))
	l.shell(`printf 'GET /parting HTTP/1.1\r\nHost: a.example.com\r\n\r\n' >/dev/tcp/a.example.com/80`).succeeds()
	l.eventually("the request", func() bool { return len(outside.saw("/parting")) == 1 })
}

func TestTheProxyRefusesBadRequests(t *testing.T) {
	l := newLab(t)
	p := l.probe()
	for request, answer := range map[string]string{
		`b'GET / HTTP/1.1\r\nHost: a.example.com\r\n\r\n'`:                      "invalid_request_target",
		`b'GET ftp://a.example.com/ HTTP/1.1\r\nHost: a\r\n\r\n'`:               "unsupported_proxy_scheme",
		`b'CONNECT a.example.com HTTP/1.1\r\n\r\n'`:                             "invalid_request_target",
		`b'CONNECT a.example.com:99999 HTTP/1.1\r\n\r\n'`:                       "invalid_request_target",
		`b'\x16\x03\x01 nonsense\r\n\r\n'`:                                      "400",
		`b'GET http://a.example.com/ HTTP/1.1\r\nX: ' + b'y' * 70000 + b'\r\n'`: "431",
	} {
		p.hears("(c := proxy(), c.sendall("+request+"), c.recv(999))[2:]", answer)
	}
	p.end()
	l.hasProposals(0)
}
