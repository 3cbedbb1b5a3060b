// Package amend changes a base policy as the flags of `policy update` ask.
package amend

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Request holds the flags as they were typed.
type Request struct {
	AddEndpoints, Binaries       []string
	RuleName                     string
	RemoveEndpoints, RemoveRules []string
	AddAllows, AddDenies         []string
}

// Amendment is a checked [Request].
type Amendment struct {
	network     policy.Network
	rules       []*sandboxv1.NetworkPolicyRule
	byName      bool
	removeRules []string
	remove      []destination
	requests    []requestRule
}

type destination struct {
	host  string // as rules have it, wildcards included
	ports policy.PortRange
}

func (d destination) String() string { return ruletext.Endpoint(d.host, d.ports) }

// isIn reports whether an endpoint has the host, and any of the ports.
func (d destination) isIn(e *sandboxv1.NetworkEndpoint) bool {
	return folded(e.GetHost()) == folded(d.host) && slices.ContainsFunc(policy.PortsOf(e), d.ports.Overlaps)
}

// isWithin reports whether an endpoint has the host, and all of the ports.
func (d destination) isWithin(e *sandboxv1.NetworkEndpoint) bool {
	return d.isIn(e) && len(without([]policy.PortRange{d.ports}, policy.PortsOf(e)...)) == 0
}

// without returns what is left of some ports when others are taken out.
func without(ports []policy.PortRange, others ...policy.PortRange) []policy.PortRange {
	for _, other := range others {
		var rest []policy.PortRange
		for _, r := range ports {
			rest = append(rest, r.Without(other)...)
		}
		ports = rest
	}
	return ports
}

// folded gives the spellings of the host's loopback one form.
func folded(host string) string {
	if normal, err := policy.NormalizeHost(host); err == nil {
		return normal
	}
	return host
}

type requestRule struct {
	destination
	method, path string
	deny         bool
}

// Parse checks what can be checked without the policy.
func (r Request) Parse(network policy.Network) (a Amendment, err error) {
	a = Amendment{network: network, byName: r.RuleName != "", removeRules: r.RemoveRules}
	switch adds := len(r.AddEndpoints) > 0; {
	case !adds && (len(r.Binaries) > 0 || r.RuleName != ""):
		return a, errors.New("--binary and --rule-name go with --add-endpoint")
	case adds && len(r.Binaries) == 0:
		return a, errors.New("say which program may reach the endpoint with --binary PATH; '/**' means every program")
	case !adds && len(r.RemoveEndpoints)+len(r.RemoveRules)+len(r.AddAllows)+len(r.AddDenies) == 0:
		return a, errors.New("say what to change: --add-endpoint, --remove-endpoint, --remove-rule, --add-allow or --add-deny")
	}
	var binaries []*sandboxv1.NetworkBinary
	for _, binary := range r.Binaries {
		if !path.IsAbs(binary) && !strings.HasPrefix(binary, "**") && !policy.IsAnchored(binary) {
			return a, fmt.Errorf("--binary %q: want a full path, such as /usr/bin/curl", binary)
		}
		if !policy.IsAnchored(binary) { // cleaning would drop its ./
			binary = path.Clean(binary)
		}
		binaries = append(binaries, &sandboxv1.NetworkBinary{Path: binary})
	}
	for _, spec := range r.AddEndpoints {
		to, endpoint, err := a.parseEndpoint(spec)
		switch {
		case err != nil:
			return a, fmt.Errorf("--add-endpoint %q: %w", spec, err)
		case !a.byName || len(a.rules) == 0:
			a.rules = append(a.rules, &sandboxv1.NetworkPolicyRule{
				Name: cmp.Or(r.RuleName, text.RuleName(to.host, to.ports.First)), Binaries: binaries,
			})
		}
		last := a.rules[len(a.rules)-1]
		last.Endpoints = append(last.Endpoints, endpoint)
	}
	for _, spec := range r.RemoveEndpoints {
		to, rest, err := a.parseDestination(spec)
		if err != nil || rest != "" {
			return a, fmt.Errorf("--remove-endpoint %q: %w", spec, cmp.Or(err, errors.New("want only HOST:PORT")))
		}
		a.remove = append(a.remove, to)
	}
	for i, spec := range slices.Concat(r.AddAllows, r.AddDenies) {
		to, rest, err := a.parseDestination(spec)
		method, glob, _ := strings.Cut(rest, ":")
		if err != nil || method == "" || (!strings.HasPrefix(glob, "/") && glob != "**") {
			return a, fmt.Errorf("the request rule %q: %w", spec,
				cmp.Or(err, errors.New("want HOST:PORT:METHOD:GLOB, such as example.com:443:GET:/v1/**")))
		}
		a.requests = append(a.requests, requestRule{to, strings.ToUpper(method), glob, i >= len(r.AddAllows)})
	}
	return a, nil
}

func (a Amendment) parseDestination(spec string) (to destination, rest string, err error) {
	spec = strings.TrimSpace(spec)
	hostEnd := 0
	if strings.HasPrefix(spec, "[") {
		hostEnd = strings.Index(spec, "]") + 1
	}
	tail, rest, _ := strings.Cut(spec[hostEnd:], ":")
	host := spec[:hostEnd] + tail
	portText, rest, _ := strings.Cut(rest, ":")
	ports, err := policy.ParsePortRange(portText)
	if err != nil || host == "" {
		return to, "", errors.New("want HOST:PORT at its start, such as example.com:443, localhost:6990-7010 or [2001:db8::1]:443")
	}
	rule := &sandboxv1.NetworkPolicyRule{Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: uint32(ports.First)}}}
	normal, _, err := policy.Normalize(&sandboxv1.SandboxPolicy{NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{"new": rule}}, a.network)
	if err != nil {
		return to, "", errors.New(strings.TrimPrefix(err.Error(), `rule "new": `))
	}
	return destination{normal.GetNetworkPolicies()["new"].GetEndpoints()[0].GetHost(), ports}, rest, nil
}

func (a Amendment) parseEndpoint(spec string) (destination, *sandboxv1.NetworkEndpoint, error) {
	to, rest, err := a.parseDestination(spec)
	if err != nil {
		return to, nil, err
	}
	parts := append(strings.SplitN(strings.ToLower(rest), ":", 4), "", "", "")
	e := &sandboxv1.NetworkEndpoint{Host: to.host, Access: parts[0], Protocol: parts[1], Enforcement: parts[2]}
	policy.SetPorts(e, to.ports)
	if !slices.Contains([]string{"", "read-only", "read-write", "full", "none"}, e.Access) {
		return to, nil, fmt.Errorf("unknown access %q; want read-only, read-write, full or none", e.Access)
	}
	for option := range strings.FieldsFuncSeq(parts[3], func(r rune) bool { return r == ',' || r == ' ' }) {
		switch addresses, isRange := strings.CutPrefix(option, "allowed-ip="); {
		case isRange:
			e.AllowedIps = append(e.AllowedIps, addresses)
		case option == "websocket-credential-rewrite":
			e.WebsocketCredentialRewrite = true
		case option == "request-body-credential-rewrite":
			e.RequestBodyCredentialRewrite = true
		case option == "allow-uninspected-credentials":
			e.AllowUninspectedCredentials = true
		default:
			return to, nil, fmt.Errorf("unknown option %q; want allowed-ip=CIDR, or another that --help lists", option)
		}
	}
	return to, e, nil
}
