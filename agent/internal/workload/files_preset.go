package workload

import (
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// approves reports whether the policy has a preset's rule.
func (r fileRules) approves(rule string) bool { return rule != "" && r.network[rule] != nil }

// presetNests reports whether the run starts a coding agent whose preset is approved, and has inner sandboxes.
func (l *launch) presetNests(snapshot *enforce.Snapshot) bool {
	preset := l.request.GetFiles().GetPreset()
	return preset.GetNested() && rulesOf(snapshot, l.request.GetMode()).approves(preset.GetRule())
}

// chooseLogin gives the run the login of the coding agent that it starts, if the preset is approved.
// It is no grant of the sandbox, which every command there would have.
func (f *fileLaunch) chooseLogin() {
	preset := f.request.GetFiles().GetPreset()
	if f.setup.Mode != fileview.Host && len(preset.GetLogin()) > 0 && f.rules.approves(preset.GetRule()) {
		f.setup.Login, f.setup.LoginKeys = policy.ResolvePath(string(preset.GetLogin()), f.setup.Home, ""), preset.GetLoginKeys()
		f.setup.LoginTokens, f.setup.TokenURLs = preset.GetTokens(), preset.GetTokenUrls()
	}
}

// followPreset copies a login that has changed, or carries out a revoke. An error means that the run may still have the login.
func (r *run) followPreset(rules fileRules) error {
	if rules.approves(r.files.presetRule) {
		_ = r.files.view.SyncLogin() // the next second tries again, and the run's end tells of what still fails
		return nil
	}
	err := r.files.view.RevokeLogin()
	if r.setup.GetNesting() == agentv1.Nesting_NESTING_BY_PRESET {
		r.endCommand("its preset was revoked, and with it the inner sandboxes")
	}
	return err
}

// endLogin brings the run's last login to the host.
func (r *run) endLogin() {
	problem, err := r.files.view.EndLogin()
	r.env.warn("a login stays in a private copy", err)
	if problem != nil {
		r.reports.FileWarnings([]string{text.Printable(problem.Error())})
	}
}
