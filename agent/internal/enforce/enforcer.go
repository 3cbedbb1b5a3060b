// Package enforce decides what runs may do. It asks the policy engine about each attempt, keeps
// the connections that were allowed, and cancels those that a new policy denies.
//
// It knows nothing of the kernel or of sockets, so no full table and no slow client can keep a revoke from taking effect.
package enforce

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Follower keeps a copy of some of a policy's answers, such as a table in the kernel.
type Follower interface {
	// Follow is called with each new snapshot, once that is in force. It cannot fail.
	Follow(*Snapshot)
}

// Enforcer holds one policy. A sandbox has one, and so has each of its locked runs. It is safe for concurrent use.
type Enforcer struct {
	site    policy.Network
	logger  *slog.Logger
	current atomic.Pointer[Snapshot]

	// loading lets one change happen at a time, and guards expiry. Attempts do not wait for it.
	loading sync.Mutex
	expiry  *time.Timer

	// mu guards the sets, each Conn's content, and the swap of current. Nothing else is called while it is held.
	mu        sync.Mutex
	runs      map[*Run]struct{}
	permits   map[*permit]struct{}
	followers map[Follower]struct{}
}

// New returns an enforcer that denies everything.
func New(site policy.Network, logger *slog.Logger) (*Enforcer, error) {
	empty, err := Snapshot{replaced: make(chan struct{})}.withPolicy(&sandboxv1.SandboxPolicy{}, nil, fileParts{}, site)
	if err != nil {
		return nil, err
	}
	e := &Enforcer{
		site: site, logger: logger,
		runs: map[*Run]struct{}{}, permits: map[*permit]struct{}{}, followers: map[Follower]struct{}{},
	}
	e.current.Store(empty)
	return e, nil
}

// Current returns the snapshot in force. Its version is zero before the first Load.
func (e *Enforcer) Current() *Snapshot { return e.current.Load() }

// AddFollower has a follower follow the current snapshot, and each later one until remove is called.
func (e *Enforcer) AddFollower(f Follower) (remove func()) {
	e.loading.Lock()
	defer e.loading.Unlock()
	e.mu.Lock()
	e.followers[f] = struct{}{}
	e.mu.Unlock()
	f.Follow(e.Current())
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.followers, f)
	}
}

// Load puts a policy in force. When it returns, the connections that the policy denies have been reset.
// If the policy cannot be loaded, the last one stays, but what the new one takes away is denied all the same.
func (e *Enforcer) Load(config *sandboxv1.GetSandboxConfigResponse) error {
	e.loading.Lock()
	defer e.loading.Unlock()
	lasting := cmp.Or(config.GetLastingPolicy(), config.GetPolicy())
	files := filePartsOf(config)
	next, err := e.Current().withPolicy(withoutFiles(lasting), config.GetTimedRules(), files, e.site)
	if err != nil {
		e.lowerCeiling(cmp.Or(config.GetPolicy(), lasting), e.Current().files.narrowedTo(files))
		return err
	}
	next.Version, next.Hash = config.GetVersion(), config.GetPolicyHash()
	next.Ceiling, next.ceiling = nil, nil
	e.replace(next)
	return nil
}

// LoadCeiling takes the Ceiling of a snapshot that was saved.
func (e *Enforcer) LoadCeiling(later *sandboxv1.SandboxPolicy) {
	e.loading.Lock()
	defer e.loading.Unlock()
	e.lowerCeiling(later, e.Current().files) // they were saved as narrowed
}

func (e *Enforcer) lowerCeiling(later *sandboxv1.SandboxPolicy, files fileParts) {
	next := *e.Current()
	next.setFiles(files)
	next.Ceiling = later
	next.ceiling, _ = policy.NewEngine(later, e.site) // it checks nothing, and has worked in New
	e.replace(&next)
}

// LoadRejections takes the list of rejected proposals.
func (e *Enforcer) LoadRejections(config *sandboxv1.GetSandboxConfigResponse) {
	e.loading.Lock()
	defer e.loading.Unlock()
	e.replace(e.Current().withRejections(config.GetRefusalsVersion(), config.GetRefusals(), e.site))
}

// Close stops the timer for timed rules.
func (e *Enforcer) Close() {
	e.loading.Lock()
	defer e.loading.Unlock()
	e.setTimer(time.Time{})
}

// replace swaps the snapshot first. Then it cancels what that denies, and last the followers catch up.
func (e *Enforcer) replace(next *Snapshot) {
	e.mu.Lock()
	runs := slices.Collect(maps.Keys(e.runs))
	e.mu.Unlock()
	var pinning sync.WaitGroup
	for _, run := range runs {
		run.ownRules.dropRejected(next)
		pinning.Go(func() { run.Links.Pin(next.programs) })
	}
	pinning.Wait()

	next.replaced = make(chan struct{})
	e.mu.Lock()
	last := e.current.Swap(next)
	open := make([]openPermit, 0, len(e.permits))
	for p := range e.permits {
		open = append(open, openPermit{p, p.content})
	}
	followers := slices.Collect(maps.Keys(e.followers))
	e.mu.Unlock()
	close(last.replaced)
	e.setTimer(next.nextExpiry)

	revoked := revokeDenied(next, open)
	for _, f := range followers {
		f.Follow(next)
	}
	awaitClosed(revoked)
}

// awaitClosed gives the holders of revoked permits a moment to reset their connections.
func awaitClosed(revoked []*permit) {
	const timeout = 2 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for _, p := range revoked {
		select {
		case <-p.closed:
		case <-ctx.Done():
		}
	}
}

// setTimer takes the zero time for none. It looks at the clock every second, because timers stop while a machine sleeps.
func (e *Enforcer) setTimer(expiry time.Time) {
	if e.expiry != nil {
		e.expiry.Stop()
		e.expiry = nil
	}
	if !expiry.IsZero() {
		e.expiry = time.AfterFunc(min(time.Until(expiry), time.Second), e.dropExpired)
	}
}

// dropExpired takes out the timed rules and grants that have ended. It needs no gateway.
func (e *Enforcer) dropExpired() {
	e.loading.Lock()
	defer e.loading.Unlock()
	last := e.Current()
	if e.expiry == nil {
		return
	}
	if !last.hasExpiredRule() {
		e.setTimer(last.nextExpiry)
		return
	}
	next, err := last.withPolicy(last.lasting, last.timed, last.files, e.site)
	if err != nil {
		e.logger.Error("a timed rule could not be taken out, so everything is denied", "error", err)
		next, _ = last.withPolicy(&sandboxv1.SandboxPolicy{}, nil, last.files.narrowedTo(fileParts{}), e.site) // as in New, where it worked
	}
	e.replace(next)
}

// unexpired returns the current snapshot. If a rule in it has just ended, it waits for the next.
func (e *Enforcer) unexpired(ctx context.Context) (*Snapshot, error) {
	for {
		snapshot := e.Current()
		if !snapshot.hasExpiredRule() {
			return snapshot, nil
		}
		select {
		case <-snapshot.replaced:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// ifCurrent calls change under the lock, unless the snapshot has been replaced. So a
// permit is either judged by the latest snapshot, or seen by whoever replaces that.
func (e *Enforcer) ifCurrent(snapshot *Snapshot, change func()) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.Current() != snapshot {
		return false
	}
	change()
	return true
}
