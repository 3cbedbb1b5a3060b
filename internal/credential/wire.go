package credential

import agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"

// ToWire returns hosts as the agent is told of them.
func ToWire(hosts []Host) (bound []*agentv1.BoundHost) {
	for _, h := range hosts {
		bound = append(bound, &agentv1.BoundHost{Name: h.Name, Port: uint32(h.Port)})
	}
	return bound
}

// FromWire is the inverse of ToWire.
func FromWire(bound []*agentv1.BoundHost) (hosts []Host) {
	for _, h := range bound {
		hosts = append(hosts, Host{h.GetName(), uint16(h.GetPort())})
	}
	return hosts
}
