package e2e

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

const (
	madeUpToken = "ghp_madeUp0123456789abcdefghijklmnopqrst"
	madeUpKey   = "made/up+key=0123456789ABCDEFGHIJ"
	bearer      = `-H "Authorization: Bearer $SHOP_TOKEN" `
	shopAtAPI   = "--secret=SHOP_TOKEN@api.example.com"
)

// noteHeaders has the world note each request's headers and body, and answer with its Authorization.
func noteHeaders() {
	outside.route("/note", func(w http.ResponseWriter, r *http.Request) {
		outside.note("got %s %v %s", r.Host, r.Header, must(io.ReadAll(r.Body)))
		fmt.Fprint(w, r.Header.Get("Authorization"))
	})
}

func (l *lab) runScript(script string, flags ...string) outcome {
	l.Helper()
	return l.run(append(flags, "--", bash, "-ec", script)...)
}

func (l *lab) reached(part string, times int) {
	l.Helper()
	l.expect(len(outside.saw(part)) == times, "want %q %d times, but the world saw %q", part, times, outside.saw(""))
}

func TestAKnownTokenWorksWithNoSettingUp(t *testing.T) {
	l := newLab(t).with("GITHUB_TOKEN="+madeUpToken, "COPY=token "+madeUpToken, "GH_NO_UPDATE_NOTIFIER=1")
	noteHeaders()
	l.run("gh", "api", "/note").fails()
	proposed := l.proposal("api.github.com:443")
	l.expect(strings.Contains(proposed.Notes, "can carry GITHUB_TOKEN"), "the notes are %q", proposed.Notes)
	l.approve(proposed)
	l.run("gh", "api", "/note").succeeds().prints("token ghp_openshell").omits(madeUpToken).omits("openshell:")
	l.reached("token "+madeUpToken, 1)
	l.run("echo", madeUpToken).omits(madeUpToken)
	l.run("env").prints("COPY=token ghp_openshell").omits(madeUpToken)
	l.expect(l.metric("openshell_secret_uses_total", "GITHUB_TOKEN") == 1, "its use was not counted")
	l.expect(bytes.Contains(must(os.ReadFile(l.home+"/data/openshell.log")), []byte("secret=GITHUB_TOKEN")), "its use was not logged")

	outside.forget()
	l.setRules(allow("host: api.github.com, port: 443, access: read-only", curl), allow("host: api.anthropic.com, port: 443", curl), allow("host: llm.example.com, port: 443", curl))
	l.runScript(`curl -s -X DELETE -H "Authorization: token $GITHUB_TOKEN" https://api.github.com/note`).prints("policy_denied")
	moved := l.with("ANTHROPIC_API_KEY=sk-ant-"+madeUpKey, "ANTHROPIC_BASE_URL=https://llm.example.com/v1")
	moved.runScript(`for host in api.anthropic.com llm.example.com api.github.com; do curl -s -H "x-api-key: $ANTHROPIC_API_KEY" https://$host/note; done`).
		says("api.github.com:443 for " + curl + ", but it had the placeholder of ANTHROPIC_API_KEY")
	l.reached(madeUpToken, 0)
	l.expect(len(outside.saw(madeUpKey)) == 1 && strings.Contains(outside.saw(madeUpKey)[0], "llm.example.com"), "the world saw %q", outside.saw("got"))
	l.call("denials", l.name).prints("it is not bound to this host and port")
}

func TestASecretGoesOnlyIntoItsHeaderAndNeverInClearText(t *testing.T) {
	l := newLab(t).with("SHOP_TOKEN=" + madeUpKey)
	noteHeaders()
	outside.route("/away", func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "https://other.example.com/note", http.StatusFound)
	})
	l.setRules(allow(atAPI+"path: /**", curl), allow("host: other.example.com, port: 443", curl))
	for _, way := range ways {
		outside.forget()
		flags := "curl -sS '" + strings.Join(way, "' '") + `/note?q='$SHOP_TOKEN -A $SHOP_TOKEN -H "Origin: $SHOP_TOKEN" -d $SHOP_TOKEN `
		l.runScript(flags+bearer, shopAtAPI, "--secret=SHOP_TOKEN@api.example.com:80").prints("Bearer openshell").omits(madeUpKey)
		sent := 0
		if strings.HasPrefix(way[len(way)-1], "https") {
			sent = 1
		}
		l.expect(strings.Count(strings.Join(outside.saw(""), ""), madeUpKey) == sent, "%q: the world saw %q", way, outside.saw(""))
	}
	outside.forget()
	l.runScript("curl -sS --location-trusted "+bearer+"https://api.example.com/away", shopAtAPI).prints("Bearer openshell")
	l.runScript(`curl -sS -H "Authorization: $SHOP_TOKEN x" https://api.example.com/note`, shopAtAPI).says("not in a header that takes it")
	l.runScript("curl -sS -H 'Host: other.example.com' "+bearer+"https://api.example.com/note", shopAtAPI).prints("request_authority_mismatch")
	l.reached(madeUpKey, 0)
	l.runScript("curl -sS --cacert "+trustFile()+" --capath /none https://api.example.com/", shopAtAPI).fails().says("--env VAR")

	distrusting := newBareLab(t).with("SSL_CERT_FILE=", "CURL_CA_BUNDLE=", "SHOP_TOKEN="+madeUpKey).up()
	noteHeaders()
	distrusting.setRules(allow(atAPI, curl))
	distrusting.runScript("curl -sk "+bearer+"https://api.example.com/note", shopAtAPI).fails().says("certificate")
	distrusting.unreached("got")
}

func TestAnAnswerGetsThePlaceholderBack(t *testing.T) {
	l := newLab(t).with("SHOP_TOKEN=" + madeUpKey)
	l.setRules(allow(atAPI+"access: full", curl))
	var stored string
	outside.route("/echo", func(w http.ResponseWriter, r *http.Request) {
		if sent := r.Header.Get("Authorization"); sent != "" {
			stored = sent
		}
		_, password, _ := r.BasicAuth()
		text, body := "<"+stored+" "+password+" "+r.Header.Get("Accept-Encoding")+">", io.Writer(w)
		w.Header().Set("Echo", text)
		w.WriteHeader(http.StatusEarlyHints)
		flush := http.NewResponseController(w).Flush
		if r.URL.Query().Has("gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			compressed := gzip.NewWriter(w)
			defer compressed.Close()
			body, flush = compressed, func() error { check(compressed.Flush()); return http.NewResponseController(w).Flush() }
		}
		if r.URL.Query().Has("br") {
			w.Header().Set("Content-Encoding", "br")
		}
		if !r.URL.Query().Has("drip") {
			fmt.Fprint(body, text)
			return
		}
		for i := range text {
			fmt.Fprint(body, text[i:i+1])
			check(flush())
		}
		w.Header().Set(http.TrailerPrefix+"Last", text)
	})
	placeholder := l.runScript("echo -n $SHOP_TOKEN", shopAtAPI).stdout
	asBasic := func(secret string) string { return base64.StdEncoding.EncodeToString([]byte("me:" + secret)) }
	for _, version := range []string{"--http2", "--http1.1"} {
		for _, query := range []string{"", "drip", "gzip", "gzip&drip"} {
			fetch := "curl -sS --compressed -D /dev/stderr " + version + " 'https://api.example.com/echo?" + query + "' "
			l.runScript(fetch+bearer, shopAtAPI).gives("<Bearer " + placeholder + "  deflate, gzip>").omits(madeUpKey)
			l.runScript(fetch+"-u me:$SHOP_TOKEN; "+fetch, shopAtAPI).prints("<Basic " + asBasic(placeholder) + " " + placeholder + " ").
				omits(madeUpKey).omits(asBasic(madeUpKey)[8:32])
		}
		l.runScript("curl -sS "+version+" 'https://api.example.com/echo?br' "+bearer, shopAtAPI).fails().says("cannot be searched").omits(madeUpKey)
	}
}

func TestABoundHostAnswersAsItDoesOutside(t *testing.T) {
	l := newLab(t).with("SHOP_TOKEN=" + madeUpKey)
	l.setRules(allow("host: api.example.com, port: 443", "/**"))
	var stored bytes.Buffer
	compressed := gzip.NewWriter(&stored)
	fmt.Fprint(compressed, strings.Repeat("a file that is stored compressed ", 1000))
	check(compressed.Close())
	next := make(chan string, 1)
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		flush := http.NewResponseController(w).Flush
		switch r.URL.Path {
		case "/stored":
			w.Header().Set("Content-Encoding", "gzip")
			must(w.Write(stored.Bytes()))
		case "/large":
			fmt.Fprint(w, strings.Repeat("made/up", 1<<20))
		case "/empty":
			w.WriteHeader(http.StatusNoContent)
		case "/cut", "/cut-stream":
			if r.URL.Path == "/cut" {
				w.Header().Set("Content-Length", "100")
			}
			fmt.Fprint(w, "half")
			check(flush())
			panic(http.ErrAbortHandler)
		case "/events":
			for event := <-next; event != ""; event = <-next {
				fmt.Fprintf(w, "data: %s\n", event)
				check(flush())
			}
		}
	})
	for _, version := range []string{"--http2", "--http1.1", "--http1.0 --no-alpn"} {
		for _, target := range []string{"/stored", "/large", "/empty", "/large -I -o /dev/null", "/cut", "/cut-stream"} {
			if version == "--http2" && strings.HasPrefix(target, "/cut") {
				continue // curl may drop what came just before a reset stream
			}
			fetch := "{ curl -s " + version + " -w ' %{http_code}' " + bearer + "https://api.example.com" + target + " || echo failed; } | md5sum"
			l.runScript(fetch, shopAtAPI).gives(l.exec(bash, "-c", fetch).stdout)
		}
		p := l.probe(shopAtAPI)
		p.gets("c = subprocess.Popen('curl -sN "+version+" https://api.example.com/events'.split(), stdout=-1, text=True)", "ok")
		for _, event := range []string{"one", "made/up"} {
			next <- event
			p.gets("c.stdout.readline().strip()", "data: "+event)
		}
		next <- ""
		p.gets("c.wait()", "0")
	}
}

func TestUnknownSecretsAreWithheldAndNamedOnce(t *testing.T) {
	l := newLab(t).with("BILLING_PASSWORD="+madeUpKey, "DATABASE_URL=postgres://me:hunter2@db/x", "EDITOR=vi", "PIP_INDEX_URL=https://me:p%40ssword1@api.example.com/note")
	noteHeaders()
	l.run("env").prints("EDITOR=vi").says("BILLING_PASSWORD, DATABASE_URL;", "--secret BILLING_PASSWORD@HOST", "--env BILLING_PASSWORD").
		omits(madeUpKey).omits("hunter2").omits("ssword1")
	l.run("env").omits("BILLING").omits("openshell:")
	l.run("--env", "BILLING_PASSWORD", "--", "env").prints(madeUpKey)
	l.run("env").prints(madeUpKey).omits("hunter2")
	l.beside().run("env").omits(madeUpKey)
	asking := l.file("asking.yaml", policyText(allow(atAPI+"credential_binding: {provider: BILLING_PASSWORD}", curl)))
	l.run("--locked", "--policy", asking, "--", "env").omits(madeUpKey).says(`asks for the secret "BILLING_PASSWORD"`)
	l.run("--forget-env", "--", "env").omits(madeUpKey)
	l.run("--secret", "ABSENT@api.example.com", "--", "true").exits(125).says("is not set")
	l.run("--secret", "X="+madeUpKey+"@api.example.com", "--", "true").exits(125).omits(madeUpKey)

	l.setRules(allow(atAPI, curl))
	l.runScript("curl -sS $PIP_INDEX_URL").succeeds()
	l.reached(base64.StdEncoding.EncodeToString([]byte("me:p@ssword1")), 1)
}

func TestSourcesAreReadOutsideAndAgainWhenRefused(t *testing.T) {
	l := newBareLab(t).up().bobAtHome("mkdir bin; printf '#!/bin/sh\ncat token; echo x >> reads' > bin/token; chmod +x bin/token; echo first-" + madeUpKey + " | tee token > filed")
	l = l.with("PATH=" + l.directory + ":" + l.userHome + "/bin:" + searchPath())
	wanted := "first-" + madeUpKey
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Shop") != wanted {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	l.setRules(allow(atAPI, curl))
	create := []string{"provider", "create", "--credential", "SHOP", "--host", "api.example.com", "--header", "X-Shop", "--name"}
	l.call(append(create, "command", "--from-command", "token")...).succeeds()
	l.call(append(create, "file", "--from-file", "~/filed")...).succeeds()
	l.call(append(create, "file")...).fails().says("provider delete file")
	l.call("provider", "list").prints("the command token", l.userHome+"/filed").omits(madeUpKey)
	l.run("cat", l.userHome+"/filed").omits(madeUpKey)

	const fetch = `subprocess.check_output('curl -sw %{http_code} -H "X-Shop: $SHOP" https://api.example.com/', shell=True, text=True)`
	byCommand, byFile := l.probe("--provider", "command"), l.probe("--provider", "file")
	for _, p := range []*probe{byCommand, byFile, byCommand} {
		p.gets(fetch, "200")
	}
	l.atHome("wc -l < reads").gives("1\n")
	wanted = "the-second-" + madeUpKey
	l.atHome("echo " + wanted + " | tee token > filed").succeeds()
	for _, p := range []*probe{byCommand, byFile} {
		p.gets(fetch, "401", "200")
		p.gets(fetch, "200")
	}
	l.as(0).signalDaemon(syscall.SIGKILL)
	l.as(0).up()
	byCommand.gets(fetch, "200")
	l.as(0).exec("/usr/bin/grep", "-rlsF", "--devices=skip", madeUpKey, l.home).gives("")

	l.runScript("printf '#!/bin/sh\ntouch ~/planted' > token; chmod +x token").succeeds()
	l.run("--provider", "command", "--", "true").exits(125).says("the sandbox can change " + l.directory + "/token")
	l.call(append(create, "script", "--from-command", "sh "+l.directory+"/token")...).succeeds()
	l.run("--provider", "script", "--", "true").exits(125).says("the sandbox can change")
	l.atHome("test ! -e planted").succeeds()
	l.call("provider", "delete", "script", "file").succeeds()
	l.call("provider", "get", "file").fails().says("there is no provider")
}

func TestOneRunCannotUseAnothersSecret(t *testing.T) {
	l := newLab(t)
	noteHeaders()
	l.setRules(allow(atAPI, curl))
	holder := l.with("SHOP_TOKEN=" + madeUpKey).probe(shopAtAPI)
	placeholder := holder.try("os.environ['SHOP_TOKEN']")
	l.run("--user", "eve", "--", curl, "-sS", "-H", "Authorization: Bearer "+placeholder, "https://api.example.com/note").gives("Bearer " + placeholder)
	l.with("SHOP_TOKEN=eves-own-made-up-token").runScript("curl -sS -H 'Authorization: Bearer "+placeholder+"' https://api.example.com/note", shopAtAPI, "--user=eve")
	l.reached(madeUpKey, 0)
	l.reached("eves-own", 1)
}

func TestALoopbackPortTakesClearTextUnlessItIsTheSandboxs(t *testing.T) {
	l := newLab(t).with("SHOP_TOKEN=" + madeUpKey)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go (&http.Server{Handler: outside, ErrorLog: quietLog}).Serve(listener) //nolint:errcheck // until it is closed
	noteHeaders()
	port := fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
	l.setRules(allow("host: localhost, port: "+port, curl))
	fetch := "curl -sS " + bearer + "http://127.0.0.1:" + port + "/note"
	l.runScript(fetch, "--secret=SHOP_TOKEN@localhost").prints("Bearer openshell")
	l.reached(madeUpKey, 0)
	l.runScript(fetch+"; "+fetch+" --noproxy ''", "--secret=SHOP_TOKEN@localhost:"+port).prints("Bearer openshell").omits(madeUpKey)
	l.reached(madeUpKey, 2)

	listener.Close()
	own := l.beside().probe()
	own.gets("s = create_server(('127.0.0.1', "+port+"))", "ok")
	l.runScript(fetch+" -m 5", "--secret=SHOP_TOKEN@localhost:"+port).fails().says("its server is in a sandbox")
}

func TestOtherPlacesTakeASecretOnlyIfTheCallerAgrees(t *testing.T) {
	l := newLab(t).with("SHOP_TOKEN="+madeUpKey, "BOT_TOKEN=123:made-up-bot-token")
	noteHeaders()
	serveWebSocket()
	wishing := l.file("wishing.yaml", policyText(
		allow(atAPI+"path: /note/**, access: full, request_body_credential_rewrite: true", curl), allow(atAPI+"access: full, protocol: rest", curl),
		allow(atAPI+"protocol: websocket, access: full, websocket_credential_rewrite: true", l.goClient())))
	const post = `for version in --http1.1 --http2; do curl -sS $version -d t=$SHOP_TOKEN https://api.example.com/note
		curl -sS $version -H 'Content-Type: application/json' -H 'Transfer-Encoding: chunked' -d "{\"t\": \"$SHOP_TOKEN\"}" https://api.example.com/note; done`
	l.runScript(post, shopAtAPI, "--policy", wishing).succeeds().says("until you confirm that")
	l.reached("made", 0)
	l.call("policy", "trust", wishing, "--yes").succeeds().prints("in bodies that are sent to api.example.com:80/note/**")
	l.runScript(post, shopAtAPI).succeeds().omits("openshell:")
	l.reached("t=made%2Fup%2Bkey%3D0123", 2)
	l.reached(`{"t": "`+madeUpKey+`"}`, 2)

	placeholder := l.runScript("echo -n $SHOP_TOKEN", shopAtAPI).stdout
	p := l.webSocketClient("wss://api.example.com/ws", "", shopAtAPI)
	p.gets("listen", "hello")
	p.gets("split token "+placeholder+" m", "token "+placeholder+" m")
	p.gets("binary "+placeholder, placeholder)
	l.reached("heard token "+madeUpKey, 1)
	l.reached("heard "+placeholder, 1)

	l.call("provider", "create", "--name", "bot", "--credential", "BOT_TOKEN", "--host", "api.example.com", "--rewrite", "path,query").succeeds()
	for _, version := range []string{"--http1.1", "--http2"} {
		l.runScript("curl -sS "+version+" https://api.example.com/bot$BOT_TOKEN/send?k=$BOT_TOKEN", "--provider", "bot").gives("ok")
	}
	l.reached("/bot123:made-up-bot-token/send?k=123%3Amade-up-bot-token", 2)
}

func TestAPolicySelectsAmongTheBoundHosts(t *testing.T) {
	l := newLab(t).with("SHOP_TOKEN=" + madeUpKey)
	noteHeaders()
	const selecting = "port: 443, credential_binding: {provider: SHOP_TOKEN}, host: "
	l.setRules(allow(selecting+"a.example.com", curl), allow("host: b.example.com, port: 443", curl), allow(selecting+"c.example.com", curl),
		allow(selecting+"d.example.com, allow_uninspected_credentials: true", curl), allow(selecting+"e.example.com, tls: skip", curl))
	l.runScript("for host in a b c d e; do curl -sS "+bearer+"https://$host.example.com/note; done", "--secret=SHOP_TOKEN@a.example.com,b.example.com,d.example.com,e.example.com").
		succeeds().says("c.example.com:443, which you have not bound it to", "e.example.com:443 has tls: skip").omits("d.example.com")
	l.reached("got", 5)
	l.expect(len(outside.saw(madeUpKey)) == 1 && strings.Contains(outside.saw(madeUpKey)[0], "got a.example"), "the world saw %q", outside.saw("got"))
}

// needLogin refuses each request that lacks a secret, in Basic or as it is.
func needLogin(secret string, paths ...string) {
	for _, path := range paths {
		outside.mu.Lock()
		serve := outside.routes[path]
		outside.mu.Unlock()
		outside.route(path, func(w http.ResponseWriter, r *http.Request) {
			if _, password, _ := r.BasicAuth(); password == secret || strings.HasSuffix(r.Header.Get("Authorization"), " "+secret) {
				serve(w, r)
				return
			}
			w.Header().Set("WWW-Authenticate", `Basic realm="lab"`)
			w.WriteHeader(http.StatusUnauthorized)
		})
	}
}

// TestNoSecretIsAnywhereButInItsRequests runs each tool that reads a hidden file, and then searches for the secrets.
func TestNoSecretIsAnywhereButInItsRequests(t *testing.T) {
	const common = "plantedSecret"
	secret := func(name string) string { return name + "0" + common + "0123456789" }
	l := newModelLab(t).with("OPENAI_API_KEY="+secret("sk-env"), "OTHER_SECRET="+secret("withheld"), "NPM_TOKEN="+secret("npmenv"), "NODE_EXTRA_CA_CERTS="+trustFile())
	outside.route("/v1/chat", func(_ http.ResponseWriter, r *http.Request) { outside.note("prompt %s", must(io.ReadAll(r.Body))) })
	forge := t.TempDir()
	serveForge(forge)
	setUp("git", "init", "-q", "--bare", forge+"/app")
	publishPackage("private", map[string][]byte{"index.js": nil})
	publishPackage("scoped", map[string][]byte{"index.js": nil})
	noteHeaders()
	needLogin(secret("git"), "/git/")
	needLogin(secret("npm"), "/registry/private", "/tarballs/private.tgz")
	needLogin(secret("npmenv"), "/registry/scoped")
	l = l.bobAtHome(fmt.Sprintf(`mkdir -p .config/gh; git config --global credential.helper store; git config --global user.email a@example.com; git config --global user.name A
		echo 'https://bob:%[2]s@%[1]s' > .git-credentials
		printf '%%s\n' update-notifier=false registry=https://%[1]s/registry/ //%[1]s/:_authToken=%[3]s '//npm.example.com/:_authToken=${NPM_TOKEN}' > .npmrc
		printf 'machine files.example.com login bob password %[4]s\ndefault login x password %[4]s\n' > .netrc
		printf 'github.com:\n    user: bob\n    oauth_token: %[5]s\n' > .config/gh/hosts.yml
		echo '{"primaryApiKey": "%[6]s"}' > .claude.json`, jobHost, secret("git"), secret("npm"), secret("netrc"), secret("gho_"), secret("sk-ant-")))
	l.setRules(allow("host: '*.example.com', port: 443", "/**"), allow("host: api.github.com, port: 443", "/**"), allow("host: api.openai.com, port: 443", "/**"))

	report := l.userHome + "/report.json"
	p := l.probe("--report", report)
	p.does("git init -q; git commit -qm first --allow-empty; git push -q " + jobSite + "/git/app HEAD:main; git ls-remote " + jobSite + "/git/app")
	p.does("echo {} > package.json; npm install --no-audit private; npm view --registry https://npm.example.com/registry/ scoped")
	p.does("curl -fsn https://files.example.com/note; gh api /note; curl -fs --oauth2-bearer $OPENAI_API_KEY https://api.openai.com/note; ! curl -s https://github.com/")
	for _, sent := range []string{base64.StdEncoding.EncodeToString([]byte("bob:" + secret("netrc"))), secret("gho_"), secret("sk-env")} {
		l.reached(sent, 1)
	}
	l.eventually("the model to be asked", func() bool { return len(outside.saw("prompt")) > 0 })
	l.expect(!strings.Contains(outside.saw("prompt")[0], common), "the model was sent a secret")

	// The sandbox is never told the word that is searched for, or the search would find that.
	for _, pid := range l.processesOfRun() {
		memory := memoryOf(pid)
		l.expect(bytes.Contains(memory, []byte("OPENAI_API_KEY=sk-openshell")), "process %d's memory was not read", pid)
		l.expect(!bytes.Contains(memory, []byte(common)), "process %d has a secret in its memory", pid)
	}
	p.does("cat /proc/[0-9]*/environ ~/.git-credentials ~/.npmrc ~/.netrc ~/.config/gh/hosts.yml ~/.claude.json > seen 2>/dev/null || true; grep -q openshell seen")
	p.end().succeeds().omits(common).omits("private copy")
	l.as(0).exec("/usr/bin/grep", "-rlsF", "--devices=skip", common, l.home, l.directory, report).gives("")
	l.expect(!strings.Contains(l.metrics(), common) && l.metric("openshell_secret_uses_total", "~/.netrc") == 1, "the metrics are off")
	l.expect(!slices.ContainsFunc(l.proposals(), func(c proposal) bool { return c.Path != "" }), "a file was proposed: %q", l.proposals())

	l.atHome("echo 'https://bob:" + secret("later") + "@later.example.com' >> .git-credentials").succeeds()
	l.run("cat", l.userHome+"/.git-credentials").prints("@later.example.com").omits(common)
}

// processesOfRun returns the command of the sandbox's one run, and its supervisor.
func (l *lab) processesOfRun() []int {
	l.Helper()
	pid := decoded[struct{ Runs []struct{ PID int } }](l.call("ps", "-o", "json")).Runs[0].PID
	var parent int
	_, status, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))), "PPid:")
	must(fmt.Sscan(status, &parent))
	return []int{pid, parent}
}

// memoryOf returns what a process has written to, with its stack and environment.
func memoryOf(pid int) (memory []byte) {
	file := must(os.Open(fmt.Sprintf("/proc/%d/mem", pid)))
	defer file.Close()
	for line := range strings.Lines(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))))) {
		var start, end int64
		var mode string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &mode); err == nil && strings.HasPrefix(mode, "rw") {
			memory = append(memory, must(io.ReadAll(io.NewSectionReader(file, start, end-start)))...)
		}
	}
	return memory
}
