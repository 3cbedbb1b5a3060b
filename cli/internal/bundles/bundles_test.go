package bundles

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func block(label, body string) string {
	return "-----BEGIN " + label + "-----\r\n" + body + "\r\n-----END " + label + "-----"
}

func TestACallersBundleIsKeptWithoutItsKey(t *testing.T) {
	home := t.TempDir()
	for name, content := range map[string]string{
		"own.pem":    "\ufeff" + block("CERTIFICATE", "b3du") + "\n# a comment\n" + block("EC PRIVATE KEY", "c2VjcmV0"),
		"git.pem":    block("CERTIFICATE", "Z2l0"),
		".gitconfig": "[http \"https://git.test\"]\n\tsslCAInfo = \"~/git.pem\"\n",
	} {
		if err := os.WriteFile(filepath.Join(home, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	env := map[string]string{"HOME": home, "PIP_CERT": home + "/own.pem", "NODE_EXTRA_CA_CERTS": home + "/own.pem", "AWS_CA_BUNDLE": home}
	trust := Read(env)
	extra, _ := trust.Extra()
	files, err := trust.Add(env, []byte(block("CERTIFICATE", "Y2E=")), "/in", true)
	if err != nil {
		t.Fatal(err)
	}
	for variable, want := range map[string]string{"PIP_CERT": "b3du", "NODE_EXTRA_CA_CERTS": "b3du", "GIT_SSL_CAINFO": "Z2l0", "DENO_CERT": ""} {
		got := string(files[strings.TrimPrefix(env[variable], "/in/")])
		if !strings.Contains(got, want) || !strings.Contains(got, "Y2E=") || !strings.Contains(string(extra), want) || strings.Contains(got+string(extra), "c2VjcmV0") {
			t.Errorf("%s is %s, which holds %.200q", variable, env[variable], got)
		}
	}
	if env["AWS_CA_BUNDLE"] != home || len(trust.Warnings) != 1 || env["CARGO_HTTP_CAINFO"] != "" {
		t.Errorf("got %q and %q", env, trust.Warnings)
	}
}
