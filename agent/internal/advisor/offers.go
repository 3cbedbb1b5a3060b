package advisor

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/publicsuffix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	siblingsForAWildcard = 5
	maxGroups            = 2000
)

// Strangers get names under these, although the Public Suffix List does not say so of them all.
var sharedDomains = []string{
	"aliyuncs.com", "amazonaws.com", "amazoncognito.com", "atlassian.net", "auth0.com", "azure.com", "azure.net", "azurecr.io", "backblazeb2.com",
	"cloudflarestorage.com", "digitaloceanspaces.com", "force.com", "gitbook.io", "githubusercontent.com", "glitch.me", "googleapis.com",
	"googleusercontent.com", "hf.space", "jfrog.io", "medium.com", "modal.run", "myshopify.com", "nip.io", "okta.com", "pkg.dev", "run.app",
	"salesforce.com", "sentry.io", "sharepoint.com", "slack.com", "sourceforge.net", "sslip.io", "substack.com", "tumblr.com", "windows.net",
	"wordpress.com", "zendesk.com",
}

// HasOneOwner reports whether all the names directly under a domain are one party's.
func HasOneOwner(domain string) bool {
	suffix, _ := publicsuffix.PublicSuffix("x." + domain)
	_, err := policy.NormalizeHost("x." + domain) // the end of an address is no domain
	return err == nil && len(suffix) < len(domain) && !isUnder(domain, sharedDomains) && dropSite(domain) == ""
}

// What changes in a path with each build or version: a store's hash, a temporary name, a digest, a number.
var changing = regexp.MustCompile(`\b[0-9a-z]{32}\b|\btmp\.?\w{6,}|\b[0-9a-f]{7,}\b|\d+(\.\d+)*`)

// A group is the denials that one wider rule would cover.
type group struct {
	members []access.Key
	// closed means that it has been offered, or that a reviewer has rejected a member.
	closed bool
}

// Offers gathers a sandbox's proposals into groups. The zero value is ready. It is not safe for concurrent use.
type Offers struct{ groups map[access.Key]*group }

// IsPlain is false where a wider rule would have to guess at addresses, or would drop request rules.
func IsPlain(proposal *openshellv1.PolicyChunk) bool {
	endpoints := proposal.GetProposedRule().GetEndpoints()
	if proposal.GetOrigin() != apiconst.FromDenial || len(endpoints) != 1 {
		return false
	}
	return len(endpoints[0].GetAllowedIps()) == 0 && policy.ProtocolOf(endpoints[0]) == ""
}

// widenings returns the wider keys that a proposal falls under.
func widenings(proposal *openshellv1.PolicyChunk) (wider []access.Key) {
	key := KeyOf(proposal)
	if !IsPlain(proposal) {
		return nil
	}
	if _, domain, _ := strings.Cut(key.Host, "."); HasOneOwner(domain) {
		wider = append(wider, access.Key{Host: "*." + domain, Port: key.Port, Program: key.Program})
	}
	if shape := changing.ReplaceAllLiteralString(key.Program, "*"); shape != key.Program {
		wider = append(wider, access.Key{Host: key.Host, Port: key.Port, Program: shape})
	}
	return wider
}

// KeyOf returns what a proposal is about.
func KeyOf(proposal *openshellv1.PolicyChunk) access.Key {
	if proposal.GetKind() == apiconst.Capability {
		return access.Key{Capability: proposal.GetCapability()}
	}
	if apiconst.IsFileKind(proposal.GetKind()) {
		return access.Key{File: access.FileOf(proposal.GetKind(), proposal.GetAccess(), proposal.GetPath())}
	}
	key := access.Key{Host: proposal.GetHost(), Port: uint16(proposal.GetPort()), Program: proposal.GetBinary()}
	if endpoints := proposal.GetProposedRule().GetEndpoints(); len(endpoints) > 0 {
		return key.For(access.RequestOf(endpoints[0]))
	}
	return key
}

// MayWiden reports whether a proposal could ever be part of an offer.
func MayWiden(proposal *openshellv1.PolicyChunk) bool { return len(widenings(proposal)) > 0 }

// Note adds a proposal with its status, and returns the keys of its groups.
func (o *Offers) Note(proposal *openshellv1.PolicyChunk, status string) (keys []access.Key) {
	for _, wider := range widenings(proposal) {
		if o.groups == nil {
			o.groups = map[access.Key]*group{}
		}
		if o.groups[wider] == nil && len(o.groups) < maxGroups {
			o.groups[wider] = &group{}
		}
		if g := o.groups[wider]; g != nil {
			if len(g.members) < siblingsForAWildcard && !slices.Contains(g.members, KeyOf(proposal)) {
				g.members = append(g.members, KeyOf(proposal))
			}
			g.closed = g.closed || status == apiconst.Rejected
			keys = append(keys, wider)
		}
	}
	return keys
}

// Ready returns the offer for a group once it is large enough, and otherwise nil.
func (o *Offers) Ready(ctx context.Context, m Mapper, engine *policy.Engine, wider access.Key) *openshellv1.PolicyChunk {
	g, byHost := o.groups[wider], strings.HasPrefix(wider.Host, "*.")
	if g.closed || len(g.members) < 2 || (byHost && len(g.members) < siblingsForAWildcard) {
		return nil
	}
	g.closed = true
	var seen []string
	for _, member := range g.members {
		seen = append(seen, map[bool]string{true: member.Host, false: member.Program}[byHost])
	}
	why := fmt.Sprintf("One rule in place of those for %s, and for their siblings to come.", text.Abridged(seen))
	if !byHost {
		wider.Program = globFor(seen)
		why = fmt.Sprintf("The program's path changes with each build or version: %s. This rule would outlast that.", text.Abridged(seen))
	}
	return m.Offer(ctx, engine, wider, text.Printable(why), g.members...)
}

// globFor takes paths that differ only in what changes, and keeps each such part that they share.
func globFor(paths []string) string {
	var b strings.Builder
	for i, between := range changing.Split(paths[0], -1) {
		b.WriteString(strings.NewReplacer(`\`, `\\`, "?", `\?`).Replace(between))
		parts := changing.FindAllString(paths[0], -1)
		if i == len(parts) {
			break
		}
		if slices.ContainsFunc(paths, func(path string) bool { return changing.FindAllString(path, -1)[i] != parts[i] }) {
			parts[i] = "*"
		}
		b.WriteString(parts[i])
	}
	return regexp.MustCompile(`\*+`).ReplaceAllString(b.String(), "*")
}

// Offer returns a proposal that is wider than what was seen, or nil unless it covers all of that.
func (m Mapper) Offer(ctx context.Context, engine *policy.Engine, wider access.Key, why string, seen ...access.Key) *openshellv1.PolicyChunk {
	name := text.RuleName(strings.Replace(wider.Host, "*", "any", 1), wider.Port)
	normal, _, err := policy.Normalize(&sandboxv1.SandboxPolicy{NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{name: {
		Endpoints: []*sandboxv1.NetworkEndpoint{{Host: wider.Host, Port: uint32(wider.Port)}}, Binaries: []*sandboxv1.NetworkBinary{{Path: wider.Program}},
	}}}, m.Site)
	if err != nil {
		return nil
	}
	rule, denied := normal.GetNetworkPolicies()[name], make([]policy.Connection, len(seen))
	for i, key := range seen {
		denied[i] = policy.Connection{Host: key.Host, Port: key.Port, Program: key.Program}
	}
	result, fixes := m.Replay(ctx, engine, rule, nil, denied...)
	if !fixes || result == alreadyAllowed {
		return nil
	}
	proposal := &openshellv1.PolicyChunk{
		RuleName: name, ProposedRule: rule, Origin: apiconst.Offered, Host: wider.Host, Port: uint32(wider.Port), Binary: wider.Program,
		Rationale: why, ValidationResult: result, TotalHits: new(int64(0)),
	}
	findings.Add(proposal, programRisks(wider.Program)...)
	return proposal
}
