package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	datamodelv1 "github.com/openshell/openshell/proto/openshell/datamodel/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// An opening is a request for a sandbox, with what to say if it takes the user's own policy.
type opening struct {
	*controlv1.OpenSandboxRequest
	layerWarnings policy.Problems
}

// prepareOpening reads every file first, so that a mistake starts and stores nothing.
func (r *runner) prepareOpening() (o opening, err error) {
	o.OpenSandboxRequest = &controlv1.OpenSandboxRequest{Name: r.name, ForgetSockets: r.forgetSockets, Nested: r.nested && !r.locked}
	if o.Place, err = callerProject(); err != nil {
		return o, err
	}
	if o.Sockets, err = r.givenSockets(); err != nil {
		return o, err
	}
	if o.Policy, err = r.loadPolicies(r.policies); err != nil || r.locked {
		return o, err
	}
	o.UserLayer, o.layerWarnings, err = r.readUserLayer()
	return o, err
}

// readUserLayer reads the user's own policy file. If there is none, the layer says so, and sandboxes lose the last one.
func (a *app) readUserLayer() (layer *controlv1.UserLayer, warnings policy.Problems, err error) {
	path := configPath("policy.yaml")
	layer = &controlv1.UserLayer{File: asUTF8(path)}
	read, err := a.readPolicy(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return layer, nil, nil
	} else if err != nil {
		return nil, nil, fmt.Errorf("read your own policy: %w", err)
	}
	layer.Policy, warnings, err = policy.Parse(path, read.data, a.network())
	return layer, warnings, err
}

// configPath returns "" for a user with no config folder. Under sudo, HOME is root's.
func configPath(parts ...string) string {
	folder, err := os.UserConfigDir()
	if uid := sudoUser(); uid != "" && os.Getenv("XDG_CONFIG_HOME") == "" {
		var account *user.User
		if account, err = user.LookupId(uid); err == nil {
			folder = filepath.Join(account.HomeDir, ".config")
		}
	}
	if err != nil {
		return ""
	}
	return filepath.Join(folder, "openshell", filepath.Join(parts...))
}

// A statusFunc waits for the agent's status.
type statusFunc func() (*agentv1.GetAgentStatusResponse, error)

// askStatus connects to the local daemon, and asks for the agent's status while the caller goes on.
// If another gateway is chosen, nothing is asked until the result is called.
func (r *runner) askStatus(ctx context.Context) statusFunc {
	askLater := func() (*agentv1.GetAgentStatusResponse, error) { return r.agentStatus(ctx) }
	if r.choice.isRemote() {
		return askLater
	}
	agent, agentErr := r.agent()
	gateway, gatewayErr := r.gateway()
	if agentErr != nil || gatewayErr != nil { // their next use says so
		return askLater
	}
	ask := sync.OnceValues(func() (*agentv1.GetAgentStatusResponse, error) { return statusOf(ctx, agent) })
	go ask() //nolint:errcheck // connectAgent asks again
	gateway.Connect()
	return ask
}

// connectAgent starts a daemon if none runs. From then on the gateway is the agent's, whichever was chosen.
func (r *runner) connectAgent(ctx context.Context, wanted *settings, awaitStatus statusFunc) error {
	running, err := awaitStatus()
	if r.choice.isGiven() && r.choice.isRemote() {
		if isAbsent(err) || (err == nil && running.GetSettings()[endpointFlag] == "") {
			return fmt.Errorf("no agent on this machine uses the gateway %s; start one with: sudo %s",
				r.choice.String(), r.commandLine("agent", "serve"))
		}
	}
	r.choice.takeLocal()
	started := false
	if isAbsent(err) {
		running, started, err = r.ensureDaemon(ctx, wanted)
	}
	if err != nil {
		return err
	}
	if started {
		r.inform("started the daemon, pid %d; stop it with: %s", running.GetPid(), r.commandLine("down"))
	} else {
		r.warnOfOthers(wanted, running.GetSettings())
	}
	return nil
}

func (r *runner) open(ctx context.Context, o opening) (*controlv1.OpenSandboxResponse, error) {
	if err := r.requireTrusted(ctx); err != nil {
		return nil, err
	}
	gateway, err := r.gateway()
	if err != nil {
		return nil, err
	}
	opened, err := gateway.OpenSandbox(ctx, o.OpenSandboxRequest)
	switch {
	case r.locked && status.Code(err) == codes.Unavailable:
		r.inform("the gateway is away, so this run's proposals will wait for it")
		return o.unregistered(), nil
	case isAbsent(err):
		return nil, fmt.Errorf("the agent is running, but its gateway is not; start it with: %s",
			r.commandLine("gateway", "serve"))
	case err != nil:
		return nil, err
	}
	name, approved := opened.GetSandbox().GetMetadata().GetName(), opened.GetSandbox().GetStatus().GetApprovedChunks()
	if opened.GetRollout().GetChanged() && o.GetUserLayer().GetPolicy() != nil && !opened.GetAsAgent() {
		r.inform("sandbox %q also has the rules of %s", name, o.GetUserLayer().GetFile())
		for _, warning := range o.layerWarnings {
			r.notice("%s", warning)
		}
	}
	if o.Policy != nil && approved > 0 {
		r.inform("sandbox %q keeps %s on top of the base policy", name, text.Count(approved, "approval"))
	}
	if o.Policy != nil && !opened.GetCreated() && opened.GetRollout().GetChanged() {
		r.warnOfChange(ctx, target{gateway, name}, opened)
	}
	return opened, r.checkRollout(opened.GetRollout())
}

// unregistered stands in for the answer of a gateway that is away. Its sandbox has no id.
func (o opening) unregistered() *controlv1.OpenSandboxResponse {
	name := cmp.Or(o.GetName(), filepath.Base(o.GetPlace().GetDirectory()))
	return &controlv1.OpenSandboxResponse{Sandbox: &openshellv1.Sandbox{Metadata: &datamodelv1.ObjectMeta{Name: name}, Spec: &openshellv1.SandboxSpec{}}}
}

func (o opening) wanted() *agentv1.WantedSandbox {
	place := o.GetPlace()
	return &agentv1.WantedSandbox{Name: o.GetName(), Directory: place.GetDirectory(), Repository: place.GetRepository(), OwnerUid: place.GetOwnerUid()}
}

func (r *runner) reportRegistered(opened *controlv1.OpenSandboxResponse) error {
	s := toSandboxJSON(opened.GetSandbox())
	switch {
	case r.wantsJSON():
		return r.printJSON(s)
	case opened.GetCreated():
		r.result("created sandbox %q; policy version %d", s.Name, s.PolicyVersion)
	default:
		r.result("sandbox %q exists; %s", s.Name, describeRollout(opened.GetRollout()))
	}
	return nil
}
