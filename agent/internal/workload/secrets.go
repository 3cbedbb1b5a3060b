package workload

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/login"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/sockdiag"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	maxBindings = 256
	// fileLifetime is how long a value from a file is used before that is read again.
	fileLifetime = time.Second
)

// openSecrets gathers the run's bindings: the daemon's, its caller's, and those of its files and its login.
func (r *run) openSecrets() {
	bindings := slices.Clone(r.env.Secrets)
	r.caller = &secrets.Caller{Wanted: make(chan string)}
	for _, b := range r.setup.GetSecrets() {
		bindings = append(bindings, secrets.Binding{
			ID: b.GetName(), Name: b.GetName(), Provider: b.GetProvider(),
			Hosts: credential.FromWire(b.GetHosts()), Headers: b.GetHeaders(), Places: b.GetPlaces(),
			Read: func(ctx context.Context) (secrets.Value, error) { return r.caller.Read(ctx, b.GetName()) },
		})
	}
	if r.files == nil {
		r.secrets = secrets.NewStore(bindings)
		return
	}
	for _, found := range r.files.view.FileSecrets() {
		bindings = append(bindings, secrets.Binding{
			ID: found.ID, Name: r.fromHome(found.Name), Hosts: found.Hosts, Headers: found.Headers, Read: fromFile(found.Read),
		})
	}
	tokens, oauth := r.loginBindings()
	if r.secrets = secrets.NewStore(append(bindings, tokens...)); r.secrets != nil {
		r.secrets.Login, r.secrets.Confirms = oauth, r.confirms
	}
}

// fromHome shortens the path in a secret's name.
func (r *run) fromHome(name string) string {
	if home := r.files.view.Home; home != "" {
		name = strings.Replace(name, " "+home+"/", " ~/", 1)
	}
	return text.Printable(name)
}

func fromFile(read func() (string, error)) func(context.Context) (secrets.Value, error) {
	return func(context.Context) (secrets.Value, error) {
		value, err := read()
		return secrets.Value{Text: value, Expires: time.Now().Add(fileLifetime)}, err
	}
}

// loginBindings returns none, and nil, unless the run has placeholders for a coding agent's login.
func (r *run) loginBindings() (bindings []secrets.Binding, _ *secrets.Login) {
	view := r.files.view
	tokens, urls, path := view.LoginTokens()
	if len(tokens) == 0 {
		return nil, nil
	}
	var issuers []credential.Host
	for _, address := range urls {
		host, _ := credential.HostOfURL(address) // then it is bound to nothing
		issuers = append(issuers, host)
	}
	oauth, paths := &secrets.Login{TokenURLs: urls, IDs: map[string]string{}}, map[string]string{}
	for _, token := range tokens {
		b := secrets.Binding{
			ID: login.TokenID(token.GetAt()), Name: r.fromHome("the login in " + path), Hosts: credential.FromWire(token.GetHosts()),
			Read: fromFile(func() (string, error) { return view.ReadToken(token.GetAt()) }),
		}
		if len(b.Hosts) > 0 {
			b.Headers = []string{credential.Authorization}
		}
		if field := token.GetField(); field != "" {
			b.Hosts = append(b.Hosts, issuers...)
			oauth.IDs[field], paths[field] = b.ID, token.GetAt()
		}
		bindings = append(bindings, b)
	}
	oauth.Keep = func(issued map[string]string, isRefresh bool) {
		byPath := map[string]string{}
		for field, token := range issued {
			byPath[paths[field]] = token
		}
		r.env.warn("a refreshed login is not on the host yet", view.KeepTokens(byPath, isRefresh))
	}
	return bindings, oauth
}

func (r *run) confirms(rewrite credential.Rewrite) bool {
	return r.env.guards.trust.Confirms(r.setup.GetCallerUid(), r.files.view.Project, access.File{Path: rewrite.Text, Use: access.Rewrite})
}

// inspects reports whether the run's policy, with its secrets, has an endpoint inspected now.
func (r *run) inspects() bool {
	snapshot := r.policy.Snapshot()
	isBound := func(host string) bool { return r.secrets.Binds(host) && host != policy.InferenceSite }
	return snapshot.Engine.Inspects() || (r.secrets != nil && slices.ContainsFunc(snapshot.Engine.Hosts(), isBound))
}

// credentialWarnings say what the policy asks for that only the caller can grant.
func (r *run) credentialWarnings() []string {
	warnings := map[string]bool{}
	for _, e := range r.policy.Snapshot().CredentialEndpoints {
		for _, warning := range r.warningsOf(e) {
			warnings[text.Printable(warning)] = true
		}
	}
	const most = 10
	return slices.Sorted(maps.Keys(warnings))[:min(len(warnings), most)]
}

func (r *run) warningsOf(e *sandboxv1.NetworkEndpoint) (warnings []string) {
	ports := policy.PortsOf(e)[0]
	where, names := ruletext.Endpoint(e.GetHost(), ports), r.secrets.NamesAt(e.GetHost(), ports.First)
	switch wanted := e.GetCredentialBinding().GetProvider(); {
	case wanted == "":
	case !r.secrets.HasProvider(wanted):
		warnings = append(warnings, fmt.Sprintf("the policy asks for the secret %q at %s, which only you can grant, with --provider NAME or --secret VAR@%[2]s", wanted, where))
	case len(names) == 0 && !strings.Contains(e.GetHost(), "*"):
		warnings = append(warnings, fmt.Sprintf("the policy asks for the secret %q at %s, which you have not bound it to", wanted, where))
	}
	if len(names) > 0 && e.GetTls() == "skip" && !e.GetAllowUninspectedCredentials() {
		warnings = append(warnings, fmt.Sprintf("%s has tls: skip, so it gets only a placeholder for %s; pass the real value with --env, or set allow_uninspected_credentials",
			where, text.Abridged(names)))
	}
	for _, rewrite := range credential.RewritesOf(e) {
		if r.secrets != nil && !r.confirms(rewrite) {
			warnings = append(warnings, "the policy wants secrets "+rewrite.Text+`, which it does not get until you confirm that with "openshell policy trust FILE"`)
		}
	}
	return warnings
}

// writableOnHost returns the host's files that the run can change. It has none for a run that has the host's files, and so its secrets.
func (r *run) writableOnHost() []string {
	if len(r.setup.GetSecrets()) == 0 {
		return nil
	}
	paths := r.files.view.WritableOnHost()
	grants, _ := r.files.grants(rulesOf(r.policy.Snapshot(), r.setup.GetMode()))
	for _, grant := range grants {
		if grant.Use == access.Write {
			paths = append(paths, grant.Path)
		}
	}
	return paths
}

// isSandboxed reports whether the other end of a connection over the loopback may be a run's. A run can listen
// on a bound port whose server is down, just after its connection to that port has been judged.
func (s *shared) isSandboxed(local, remote netip.AddrPort) bool {
	cgroup, err := sockdiag.CgroupOf(remote, local)
	if errors.Is(err, unix.ENOENT) { // NAT leads to another network
		return false
	}
	return err != nil || s.runs.inCgroup(bpf.RunID(cgroup)) != nil
}

// ownRunOf is like runOf, but has no exception for root.
func (m *Manager) ownRunOf(id string, uid uint32) (*run, error) {
	r, err := m.runOf(id, uid)
	if err == nil && r.setup.GetCallerUid() != uid {
		return nil, status.Error(codes.PermissionDenied, "only a run's caller gives it secrets")
	}
	return r, err
}

// WatchSecrets sends the name of each value that a run waits for, until the run ends.
func (m *Manager) WatchSecrets(ctx context.Context, id string, uid uint32, send func(*agentv1.WatchSecretsResponse) error) error {
	r, err := m.ownRunOf(id, uid)
	for err == nil {
		select {
		case name := <-r.caller.Wanted:
			err = send(&agentv1.WatchSecretsResponse{Name: name, Writable: state.Bytes(r.writableOnHost())})
		case <-r.finished:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return err
}

// GiveSecret takes a value that a run waits for.
func (m *Manager) GiveSecret(uid uint32, request *agentv1.GiveSecretRequest) error {
	r, err := m.ownRunOf(request.GetRunId(), uid)
	if err != nil {
		return err
	}
	value := secrets.Value{Text: string(request.GetValue()), Placeholder: request.GetPlaceholder()}
	if ms := request.GetExpiresAtMs(); ms != 0 {
		value.Expires = time.UnixMilli(ms)
	}
	if why := request.GetError(); why != "" {
		err = errors.New(text.Printable(why))
	}
	r.caller.Give(request.GetName(), value, err)
	return nil
}
