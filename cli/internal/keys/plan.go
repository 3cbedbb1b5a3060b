package keys

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/credential"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// shortestCopied is the shortest value that is looked for in other variables, and in arguments. A shorter one may be any word.
const shortestCopied = 16

// Choices are what decides a plan.
type Choices struct {
	Caller Caller
	// Env has the variables that the command would get, and Passed the names of those that it gets as they are.
	Env    map[string]string
	Passed []string
	// Providers are those that the caller has named. A later one takes a variable from an earlier.
	Providers []Provider
	// Npmrc reads the caller's own .npmrc.
	Npmrc func() string
}

// Plan is what one command gets for its caller's secrets.
type Plan struct {
	// Withheld are the names of the variables that it does not get.
	Withheld []string

	caller  Caller
	passed  []string
	secrets []*secret
}

// A secret is one that is bound.
type secret struct {
	binding *agentv1.SecretBinding
	// variable gets its placeholder, in place of written if that is set, and else as its whole value.
	variable, written string
	command, file     string
	placeholder       string

	mu    sync.Mutex
	value string
	// unsent is when a value that the agent has not had yet is to be read again, or zero.
	unsent time.Time
}

// NewPlan reads no source.
func NewPlan(c Choices) *Plan {
	p := &Plan{caller: c.Caller, passed: c.Passed}
	for _, provider := range c.Providers {
		for _, variable := range provider.Variables {
			p.secrets = slices.DeleteFunc(p.secrets, func(s *secret) bool { return s.variable == variable })
			p.bind(provider, variable, c.Env)
		}
	}
	npmVariables := sync.OnceValue(func() map[string][]credential.Host { return credential.NpmVariables(c.Npmrc()) })
	for _, name := range slices.Sorted(maps.Keys(c.Env)) {
		value := c.Env[name]
		if p.isBound(name) || slices.Contains(c.Passed, name) || value == "" || !credential.LooksSecret(name, value) {
			continue
		}
		profile, _ := credential.ProfileOf(name)
		builtIn := Provider{Name: profile.Name, Type: profile.Name}
		if hosts := slices.Concat(builtIn.HostsIn(c.Env), npmVariables()[name]); len(hosts) > 0 {
			p.bind(builtIn, name, c.Env).binding.Hosts = credential.ToWire(hosts)
		} else if !p.bindURLs(name, value) {
			p.Withheld = append(p.Withheld, name)
		}
	}
	p.withholdCopies(c.Env)
	return p
}

func (p *Plan) isBound(variable string) bool {
	return slices.ContainsFunc(p.secrets, func(s *secret) bool { return s.variable == variable })
}

func (p *Plan) bind(provider Provider, variable string, env map[string]string) *secret {
	s := &secret{variable: variable, command: provider.Command, file: provider.File, value: strings.TrimSpace(env[variable])}
	s.binding = &agentv1.SecretBinding{
		Name: variable, Provider: provider.Name, Hosts: credential.ToWire(provider.HostsIn(env)), Headers: provider.AllHeaders(), Places: provider.Rewrite,
	}
	if variable == credential.AWSKeyID || variable == credential.AWSSecretKey || variable == credential.AWSSessionToken {
		s.binding.Headers, s.binding.Places = nil, nil // they only sign
	}
	p.secrets = append(p.secrets, s)
	return s
}

// bindURLs binds the logins in a variable such as PIP_INDEX_URL, each to its own host. It binds none unless it can bind all.
func (p *Plan) bindURLs(variable, value string) bool {
	var bound []*secret
	for i, login := range credential.LoginsIn(value) {
		host, err := credential.HostOfURL(login.URL)
		if err != nil {
			return false
		}
		name := variable
		if i > 0 {
			name += " (" + strconv.Itoa(i+1) + ")"
		}
		binding := &agentv1.SecretBinding{Name: name, Hosts: credential.ToWire([]credential.Host{host}), Headers: []string{credential.Authorization}}
		bound = append(bound, &secret{binding: binding, variable: variable, written: value[login.Start:login.End], value: login.Secret})
	}
	p.secrets = append(p.secrets, bound...)
	return len(bound) > 0
}

// withholdCopies adds the variables that have a withheld value in theirs.
func (p *Plan) withholdCopies(env map[string]string) {
	for _, withheld := range slices.Clone(p.Withheld) {
		for name, value := range env {
			isCopy := len(env[withheld]) >= shortestCopied && strings.Contains(value, env[withheld])
			if isCopy && !slices.Contains(p.Withheld, name) && !p.isBound(name) && !slices.Contains(p.passed, name) {
				p.Withheld = append(p.Withheld, name)
			}
		}
	}
	slices.Sort(p.Withheld)
}

// Bindings returns what the agent is told.
func (p *Plan) Bindings() (bindings []*agentv1.SecretBinding) {
	for _, s := range p.secrets {
		bindings = append(bindings, s.binding)
	}
	return bindings
}

// Apply reads the sources, takes the secrets out of env, and returns the arguments without them.
// changeable are the host's files that the run can change.
func (p *Plan) Apply(ctx context.Context, env map[string]string, args []string, changeable [][]byte) ([]string, error) {
	args = slices.Clone(args)
	for _, s := range p.secrets {
		expires, err := s.read(ctx, p.caller, changeable)
		if failed, ok := errors.AsType[*commandError](err); ok && failed.complaint != "" {
			err = fmt.Errorf("%w: %.300s", err, failed.complaint)
		}
		if err != nil {
			return nil, fmt.Errorf("read %s from %s: %w", s.variable, cmp.Or(s.file, strconv.Quote(s.command)), err)
		}
		s.unsent, s.placeholder = expires, credential.Placeholder(s.binding.GetName(), s.value)
		if s.written == "" {
			env[s.variable] = s.placeholder
		} else {
			env[s.variable] = withLoginReplaced(env[s.variable], s.written, s.placeholder)
		}
	}
	for _, name := range p.Withheld {
		delete(env, name)
	}
	for _, s := range p.secrets {
		if len(s.value) < shortestCopied {
			continue
		}
		for name, value := range env {
			if !slices.Contains(p.passed, name) {
				env[name] = strings.ReplaceAll(value, s.value, s.placeholder)
			}
		}
		for i := range args { // the caller's shell has put it there
			args[i] = strings.ReplaceAll(args[i], s.value, s.placeholder)
		}
	}
	return args, nil
}

// withLoginReplaced replaces the first login in a text that is written so.
func withLoginReplaced(text, written, placeholder string) string {
	for _, login := range credential.LoginsIn(text) {
		if text[login.Start:login.End] == written {
			return text[:login.Start] + placeholder + text[login.End:]
		}
	}
	return text
}

// read brings the value up to date, and returns when to do so again. That is zero for a variable.
func (s *secret) read(ctx context.Context, caller Caller, changeable [][]byte) (expires time.Time, err error) {
	var paths writable
	for _, path := range changeable {
		paths = append(paths, string(path))
	}
	var value string
	lifetime := fileLifetime
	switch {
	case s.command != "":
		value, err = caller.runCommand(ctx, s.command, paths)
		lifetime = commandLifetime
	case s.file != "":
		value, err = readFile(s.file, paths)
	default:
		return time.Time{}, nil
	}
	if err != nil {
		return time.Time{}, err
	}
	s.value = value
	return credential.Expiry(value, lifetime), nil
}

// Give returns the answer to the agent's wish for a value. It reads the source again, unless the agent has not had the last reading.
func (p *Plan) Give(ctx context.Context, wanted *agentv1.WatchSecretsResponse) *agentv1.GiveSecretRequest {
	answer := &agentv1.GiveSecretRequest{Name: wanted.GetName()}
	at := slices.IndexFunc(p.secrets, func(s *secret) bool { return s.binding.GetName() == wanted.GetName() })
	if at < 0 {
		answer.Error = "the run has no such secret"
		return answer
	}
	s := p.secrets[at]
	s.mu.Lock()
	defer s.mu.Unlock()
	expires, err := s.unsent, error(nil)
	if s.unsent = (time.Time{}); !time.Now().Before(expires) {
		expires, err = s.read(ctx, p.caller, wanted.GetWritable())
	}
	if err != nil {
		answer.Error = err.Error()
		return answer
	}
	if !expires.IsZero() {
		answer.ExpiresAtMs = expires.UnixMilli()
	}
	answer.Value, answer.Placeholder = []byte(s.value), s.placeholder
	return answer
}
