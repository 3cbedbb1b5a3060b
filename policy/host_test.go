package policy

import (
	"strings"
	"testing"
)

var normalHosts = map[string]string{
	"Example.COM.":            "example.com",
	"bücher.example":          "xn--bcher-kva.example",
	"ｅｘａｍｐｌｅ。com":             "example.com",
	"_srv.r3---sn.example":    "_srv.r3---sn.example",
	"db":                      "db",
	"10.example.com":          "10.example.com",
	"[2001:DB8:0::1]":         "2001:db8::1",
	"::ffff:10.0.0.1":         "10.0.0.1",
	"LOCALHOST.":              Localhost,
	"127.0.0.1":               Localhost,
	"[::1]":                   Localhost,
	"::ffff:127.0.0.1":        Localhost,
	"host.openshell.internal": Localhost,
	"127.0.0.2":               "127.0.0.2",
}

var badHosts = []string{
	"", ".", "a..b", "*.example.com", "＊.example.com", "a b", "a/b", "a@b", "a\x00.b", "a\x1b.b", "example.com:443", "\xff.com",
	"fe80::1%eth0", "2130706433", "010.0.0.1", "127.1", "0x7f000001", "127.0.0.0x1", "1.2.3.4.5",
	strings.Repeat("a", 64) + ".com", strings.Repeat("abc.", 64) + "com",
}

func TestNormalizeHost(t *testing.T) {
	for host, want := range normalHosts {
		if got, err := NormalizeHost(host); got != want || err != nil {
			t.Errorf("NormalizeHost(%q) = %q, %v; want %q", host, got, err, want)
		}
	}
	for _, host := range badHosts {
		if got, err := NormalizeHost(host); err == nil {
			t.Errorf("NormalizeHost(%q) = %q, want an error", host, got)
		}
	}
}

func TestSplitHostPort(t *testing.T) {
	if host, port, err := SplitHostPort("[::1]:8000"); host != Localhost || port != 8000 || err != nil {
		t.Errorf("got %q, %d, %v", host, port, err)
	}
	for _, bad := range []string{"example.com", "example.com:0", "example.com:65536", "example.com:https", ":443", "::1:80"} {
		if _, _, err := SplitHostPort(bad); err == nil {
			t.Errorf("%q is accepted", bad)
		}
	}
}

func FuzzNormalizeHost(f *testing.F) {
	for host := range normalHosts {
		f.Add(host)
	}
	for _, host := range badHosts {
		f.Add(host)
	}
	f.Fuzz(func(t *testing.T, host string) {
		normal, err := NormalizeHost(host)
		if err != nil {
			return
		}
		if normal == "" || strings.Trim(normal, "abcdefghijklmnopqrstuvwxyz0123456789-_.:") != "" {
			t.Errorf("%q becomes %q, which is not a plain host", host, normal)
		}
		if again, err := NormalizeHost(normal); again != normal || err != nil {
			t.Errorf("%q becomes %q, and then %q, %v", host, normal, again, err)
		}
	})
}
