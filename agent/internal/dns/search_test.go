package dns

import (
	"strings"
	"testing"
)

func TestSearchDomainsGetIntoNoProposal(t *testing.T) {
	pod := ReadSearch(strings.NewReader("search shop.svc.cluster.local svc.cluster.local Cluster.Local.\noptions ndots:5\n"))
	oneDot := ReadSearch(strings.NewReader("search cluster.local"))
	for name, want := range map[string]bool{
		"api.example.com.shop.svc.cluster.local": true, "api.example.com.cluster.local": true,
		"db.shop.svc.cluster.local.svc.cluster.local": true, "api.example.com": false, "db.shop.svc.cluster.local": false,
	} {
		if pod.IsGuess(name) != want || oneDot.IsGuess(name) {
			t.Errorf("%s: want %v", name, want)
		}
	}
}
