package advisor

import (
	"net/netip"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// OfferAddresses returns the follow-up for a host that was allowed for a pattern of programs, and has a private address.
func OfferAddresses(key access.Key, addresses []netip.Addr) *openshellv1.PolicyChunk {
	endpoint := &sandboxv1.NetworkEndpoint{Host: key.Host, Port: uint32(key.Port)}
	for _, address := range addresses {
		endpoint.AllowedIps = append(endpoint.AllowedIps, address.String())
	}
	return &openshellv1.PolicyChunk{
		RuleName: text.RuleName(key.Host, key.Port), Origin: apiconst.Offered, DenialStage: string(access.SSRF),
		TotalHits: new(int64(0)), Rationale: key.Host + " leads to a private address, which a rule must list.",
		ProposedRule: &sandboxv1.NetworkPolicyRule{
			Endpoints: []*sandboxv1.NetworkEndpoint{endpoint}, Binaries: []*sandboxv1.NetworkBinary{{Path: key.Program}},
		},
	}
}
