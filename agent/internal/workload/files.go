package workload

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/supervisor"
)

// runFiles is a command's view of the files, which follows the grants of its policy.
type runFiles struct {
	env           *shared
	view          *fileview.View
	callerUID     uint32
	socketsFolder string
	began         time.Time
	// given are the grants that no policy can take away. With isFixed, they are the only ones but for sockets.
	given   []access.File
	isFixed bool
	// presetRule is the rule without which the run loses its login and its inner sandboxes. It is empty if it has no preset.
	presetRule string
	// isRefreshing keeps the refreshes of a run from piling up behind a file system that hangs.
	isRefreshing atomic.Bool
	// hasGrants is true while the run has any, whether they are mounted or not.
	hasGrants atomic.Bool

	// mu lets one update happen at a time, and guards what follows.
	mu sync.Mutex
	// shared is what the supervisor has mounted. isUnknown means that an earlier agent told it.
	shared    fileview.Shared
	isUnknown bool
	// sockets are those of shared that the BPF security module lets through.
	sockets []bpf.SocketFile
	// copied are the latest grants of a nested run.
	copied []access.File
	// everShared has the path of each share so far.
	everShared sync.Map
}

func newRunFiles(env *shared, view *fileview.View, callerUID uint32, socketsFolder string) *runFiles {
	return &runFiles{env: env, view: view, callerUID: callerUID, socketsFolder: socketsFolder, began: time.Now()}
}

func (f *runFiles) record() *state.Files {
	return &state.Files{
		View: f.view.Record(), SocketsFolder: []byte(f.socketsFolder), BeganNs: f.began.UnixNano(), Fixed: f.isFixed,
		PresetRule: f.presetRule,
		Given:      recordsOf(f.given), Copied: recordsOf(f.copied),
	}
}

// recordsOf never returns nil.
func recordsOf(grants []access.File) []*state.Grant {
	records := []*state.Grant{}
	for _, grant := range grants {
		records = append(records, &state.Grant{Path: []byte(grant.Path), Use: string(grant.Use)})
	}
	return records
}

func grantsIn(records []*state.Grant) (grants []access.File) {
	for _, record := range records {
		grants = append(grants, access.File{Path: string(record.GetPath()), Use: access.Use(record.GetUse())})
	}
	return grants
}

// resumeFiles returns nil for a run that has no view: an attached workload, or a command of an earlier version.
func resumeFiles(env *shared, run *state.Run) (*runFiles, error) {
	record := run.GetFiles()
	if record == nil {
		return nil, nil
	}
	owner := privatecopy.Owner{SandboxID: cmp.Or(run.GetCopyId(), run.GetSandboxId()), UID: run.GetView().GetUid()}
	view, err := env.views.Resume(record.GetView(), owner, linksOf(run).Viewer, env.layout.stagingOpener(run.GetId()))
	if err != nil {
		return nil, err
	}
	f := newRunFiles(env, view, run.GetCallerUid(), string(record.GetSocketsFolder()))
	for _, path := range state.Strings(record.GetSockets()) {
		if file, err := socketFileAt(linksOf(run).Viewer, path); err == nil {
			f.sockets = append(f.sockets, file)
		}
	}
	f.began, f.isFixed, f.isUnknown = time.Unix(0, record.GetBeganNs()), record.GetFixed(), true
	f.presetRule = record.GetPresetRule()
	f.hasGrants.Store(f.presetRule != "")
	f.given, f.copied = grantsIn(record.GetGiven()), grantsIn(record.GetCopied())
	return f, nil
}

// followFileGrants starts once the run has a supervisor.
func (r *run) followFileGrants() (stop func()) {
	if r.files == nil {
		return func() {}
	}
	return r.enforcer.AddFollower(fileFollower{r})
}

// fileFollower has a run's shares follow its policy. It is an [enforce.Follower].
type fileFollower struct{ *run }

// Follow ends a run that may still have a share which the policy has taken away.
func (r fileFollower) Follow(*enforce.Snapshot) {
	const timeout = 3 * time.Second
	hadGrants := r.files.hasGrants.Load()
	ctx, cancel := context.WithTimeout(r.env.ctx, timeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- r.updateShares(ctx) }()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil || r.env.ctx.Err() != nil || !supervisor.Alive(r.env.layout.runFolder(r.id)) {
		return
	}
	r.env.Logger.Error("a run's files cannot follow its policy", "run", r.id, "ended", hadGrants, "error", err)
	if hadGrants {
		r.kill()
	}
}

// refreshShares mounts anew, in the background, the shared files that the host has replaced or made.
func (r *run) refreshShares() {
	if r.files == nil || !r.files.hasGrants.Load() || !r.files.isRefreshing.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer r.files.isRefreshing.Store(false)
		_ = r.updateShares(r.env.ctx) // nothing is revoked here, and the next second tries again
	}()
}

func (r *run) updateShares(ctx context.Context) error {
	f := r.files
	f.mu.Lock()
	defer f.mu.Unlock()
	rules := rulesOf(r.policy.Snapshot(), r.setup.GetMode())
	grants, _ := f.grants(rules)
	r.keepCopiedGrants(slices.Clone(grants))
	if err := r.followPreset(rules); err != nil {
		return err
	}
	next, err := f.view.Share(grants, f.socketsFolder)
	if err != nil {
		return err
	}
	for _, share := range next.Shares {
		f.everShared.Store(share[0].Path, true)
	}
	if err := r.allowSockets(next.Sockets); err != nil {
		return err
	}
	if f.isUnknown || !slices.EqualFunc(next.Shares, f.shared.Shares, slices.Equal) {
		r.guardShares(grants)
		f.isUnknown = true
		f.hasGrants.Store(true)
		problems, err := supervisor.SetShares(ctx, r.env.layout.runFolder(r.id), next.Shares)
		if err != nil {
			return err
		}
		for _, problem := range slices.Concat(next.Problems, problems) {
			r.env.Logger.Warn("a grant is not in force", "run", r.id, "error", problem)
		}
	}
	f.shared, f.isUnknown = next, false
	f.hasGrants.Store(len(grants) > 0 || f.presetRule != "")
	return nil
}

// allowSockets replaces the granted sockets that the BPF security module lets through.
func (r *run) allowSockets(paths []string) error {
	if !r.env.guardsSocketsByLSM {
		return nil
	}
	var next []bpf.SocketFile
	for _, path := range paths {
		if file, err := socketFileAt(r.links.Viewer, path); err == nil { // else it stays out of reach
			next = append(next, file)
		}
	}
	for _, file := range r.files.sockets {
		if !slices.Contains(next, file) {
			if err := r.env.hooks.ForbidSocket(r.cgroup, file); err != nil {
				return err
			}
		}
	}
	if !slices.Equal(r.files.sockets, next) {
		r.saveSockets(paths)
	}
	r.files.sockets = next
	for _, file := range next {
		r.env.warn("socket not let through", r.env.hooks.AllowSocket(r.cgroup, file))
	}
	return nil
}

// closeFiles does what is left after the caller has its summary.
func (r *run) closeFiles() {
	r.env.warn("private copy not settled", r.files.view.Settle())
	r.files.view.Close()
}

// endFiles names what a run with no processes has changed in its private copy, and lets go of that.
func (r *run) endFiles() {
	if r.files == nil {
		return
	}
	r.endLogin()
	var shared []string
	for path := range r.files.everShared.Range {
		shared = append(shared, path.(string))
	}
	changes := r.files.view.Changes(r.files.began, shared)
	r.reports.PrivateChanges(changes.Paths, changes.Count, changes.IsIncomplete)
	r.files.hasGrants.Store(false)
	r.files.view.Release()
}

// PrivateCopies returns what keeps the private copies mounted.
func (m *Manager) PrivateCopies() privatecopy.Mounts { return m.env.views }

// socketFileAt identifies a socket as a viewer sees it.
func socketFileAt(viewer identity.Viewer, path string) (bpf.SocketFile, error) {
	var fd int
	var openErr error
	if err := viewer.As(func() { fd, openErr = supervisor.OpenSocketFile(path) }); err != nil || openErr != nil {
		return bpf.SocketFile{}, cmp.Or(err, openErr)
	}
	defer unix.Close(fd)
	pid := os.Getpid()
	if viewer.RootOf != nil {
		pid = viewer.RootOf.PID
	}
	return bpf.SocketFileAt(fmt.Sprint("/proc/self/fd/", fd), pid)
}
