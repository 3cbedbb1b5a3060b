package credential

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestWhatLooksSecret(t *testing.T) {
	for want, entries := range map[bool][]string{
		true: {
			"BILLING_PASSWORD=x1", "PGPASSWORD=postgres", "npm_config__authToken=abcd", "STRIPE_KEY=abcd", "MY_API_KEY_2=abcd", "DB_PASS=1234",
			"AWS_SECRET_ACCESS_KEY=/Kd9x/PQ7abc", "SLACK_WEBHOOK_URL=https://hooks.example.com/T1", "DATABASE_URL=postgres://me:pw@db/x",
			"ANYTHING=ghp_0123456789abcdefghij", "DEPLOY=-----BEGIN OPENSSH PRIVATE KEY-----", "GIT_CONFIG_VALUE_0=AUTHORIZATION: basic eDp5",
		},
		false: {
			"PWD=/home/a", "OLDPWD=/", "EDITOR=vi", "SSH_AUTH_SOCK=/tmp/a", "GIT_ASKPASS=/usr/bin/x", "TOKENIZERS_PARALLELISM=false", "MAX_TOKENS=4096",
			"GOOGLE_APPLICATION_CREDENTIALS=/home/a/key.json", "TOKEN_FILE=token", "USE_TOKEN=true", "GIT_CONFIG_KEY_0=user.name", "KEYMAP=de",
			"REMOTE=ssh://git@example.com/a", "GIT_AUTHOR_NAME=A", "BRANCH=sk-learn-upgrade-of-the-model", "SECRET_NAME=db",
		},
	} {
		for _, entry := range entries {
			if name, value, _ := strings.Cut(entry, "="); LooksSecret(name, value) != want {
				t.Errorf("%s: want %t", entry, want)
			}
		}
	}
}

func jwt(claims string) string {
	return "eyJhbGciOiJub25lIn0." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + ".theRealSignature0123456789"
}

func TestAPlaceholderHasTheShapeAndNothingElse(t *testing.T) {
	tag := Tag("A")
	for value, want := range map[string]string{
		"ghp_" + strings.Repeat("x", 36): "ghp_" + tag + strings.Repeat("0", 15),
		"hunter2":                        tag,
		jwt(`{"plan":"pro"}`):            strings.TrimSuffix(jwt(`{"plan":"pro"}`), "theRealSignature0123456789") + tag + "00000",
	} {
		if got := Placeholder("A", value); got != want || len(Mask("A", value)) != len(value) {
			t.Errorf("%s: got %s, want %s", value, got, want)
		}
	}
	soon := jwt(fmt.Sprintf(`{"exp":%d}`, time.Now().Add(time.Minute).Unix()))
	if time.Until(Expiry(soon, time.Hour)) > time.Minute || time.Until(Expiry("plain", time.Hour)) < 59*time.Minute {
		t.Error("a token's own end does not count")
	}
}

func TestAProfileFollowsABaseURL(t *testing.T) {
	for _, c := range []struct{ profile, variable, url, want string }{
		{"openai", "", "", "[api.openai.com]"},
		{"openai", "OPENAI_BASE_URL", "https://API.openai.com/v1", "[api.openai.com]"},
		{"openai", "OPENAI_BASE_URL", "https://llm.example.com:8443/v1", "[llm.example.com:8443]"},
		{"openai", "OPENAI_BASE_URL", "http://127.0.0.1:4000", "[localhost:4000]"},
		{"openai", "OPENAI_BASE_URL", "http://llm.example.com", "[]"},
		{"github-enterprise", "GH_HOST", "git.example.com", "[git.example.com]"},
		{"aws", "AWS_ENDPOINT_URL_S3", "https://s3.example.com", "[**.amazonaws.com **.amazonaws.com.cn **.api.aws s3.example.com]"},
	} {
		profile, _ := ProfileNamed(c.profile)
		if got := fmt.Sprint(profile.HostsIn(map[string]string{c.variable: c.url})); got != c.want {
			t.Errorf("%s: got %s, want %s", c.url, got, c.want)
		}
	}
	for _, profile := range Profiles() {
		for _, variable := range profile.Variables {
			if !LooksSecret(variable, "abcd") {
				t.Errorf("%s would be passed over", variable)
			}
		}
	}
}

func TestHosts(t *testing.T) {
	for _, bad := range []string{"", "https://a.example.com", "a.example.com:0", "*.com", "*.github.io", "*", "a.*.example.com", "inference.local"} {
		if host, err := ParseHost(bad); err == nil {
			t.Errorf("%q is taken as %s", bad, host)
		}
	}
	hosts := []Host{{"*.example.com", 443}, {"**.aws", 443}, {"api.*.test", 443}}
	for name, want := range map[string]bool{
		"a.example.com": true, "example.com": false, "a.b.example.com": false, "aexample.com": false, "a.b.aws": true, "aws": false, "api.a.test": true, "api.test": false,
	} {
		if Covers(hosts, name, 443) != want || Covers(hosts, name, 80) {
			t.Errorf("%s: want %t", name, want)
		}
	}
}

func TestAFileKeepsNoSecretAndBindsEachToItsHost(t *testing.T) {
	encoded := base64.StdEncoding.EncodeToString
	for _, c := range []struct{ format, content, keeps, want string }{
		{
			"netrc", "\uFEFF# SECRET0\r\nmachine a.test\r\n  login me\r\n  password \"SECRET 1\"\r\nmachine b.test login ghp_SECRET2x0123456789 password x-oauth-basic\ndefault login x password SECRET3",
			"machine a.test login me password openshell", "SECRET 1@a.test ghp_SECRET2x0123456789@b.test ",
		},
		{
			"git", "https://me:SECRET%2F1@a.test\nhttp://me:SECRET2@b.test\nhttps://me:SECRET3@c.test%3a8443/x\nSECRET4\n",
			"https://me:openshell", "SECRET/1@a.test SECRET3@c.test:8443 ",
		},
		{
			"npm", "registry=https://a.test/\n//a.test/:_authToken = \"SECRET1\"\r\n//b.test:8443/x/:_auth=" + encoded([]byte("me:SECRET2")) +
				"\n//c.test/:_password=" + encoded([]byte("SECRET3")) + "\n_authToken=SECRET4\n//d.test/:_authToken=${NPM_TOKEN}\n",
			"//d.test/:_authToken=${NPM_TOKEN}", "SECRET1@a.test SECRET2@b.test:8443 SECRET3@c.test ",
		},
		{
			"gh", "# SECRET0\ngit.test:\n  user: me\n  other: SECRET1\n  oauth_token: SECRET2\n  users:\n    me: {oauth_token: SECRET2}\n",
			"user: me", "SECRET2@git.test SECRET2@git.test ",
		},
		{
			"claude", `{"primaryApiKey": "sk-ant-0123456789-SECRET1-0123456789", "approved": ["9-SECRET1-0123456789"], "theme": "dark"}`,
			`"theme": "dark"`, "sk-ant-0123456789-SECRET1-0123456789@api.anthropic.com ",
		},
	} {
		masked, entries := MaskFile(c.format, "/file", c.content)
		got := ""
		for _, entry := range entries {
			got += fmt.Sprint(entry.Value, "@", entry.Hosts[0], " ")
		}
		if got != c.want || strings.Contains(masked, "SECRET") || strings.Contains(masked, "U0VDUkVU") || !strings.Contains(masked, c.keeps) {
			t.Errorf("%s: got %q from\n%s", c.format, got, masked)
		}
	}
}
