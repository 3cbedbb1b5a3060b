package policy

import (
	"strings"
	"testing"
)

func TestConfidence(t *testing.T) {
	for _, c := range []struct {
		denials        int64
		port           uint16
		addressRefused bool
		want           float32
	}{
		{1, 7000, false, 0.5}, {2, 443, false, 0.65}, {3, 443, false, 0.75}, {9, 7000, false, 0.6},
		{10, 7000, false, 0.7}, {1 << 40, 5432, false, 0.85}, {1, 443, true, 0.45}, {1, 7000, true, 0.3},
	} {
		if got := Confidence(c.denials, c.port, c.addressRefused); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestSecurityNotes(t *testing.T) {
	for endpoint, want := range map[string]string{
		"host: 10.example.com, port: 443":                   "",
		"host: 172.32.0.1, port: 443":                       "",
		"host: a.test, port: 443, allowed_ips: [8.8.8.8]":   "",
		"host: 100.64.0.1, port: 443":                       "private",
		`host: "fd00::1", port: 443`:                        "private",
		"host: a.test, port: 443, allowed_ips: [8.0.0.0/6]": "private",
		"host: 127.0.0.1, port: 8000":                       "loopback",
		`host: "*.example.com", port: 443`:                  "wildcard",
		"port: 443, allowed_ips: [8.8.8.8]":                 "no host",
		"host: a.test, port: 5432":                          "PostgreSQL",
		"host: a.test, port: 6443":                          "control-plane",
		"host: a.test, port: 50000":                         "ephemeral",
	} {
		notes := SecurityNotes(mustParse(t, withEndpoint(endpoint)).GetNetworkPolicies()["r"], Network{})
		if len(notes) != min(len(want), 1) || !strings.Contains(strings.Join(notes, " "), want) {
			t.Errorf("%s: got %q, want %q", endpoint, notes, want)
		}
	}
}
