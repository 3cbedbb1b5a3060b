package cli

import (
	"errors"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/internal/tty"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// awaitUndo waits until git's files are safe again after a run that has given no result, if its command may have started.
func (r *runner) awaitUndo(cause error, w *runWatch, sandbox, id string) {
	if !errors.Is(cause, tty.ErrVanished) {
		return
	}
	summary := r.summarize(w, sandbox)
	r.undoAlone(summary, id)
	r.tellOfFileWarnings(summary.GetFileWarnings())
}

// undoAlone does the agent's last check of git's files, if no summary says that the agent has.
func (r *runner) undoAlone(summary *agentv1.RunSummary, id string) {
	if summary != nil {
		return
	}
	inst, err := r.instance()
	var warnings []string
	if err == nil {
		warnings, err = agent.UndoAlone(inst, id)
	}
	r.tellOfFileWarnings(warnings)
	if err != nil {
		r.notice("warning: what the command has done to git's settings and hooks is not undone (%v); before you use git here, run: sudo %s",
			err, r.commandLine("up", "--detach"))
	}
}

// tellOfFileWarnings is not silenced by --quiet.
func (r *runner) tellOfFileWarnings(warnings []string) {
	for _, warning := range warnings {
		r.notice("warning: %s", warning)
	}
}
