package gatewaysync

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A loader remembers the latest revision that was tried, whether it loaded or not. Its lock lets one load happen at a time.
type loader struct {
	sync.Mutex
	version uint32
	hash    string
	// err is read without the lock, so that a status waits for no load.
	err atomic.Pointer[error]
}

// LoadError says why the latest revision is not in force, or is nil.
func (s *Syncer) LoadError() error { return lastOr(&s.loader.err, nil) }

// requestForNews returns a request whose answer leaves out what is loaded.
func (s *Syncer) requestForNews() *sandboxv1.GetSandboxConfigRequest {
	s.loader.Lock()
	defer s.loader.Unlock()
	return &sandboxv1.GetSandboxConfigRequest{
		SandboxId: s.reports.ID, KnownVersion: s.loader.version, KnownRefusalsVersion: s.enforcer.Current().RejectionsVersion,
	}
}

// load puts a revision and its rejections in force, and reports whether anything was new.
func (s *Syncer) load(ctx context.Context, config *sandboxv1.GetSandboxConfigResponse) (isNew bool, err error) {
	s.loader.Lock()
	defer s.loader.Unlock()
	if s.isPast(config) {
		// A push may have overtaken it, or the database was restored. What the gateway says now settles that.
		ctx, cancel := context.WithTimeout(ctx, recheckTimeout)
		defer cancel()
		config, err = s.client.Gateway.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: s.reports.ID})
		if err != nil {
			return false, err
		}
	}
	wentBack := s.isPast(config)
	if wentBack {
		s.client.Logger.Warn("the gateway has gone back to an earlier state",
			"sandbox", s.reports.Name, "from", s.loader.version, "to", config.GetVersion())
	}
	hasNewRejections := wentBack || config.GetRefusalsVersion() > s.enforcer.Current().RejectionsVersion
	hasNewPolicy := wentBack || config.GetVersion() > s.loader.version
	// What was revoked must be known as rejected by the time that it is denied, or it would be held or learned.
	if hasNewRejections {
		s.enforcer.LoadRejections(config)
	}
	if hasNewPolicy {
		s.loadPolicy(config)
	}
	if hasNewRejections || hasNewPolicy {
		s.runs.PolicyChanged()
	}
	return hasNewRejections || hasNewPolicy, nil
}

// isPast reports whether config cannot have come after what is loaded.
func (s *Syncer) isPast(config *sandboxv1.GetSandboxConfigResponse) bool {
	isOtherPolicy := config.GetVersion() == s.loader.version && config.GetPolicyHash() != s.loader.hash
	return isOtherPolicy || config.GetVersion() < s.loader.version || config.GetRefusalsVersion() < s.enforcer.Current().RejectionsVersion
}

func (s *Syncer) loadPolicy(config *sandboxv1.GetSandboxConfigResponse) {
	name, version := s.reports.Name, config.GetVersion()
	s.loader.version, s.loader.hash = version, config.GetPolicyHash()
	failures := s.client.Metrics.ReloadFailures.WithLabelValues(name) // shows as 0 until then
	if err := s.enforcer.Load(config); err != nil {
		err = fmt.Errorf("policy version %d cannot be loaded: %w", version, err)
		s.loader.err.Store(&err)
		failures.Inc()
		s.client.Logger.Error("policy not loaded", "sandbox", name, "error", err)
		return
	}
	s.loader.err.Store(nil)
	s.client.Metrics.PolicyVersion.WithLabelValues(name).Set(float64(version))
	s.client.Logger.Info("policy loaded", "sandbox", name, "version", version)
	s.policyChanged.Store(true)
}

// acknowledge tells the gateway what is loaded. If that fails, the next poll tries again.
func (s *Syncer) acknowledge(ctx context.Context) {
	s.loader.Lock()
	report := &openshellv1.ReportPolicyStatusRequest{
		SandboxId: s.reports.ID, AgentId: s.client.AgentID, Status: openshellv1.PolicyStatus_POLICY_STATUS_LOADED,
		Version: s.loader.version, RefusalsVersion: s.enforcer.Current().RejectionsVersion,
	}
	if err := s.LoadError(); err != nil {
		report.Status, report.LoadError = openshellv1.PolicyStatus_POLICY_STATUS_FAILED, err.Error()
	}
	s.loader.Unlock()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := s.client.Gateway.ReportPolicyStatus(ctx, report)
	s.unacknowledged.Store(err != nil)
}
