package link

import (
	"context"
	"fmt"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// load reports whether anything was new.
func (f *Feed) load(ctx context.Context, config *sandboxv1.GetSandboxConfigResponse) (isNew bool, err error) {
	f.loading.Lock()
	defer f.loading.Unlock()
	if f.isPast(config) {
		// A push may have overtaken it, or the database was restored. What the gateway says now settles that.
		ctx, cancel := context.WithTimeout(ctx, recheckTimeout)
		defer cancel()
		if config, err = f.link.Gateway.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: f.sandbox.ID}); err != nil {
			return false, err
		}
	}
	wentBack := f.isPast(config)
	if wentBack {
		f.link.log().Warn("the gateway has gone back to an earlier state", "sandbox", f.sandbox.Name, "from", f.tried, "to", config.GetVersion())
	}
	// A revoked chunk must be known as rejected by the time that it is denied, or it would be held or learned.
	if isNew = wentBack || config.GetRefusalsVersion() > f.sandbox.Revision().RefusalsVersion; isNew {
		f.sandbox.LoadRefusals(config)
	}
	if wentBack || config.GetVersion() > f.tried {
		f.loadPolicy(config)
		isNew = true
	}
	if isNew {
		f.events.Loaded()
	}
	return isNew, nil
}

// isPast reports whether config cannot have come after what is loaded.
func (f *Feed) isPast(config *sandboxv1.GetSandboxConfigResponse) bool {
	return config.GetVersion() < f.tried || config.GetRefusalsVersion() < f.sandbox.Revision().RefusalsVersion ||
		(config.GetVersion() == f.tried && config.GetPolicyHash() != f.triedHash)
}

func (f *Feed) loadPolicy(config *sandboxv1.GetSandboxConfigResponse) {
	f.tried, f.triedHash = config.GetVersion(), config.GetPolicyHash()
	failures := f.link.Registry.Metrics.ReloadFailures.WithLabelValues(f.sandbox.Name) // shows as 0 until then
	if f.loadErr = f.sandbox.Load(config); f.loadErr != nil {
		f.loadErr = fmt.Errorf("policy version %d cannot be loaded: %w", f.tried, f.loadErr)
		failures.Inc()
		f.link.log().Error("policy not loaded", "sandbox", f.sandbox.Name, "error", f.loadErr)
		return
	}
	f.link.log().Info("policy loaded", "sandbox", f.sandbox.Name, "version", f.tried)
	f.policyChanged.Store(true)
}

func (f *Feed) acknowledge(ctx context.Context) error {
	report := &openshellv1.ReportPolicyStatusRequest{SandboxId: f.sandbox.ID, AgentId: f.link.AgentID, Status: openshellv1.PolicyStatus_POLICY_STATUS_LOADED}
	report.RefusalsVersion = f.sandbox.Revision().RefusalsVersion
	f.loading.Lock()
	if report.Version = f.tried; f.loadErr != nil {
		report.Status, report.LoadError = openshellv1.PolicyStatus_POLICY_STATUS_FAILED, f.loadErr.Error()
	}
	f.loading.Unlock()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := f.link.Gateway.ReportPolicyStatus(ctx, report)
	return err
}
