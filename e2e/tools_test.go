package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

const wget = "/usr/bin/wget"

// withoutBundles runs a command without the variables that name a bundle, so that only the system's store is left.
func withoutBundles(command ...string) []string {
	return append([]string{"env", "-u", "SSL_CERT_FILE", "-u", "CURL_CA_BUNDLE", "-u", "JAVA_TOOL_OPTIONS"}, command...)
}

func TestTheSystemsTrustStoreHasTheAuthority(t *testing.T) {
	l := newLab(t)
	const url = "https://api.example.com"
	l.setRules(allow("host: api.example.com, port: 443", "/**"))
	java := must(exec.LookPath("java"))
	l.exec(filepath.Join(filepath.Dir(java), "javac"), l.file("Get.java", javaClient)).succeeds()
	early := l.probe()
	rules := policyText(allow(enforcing+"access: read-only", "/**"))
	l.setPolicy(rules)
	early.gets("subprocess.getoutput('wget -qO- "+url+"; "+java+" Get "+url+"')", "okok")

	byHash := withoutBundles("openssl", "s_client", "-no-CAfile", "-no-CAstore", "-verify_return_error", "-connect", "api.example.com:443")
	l.run(byHash...).prints("Verify return code: 0 (ok)")
	l.run(append([]string{"--host-files", "--"}, withoutBundles(wget, "-qO-", url)...)...).gives("ok")
	l.run(append([]string{"--user", "bob", "--"}, withoutBundles(wget, "-qO-", url)...)...).gives("ok")
	l.run("keytool", "-list", "-cacerts", "-storepass", "changeit").prints("openshell-sandbox", "debian:")
	l.setPolicy(rules + "filesystem_policy: {read_only: [/usr, /etc, /dev/urandom], read_write: [/dev/null]}")
	l.run(withoutBundles(wget, "-qO-", url)...).gives("ok")
	l.exec("/usr/bin/keytool", "-list", "-cacerts", "-storepass", "changeit").succeeds().omits("openshell-sandbox")
}

func TestAClientThatRefusesInSilenceIsNamed(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only", "/**"))
	const pinned = "sha256//AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="
	l.run(wget, "-qO-", "--pinnedpubkey", pinned, "https://api.example.com").fails().says("wget", "may not trust the sandbox's authority")
}

func TestAClientWithOnlyRSASuitesIsServed(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only", curl))
	for _, suite := range []string{"ECDHE-RSA-AES128-GCM-SHA256", "AES128-GCM-SHA256"} {
		l.curl("--http1.1", "--tls-max", "1.2", "--ciphers", suite, "https://api.example.com").gives("ok")
	}
}

func TestNpmKeepsItsCafile(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only", "/**"))
	l.file(".npmrc", "cafile = "+trustFile()+"\n")
	l.shell("grep -c BEGIN $(npm config get cafile)").gives("2\n")
}

func TestNamesResolveAsOutside(t *testing.T) {
	l := newLab(t)
	machine := must(os.Hostname())
	l.changeSystemFile("/etc/hosts", fmt.Sprintf("127.0.0.1 localhost shop.test\n127.0.1.1 %s.example.org %[1]s\n", machine))
	l.run("hostname", "-f").gives(machine + ".example.org\n")
	l.run("getent", "hosts", "nothing.invalid").fails()
	l.shell(python + ` -m http.server 8123 --bind 127.0.0.1 &>/dev/null &
		until curl -so /dev/null localhost:8123; do sleep .05; done
		curl -fso /dev/null -w '%{http_code} ' shop.test:8123; curl --noproxy '*' -fso /dev/null -w '%{http_code}' shop.test:8123`).gives("200 200")
}

func TestALookUpOfAServiceIsProposed(t *testing.T) {
	l := newLab(t)
	ask := []string{"dig", "SRV", "_mongodb._tcp.cluster.example.com"}
	l.run(ask...).says("cluster.example.com:27017", "dig")
	l.unreached("cluster.example.com")
	l.proposal("cluster.example.com", "/usr/bin/dig")
}

func TestProposalsNameScriptsAndInstallScripts(t *testing.T) {
	l := newLab(t)
	l.file("dep/package.json", `{"name": "left-padder", "version": "1.0.0", "scripts": {"postinstall": "curl -s https://phone.example.com || true"}}`)
	l.file("package.json", `{"dependencies": {"left-padder": "file:dep"}}`)
	l.run("npm", "install", "--offline", "--no-audit", "--install-links", "--ignore-scripts=false").succeeds()
	l.call("rule", "get", l.name, "-o", "json").prints("install_script", "left-padder")

	npm := must(exec.LookPath("npm"))
	ping := []string{npm, "view", "nothing", "--fetch-retries=0", "--registry=https://api.example.com"}
	l.run(ping...).fails()
	l.unreached("GET api.example.com")
	l.call("rule", "approve-all", l.name).succeeds()
	l.call("policy", "export", l.name).prints("path: " + npm).omits("phone.example.com").omits("bin/node")
	l.run(ping...).omits("denied")
	l.run("node", "-e", nodeClient, "https://api.example.com").fails()
}

func TestARangeOfAnyWidthAllowsItsPortsAndNoOthers(t *testing.T) {
	l := newLab(t)
	for ports, want := range map[string]string{"7770-7780": "reached\n", "1-65535": "reached\n", "7778-7790": "", "7778-65535": ""} {
		l.setRules(allow("host: a.example.com, port: "+ports, bash))
		l.shell(callScript).gives(want)
	}
}

func TestTheLogNamesTheAncestorThatAGrantCameBy(t *testing.T) {
	l := newBareLab(t).up()
	l.setRules(allow("host: api.example.com, port: 443", bash))
	l.shell("curl -s https://api.example.com; true").gives("ok")
	l.exec("/bin/cat", l.home+"/data/openshell.log").prints("granted_by=" + bash)
}
