package policy

import (
	"net/netip"
	"testing"
)

func expectClasses(t *testing.T, network Network, classes map[Class][]string) {
	t.Helper()
	for want, addresses := range classes {
		for _, address := range addresses {
			if got := network.Classify(netip.MustParseAddr(address)); got != want {
				t.Errorf("%s is %s, want %s", address, got, want)
			}
		}
	}
}

func TestClassify(t *testing.T) {
	expectClasses(t, Network{}, map[Class][]string{
		Public: {
			"8.8.8.8", "172.15.255.255", "172.32.0.1", "100.63.255.255", "100.128.0.0", "198.20.0.0", "2606:4700::1",
			"::ffff:8.8.8.8", "64:ff9b::808:808", "2002:808:808::1",
		},
		Private: {
			"10.0.0.1", "172.16.0.0", "172.31.255.255", "192.168.1.1", "100.64.0.1", "127.0.0.1", "127.9.9.9", "::1",
			"fd00::1", "fec0::1", "203.0.113.10", "2001:db8::1", "240.0.0.1", "2001::1", "64:ff9b:1::1", "::10.0.0.1",
			"::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:7f00:1::",
		},
		Never: {
			"0.0.0.0", "0.1.2.3", "::", "169.254.169.254", "fe80::1", "fe80::1%eth0", "224.0.0.1", "ff02::1", "255.255.255.255",
			"100.100.100.200", "168.63.129.16", "fd00:ec2::254", "198.18.0.1", "198.19.255.255",
			"::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::",
		},
	})
	if got := (Network{}).Classify(netip.Addr{}); got != Never {
		t.Errorf("no address at all is %s", got)
	}
}

func TestClassifyWithSiteSettings(t *testing.T) {
	network := Network{Public: prefixes("0.0.0.0/0", "2001:db8::/32"), StandIns: netip.MustParsePrefix("10.99.0.0/16")}
	expectClasses(t, network, map[Class][]string{
		Public:  {"203.0.113.10", "2001:db8::1", "198.18.0.1"},
		Private: {"127.0.0.1", "fd00::1"},
		Never:   {"169.254.169.254", "10.99.0.1"},
	})
}
