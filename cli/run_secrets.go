package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/keys"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/project"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// secretFlags are those of run that are about the caller's secrets, with what has been made of them.
type secretFlags struct {
	secrets, providerNames []string
	forgetEnv              bool

	providers []keys.Provider
	plan      *keys.Plan
}

func (r *runner) addSecretFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&r.secrets, "secret", nil, "give the command a placeholder for a variable, which works at some hosts: `VAR@HOST[:PORT][,HOST]`")
	flags.StringArrayVar(&r.providerNames, "provider", nil, "give the command placeholders for the secrets of the provider `NAME`")
	completeFlag(cmd, "provider", completeProviders)
	flags.BoolVar(&r.forgetEnv, "forget-env", false, "withhold the variables that the sandbox remembers")
}

// prepareSecrets checks the flags, and returns the files that the caller's providers read.
func (r *runner) prepareSecrets() (files [][]byte, _ error) {
	stored, err := keys.Load(configPath(keys.ProvidersFile))
	if err != nil {
		return nil, fmt.Errorf("read your providers: %w", err)
	}
	for _, provider := range stored {
		if provider.File != "" {
			files = append(files, []byte(provider.File))
		}
	}
	for _, name := range r.providerNames {
		provider, err := findProvider(stored, name)
		if err != nil {
			return nil, err
		}
		r.providers = append(r.providers, provider)
	}
	for _, written := range r.secrets {
		provider, err := keys.ParseSecret(written)
		if err != nil {
			return nil, fmt.Errorf("--secret: %w", err)
		}
		r.addSecret(provider)
	}
	env := r.environment(nil)
	for _, provider := range r.providers {
		for _, variable := range provider.Variables {
			if slices.Contains(r.env, variable) {
				return nil, fmt.Errorf("--env would pass the real value of %s, which is bound as a secret; give only one of the two", variable)
			}
			if provider.Command+provider.File == "" && strings.TrimSpace(env[variable]) == "" {
				return nil, fmt.Errorf("%s is bound as a secret, but is not set here", variable)
			}
		}
	}
	return files, nil
}

// addSecret gives a variable that is named twice the hosts of both.
func (r *runner) addSecret(added keys.Provider) {
	if at := slices.IndexFunc(r.providers, func(p keys.Provider) bool { return p.Name == added.Name }); at >= 0 {
		r.providers[at].Hosts = append(r.providers[at].Hosts, added.Hosts...)
	} else {
		r.providers = append(r.providers, added)
	}
}

// envMemory is what one user's settings hold for a sandbox. It is not the gateway's, where
// it would pass the variables of everyone who shares that sandbox.
type envMemory struct {
	// Passed were given to --env, and Named have been said to be withheld.
	Passed []string `json:"passed"`
	Named  []string `json:"named"`

	// file is empty if nothing is remembered.
	file string
}

// rememberEnv adds the names that --env has to those that a sandbox passes. A locked run remembers nothing.
func (r *runner) rememberEnv(sandboxID string) *envMemory {
	memory := &envMemory{}
	if r.locked || configPath() == "" || sudoUser() != "" {
		return memory
	}
	memory.file = filepath.Join("sandboxes", filepath.Base(sandboxID)+".json")
	if stored, err := os.ReadFile(configPath(memory.file)); err == nil {
		_ = json.Unmarshal(stored, memory) // then all is withheld, and named again
	}
	before := slices.Clone(memory.Passed)
	if r.forgetEnv {
		memory.Passed, memory.Named = nil, nil
	}
	for _, name := range r.env {
		if value, isSet := os.LookupEnv(name); isSet && !slices.Contains(memory.Passed, name) && credential.LooksSecret(name, value) {
			memory.Passed = append(memory.Passed, name)
			r.inform("later runs in this sandbox get the real %s too, until you use --forget-env", name)
		}
	}
	if r.forgetEnv || !slices.Equal(before, memory.Passed) {
		if err := memory.save(); err != nil {
			r.notice("warning: the variables to pass are not remembered: %v", err)
		}
	}
	return memory
}

func (m *envMemory) save() error {
	if m.file == "" {
		return nil
	}
	encoded, _ := json.Marshal(m) // only text
	return storeFiles(map[string]string{m.file: string(encoded)})
}

// chooseSecrets decides what the command gets, and names what it does not, unless that has been done for this sandbox.
func (r *runner) chooseSecrets(memory *envMemory) {
	passed := slices.Clone(memory.Passed)
	for _, entry := range r.env {
		name, _, _ := strings.Cut(entry, "=")
		passed = append(passed, name)
	}
	env := r.environment(nil)
	r.plan = keys.NewPlan(keys.Choices{
		Caller: sourceCaller(), Env: env, Passed: passed, Providers: r.providers, Npmrc: readOwnNpmrc,
	})
	unnamed := slices.DeleteFunc(slices.Clone(r.plan.Withheld), func(name string) bool { return slices.Contains(memory.Named, name) })
	if len(unnamed) == 0 || r.quiet {
		return
	}
	r.notice("withheld from the command, as secrets: %s; to use one, bind it with --secret %s@HOST, or pass it with --env %[2]s",
		strings.Join(unnamed, ", "), unnamed[0])
	memory.Named = append(memory.Named, unnamed...)
	_ = memory.save() // then they are named again
}

// readOwnNpmrc reads only the one in the home folder. A run can write the project's, and must not choose where a token goes.
func readOwnNpmrc() string {
	const maxBytes = 1 << 20
	path := filepath.Join(callerHome(), ".npmrc")
	if root := callerAnchors().project; root != "" && project.Holds(root, realPath(path)) {
		return ""
	}
	content, _ := readUpTo(path, maxBytes) // then it binds nothing
	return string(content)
}

// sourceCaller is the user who called sudo, or else this process's.
func sourceCaller() keys.Caller {
	caller := keys.Caller{Home: cmp.Or(callerHome(), "/"), Env: os.Environ()}
	if account, err := user.LookupId(sudoUser()); err == nil {
		uid, _ := strconv.ParseUint(account.Uid, 10, 32) // they are numbers on Linux
		gid, _ := strconv.ParseUint(account.Gid, 10, 32)
		caller.Account = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	}
	return caller
}

// serveSecrets gives the agent each value that it asks for, across its restarts, until ctx ends.
func (r *runner) serveSecrets(ctx context.Context, daemon *client.Agent, runID string) {
	for len(r.plan.Bindings()) > 0 && ctx.Err() == nil {
		stream, err := daemon.WatchSecrets(ctx, &agentv1.WatchSecretsRequest{RunId: runID})
		for err == nil {
			var wanted *agentv1.WatchSecretsResponse
			if wanted, err = stream.Recv(); err == nil {
				go r.giveSecret(ctx, daemon, runID, wanted)
			}
		}
		if status.Code(err) != codes.Unavailable {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func (r *runner) giveSecret(ctx context.Context, daemon *client.Agent, runID string, wanted *agentv1.WatchSecretsResponse) {
	answer := r.plan.Give(ctx, wanted)
	answer.RunId = runID
	_, _ = daemon.GiveSecret(ctx, answer) // an agent that lacks it refuses the request, and says so
}
