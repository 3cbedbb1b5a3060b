package enforce

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Snapshot is a policy that has been loaded, with what reviewers have rejected. It does not change.
type Snapshot struct {
	Version, RejectionsVersion uint32
	Hash                       string
	// Policy leaves out the timed rules that had ended when it was loaded, and the key files.
	Policy *sandboxv1.SandboxPolicy
	// BaseFiles is the base policy's key files, or nil. Its paths are not resolved.
	BaseFiles *sandboxv1.FileRules
	// UserFiles has those of BaseFiles that are from the user's own policy file, or is nil.
	UserFiles *sandboxv1.FileRules
	// FileGrants are the approvals in force for files and sockets. No path is both hidden and opened in it.
	FileGrants []*sandboxv1.FileGrant
	Engine     *policy.Engine
	// Ceiling is nil, or a later policy that could not be loaded. What it does not allow is denied too.
	Ceiling *sandboxv1.SandboxPolicy
	// CredentialEndpoints are those of Policy that bear on secrets.
	CredentialEndpoints []*sandboxv1.NetworkEndpoint
	// YAML returns Policy as a file.
	YAML func() ([]byte, error)

	lasting *sandboxv1.SandboxPolicy
	timed   []*sandboxv1.TimedRule
	files   fileParts
	// nextExpiry is the earliest end among timed and files, or zero.
	nextExpiry time.Time
	// programs are the distinct paths that the rules give.
	programs []string
	// providers has the names that credential_binding gives.
	providers  map[string]bool
	rejections map[access.Key][]*sandboxv1.Refusal
	// quiet is nil, or the engine of the rejected rules whose programs are patterns.
	quiet *policy.Engine
	// ceiling is the engine of Ceiling.
	ceiling *policy.Engine
	// replaced is closed when another snapshot takes its place.
	replaced chan struct{}
}

// withPolicy returns a copy with another policy, less the timed rules and grants that have ended.
func (s Snapshot) withPolicy(lasting *sandboxv1.SandboxPolicy, timed []*sandboxv1.TimedRule, files fileParts, site policy.Network) (*Snapshot, error) {
	if lasting == nil {
		return nil, errors.New("the revision holds no policy")
	}
	if err := files.check(); err != nil {
		return nil, err
	}
	s.lasting, s.timed, s.nextExpiry = lasting, nil, time.Time{}
	s.setFiles(files)
	var rules []*sandboxv1.NetworkPolicyRule
	for _, rule := range timed {
		if s.noteExpiry(time.UnixMilli(rule.GetExpiresAtMs())) {
			rules, s.timed = append(rules, rule.GetRule()), append(s.timed, rule)
		}
	}
	merged := lasting
	if len(rules) > 0 {
		merged = policy.Merge(lasting, rules)
	}
	normal, _, err := policy.Normalize(merged, site)
	if err != nil {
		return nil, err
	}
	s.Policy, s.programs = normal, programsOf(normal)
	s.noteCredentials()
	s.YAML = sync.OnceValues(func() ([]byte, error) { return policy.EncodeYAML(normal) })
	s.Engine, err = policy.NewEngine(normal, site)
	return &s, err
}

// noteExpiry reports whether an end is still to come, and if so brings nextExpiry forward to it.
func (s *Snapshot) noteExpiry(end time.Time) bool {
	if !end.After(time.Now()) {
		return false
	}
	if s.nextExpiry.IsZero() || end.Before(s.nextExpiry) {
		s.nextExpiry = end
	}
	return true
}

func programsOf(p *sandboxv1.SandboxPolicy) []string {
	programs := map[string]struct{}{}
	for _, rule := range p.GetNetworkPolicies() {
		for _, binary := range rule.GetBinaries() {
			programs[binary.GetPath()] = struct{}{}
		}
	}
	return slices.Collect(maps.Keys(programs))
}

func (s Snapshot) withRejections(version uint32, rejections []*sandboxv1.Refusal, site policy.Network) *Snapshot {
	s.quiet = quietEngine(rejections, site)
	s.RejectionsVersion, s.rejections = version, map[access.Key][]*sandboxv1.Refusal{}
	for _, rejection := range rejections {
		key := access.Key{Host: rejection.GetHost(), Port: uint16(rejection.GetPort()), Program: rejection.GetBinary()}
		key.File = access.FileOf(rejection.GetKind(), rejection.GetAccess(), rejection.GetPath())
		key.Capability = rejection.GetCapability()
		key = key.For(access.RequestOf(rejection.GetOperation()))
		s.rejections[key] = append(s.rejections[key], rejection)
	}
	return &s
}

// Config returns what [Enforcer.Load] and [Enforcer.LoadRejections] need to make the snapshot again.
func (s *Snapshot) Config() *sandboxv1.GetSandboxConfigResponse {
	return &sandboxv1.GetSandboxConfigResponse{
		Version: s.Version, PolicyHash: s.Hash, LastingPolicy: s.lasting, TimedRules: s.timed,
		BaseFiles: s.files.base, UserFiles: s.files.user, FileGrants: s.files.grants, NestedUntilMs: s.files.nestedUntilMs,
		RefusalsVersion: s.RejectionsVersion, Refusals: slices.Concat(slices.Collect(maps.Values(s.rejections))...),
	}
}

func (s *Snapshot) hasExpiredRule() bool {
	return !s.nextExpiry.IsZero() && !time.Now().Before(s.nextExpiry)
}

// decide asks the engine. Under a ceiling, the stricter of the two answers counts.
func (s *Snapshot) decide(c policy.Connection) (policy.Decision, error) {
	// An attempt is judged, and so counted, also if its client has left.
	decision, err := s.Engine.Decide(context.Background(), c)
	if err != nil || s.ceiling == nil || !decision.Allows() {
		return decision, err
	}
	later, err := s.ceiling.Decide(context.Background(), c)
	if later.Allows() && later.Protocol == policy.REST { // or a WebSocket that the first filters would be relayed raw
		later.Protocol = cmp.Or(decision.Protocol, later.Protocol)
	}
	if !later.Allows() || (later.Inspection == policy.Enforced && !later.SkipsTLS) {
		return later, err
	}
	return decision, nil
}

// mayBeTimed reports whether a timed rule might be what allows a host and port.
func (s *Snapshot) mayBeTimed(host string, port uint16) bool {
	for _, timed := range s.timed {
		for _, e := range timed.GetRule().GetEndpoints() {
			mayMatch := e.GetHost() == host || e.GetHost() == "" || strings.Contains(e.GetHost(), "*")
			if mayMatch && policy.HasPort(e, port) {
				return true
			}
		}
	}
	return false
}

// rejectsRequest reports whether a reviewer has rejected the proposal for a request.
func (s *Snapshot) rejectsRequest(key access.Key, request access.Request) bool {
	if request.Operation.IsSet() {
		return len(s.rejections[key.For(request)]) > 0
	}
	general, _ := request.General()
	for _, rejection := range s.rejections[key] {
		for _, rule := range rejection.GetRequests() {
			if general.Method == rule.GetAllow().GetMethod() && general.Path == rule.GetAllow().GetPath() {
				return true
			}
		}
	}
	return false
}

// rejectsConnection reports whether a reviewer has rejected a connection or, if only some
// addresses stand in its way, each of those.
func (s *Snapshot) rejectsConnection(key access.Key, addresses []netip.Addr) bool {
	var rejected []string
	for _, rejection := range s.rejections[key] {
		if len(addresses) == 0 && !rejection.GetFollowUp() {
			return true
		}
		rejected = append(rejected, rejection.GetHost())
		rejected = append(rejected, rejection.GetAllowedIps()...)
	}
	isUndecided := func(ip netip.Addr) bool { return !slices.Contains(rejected, ip.String()) }
	return len(addresses) > 0 && !slices.ContainsFunc(addresses, isUndecided)
}
