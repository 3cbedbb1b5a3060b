package e2e

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

const (
	javaClient = `public class Get { public static void main(String[] a) throws Exception { new java.net.URL(a[0]).openStream().transferTo(System.out); } }`
	nodeClient = `require("https").get(process.argv[1], r => r.pipe(process.stdout))`
	// With the checks that Python 3.13 makes by default.
	pythonClient = `import ssl, sys, urllib.request as u; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT; print(u.urlopen(sys.argv[1], context=c).read().decode(), end="")`
)

// goClient returns a copy of this test program, which runClient makes a client.
func (l *lab) goClient() string { return l.copyOf(must(os.Executable()), "client") }

func TestClientsTrustTheSandboxAndWhatTheyTrustedBefore(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only", "/**"), allow("host: plain.example.com, port: 443", "/**"))
	java := must(exec.LookPath("java"))
	l.exec(filepath.Join(filepath.Dir(java), "javac"), l.file("Get.java", javaClient)).succeeds()
	for _, kind := range []string{"JKS", "PKCS12"} {
		l.exec(filepath.Join(filepath.Dir(java), "keytool"), "-importcert", "-noprompt", "-file", trustFile(), "-keystore", kind, "-storetype", kind, "-storepass", "secret").succeeds()
	}
	ownStore := "JAVA_TOOL_OPTIONS=-Xss1m -Djavax.net.ssl.trustStorePassword=secret -Djavax.net.ssl.trustStore="
	bare := l.with("SSL_CERT_FILE=", "CURL_CA_BUNDLE=")
	for own, client := range map[string][]string{
		"CURL_CA_BUNDLE=" + trustFile():      {curl, "-sS"},
		"SSL_CERT_FILE=" + trustFile():       {python, "-c", pythonClient},
		"SSL_CERT_FILE=/" + trustFile():      {l.goClient(), "get"},
		"NODE_EXTRA_CA_CERTS=" + trustFile(): {must(exec.LookPath("node")), "-e", nodeClient},
		ownStore + "JKS":                     {java, "Get"},
		ownStore + "PKCS12":                  {java, "Get"},
	} {
		bare.run(append(client, "https://api.example.com")...).gives("ok")
		bare.with(own).run(append(client, "https://api.example.com")...).gives("ok")
		bare.with(own).run(append(client, "https://plain.example.com")...).gives("ok")
	}
	bare.curl("https://plain.example.com").fails().says("certificate")
	l.curl("--cacert", trustFile(), "https://plain.example.com").gives("ok")
	l.curl("--cacert", trustFile(), "--capath", l.directory, "https://api.example.com").fails().says("does not trust the sandbox's certificate authority")
	l.with("GIT_SSL_CAINFO=/missing").run("true").says("GIT_SSL_CAINFO is left as it is")
}

func TestEachSandboxHasItsOwnAuthorityWhoseKeyIsOutOfReach(t *testing.T) {
	l := newBareLab(t)
	check(os.Mkdir(l.home, 0o700))
	l.up().setPolicy(policyText(allow(enforcing+"access: full", "/**")) + "filesystem_policy: {read_only: [/usr, /etc, /dev/urandom], read_write: [/dev/null]}")
	const show = "cat $NODE_EXTRA_CA_CERTS"
	p := l.probe()
	own := l.file("own.pem", l.shell(show).prints("BEGIN CERTIFICATE").stdout)
	l.beside().shell(show).prints("BEGIN CERTIFICATE").omits(strings.Split(string(must(os.ReadFile(own))), "\n")[5])
	l.beside().shell("find " + l.home + " /run/openshell-tls -name '*authority*'; grep -rl PRIVATE /run/openshell-tls; touch $SSL_CERT_FILE").gives("").says("Read-only")
	l.run("--user", "bob", "--", bash, "-c", "openssl s_client -x509_strict -purpose sslserver -verify_hostname api.example.com -CAfile $NODE_EXTRA_CA_CERTS -connect api.example.com:443 </dev/null").
		prints("Verify return code: 0 (ok)", "openshell sandbox authority")
	l.expect(len(must(os.ReadDir("/run/openshell-tls"))) == 0, "a run's files are on the host")
	l.signalDaemon(syscall.SIGKILL)
	l.up()
	p.gets("subprocess.getoutput('curl -sS https://api.example.com')", "ok")
}

func TestTheRealServerIsAlwaysVerified(t *testing.T) {
	l := newBareLab(t)
	l.with("SSL_CERT_FILE=").up()
	l.setRules(allow("host: '*.example.com', port: 443, protocol: rest, enforcement: audit", curl))
	l.curl("https://a.example.com").gives("ok") // by the caller's bundle alone
	l.curl("-k", "https://forged.example.com").fails().says("bad certificate", "did not answer", "unknown authority")
	l.with("SSL_CERT_FILE=", "CURL_CA_BUNDLE=").curl("https://b.example.com").fails().says("unknown authority")
	l.unreached("GET forged")
	l.unreached("GET b.")
	l.capturedCurl("--connect-to", "::a.example.com", "https://other.example.org").fails().says("names another host")
}

func TestAServerThatWantsAClientCertificate(t *testing.T) {
	l := newLab(t)
	var listener net.Listener
	outside.inside(func() { listener = must(net.Listen("tcp", publicIP+":8443")) })
	server := &http.Server{Handler: outside, ErrorLog: quietLog, TLSConfig: &tls.Config{
		Certificates: []tls.Certificate{*outside.authority.certify("api.example.com")}, ClientAuth: tls.RequireAnyClientCert,
	}}
	go server.ServeTLS(listener, "", "") //nolint:errcheck // until Close
	defer server.Close()
	l.exec("/usr/bin/openssl", strings.Fields("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=me -keyout me.key -out me.pem")...).succeeds()
	const endpoint = "host: api.example.com, port: 8443, protocol: rest, enforcement: enforce, access: full, tls: "
	fetch := []string{"--cert", "me.pem", "--key", "me.key", "https://api.example.com:8443"}
	l.setRules(allow(endpoint+"terminate", curl))
	l.curl(fetch...).fails().says("needs tls: skip")
	l.curl(append(fetch, "--http1.1")...).fails().says("needs tls: skip")
	l.setRules(allow(endpoint+"skip", curl))
	l.curl(fetch...).gives("ok")
}

func TestLoopbackIsInspectedToo(t *testing.T) {
	l := newLab(t)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	server := &http.Server{Handler: outside, ErrorLog: quietLog, TLSConfig: &tls.Config{Certificates: []tls.Certificate{*outside.authority.certify("localhost")}}}
	go server.ServeTLS(listener, "", "") //nolint:errcheck // until Close
	defer server.Close()
	port := listener.Addr().(*net.TCPAddr).Port
	l.setRules(allow(fmt.Sprintf("host: localhost, port: %d, protocol: rest, enforcement: enforce, access: read-only", port), curl))
	l.curl("-H", "Host: any.test", fmt.Sprint("https://localhost:", port)).gives("ok")
	l.curl("-d", "x", fmt.Sprint("https://localhost:", port)).prints("policy_denied")
}
