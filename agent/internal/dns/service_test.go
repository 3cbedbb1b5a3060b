package dns

import (
	"testing"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/internal/access"
)

func TestOnlyAnAuthorizedServiceIsLookedUp(t *testing.T) {
	f := newFixture()
	f.AuthorizeLookUp = func(asker access.Subject, host string, port uint16) bool {
		return asker.Program == "/mongosh" && host == "cluster.example.com" && port == 27017
	}
	service, options := pack(question("_mongodb._tcp.cluster.example.com.", dns.TypeSRV)), pack(question("cluster.example.com.", dns.TypeTXT))
	isSentOut := func(query []byte, asker *access.Subject) bool {
		_, forward := f.answer(query, asker, nil)
		return forward != nil
	}
	if reply, forward := f.answer(service, nil, nil); !reply.Truncated || forward != nil {
		t.Error("a datagram must be sent back to TCP, and no further")
	}
	if isSentOut(service, &access.Subject{Program: "/other"}) || isSentOut(options, nil) {
		t.Error("a denied name was sent out")
	}
	if !isSentOut(service, &access.Subject{Program: "/mongosh"}) || !isSentOut(options, nil) {
		t.Error("an allowed service, or its options, got no answer")
	}
}
