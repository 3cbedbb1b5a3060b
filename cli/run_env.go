package cli

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/openshell/openshell/daemon"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const sandboxVariable = "OPENSHELL_SANDBOX"

var (
	proxyVariables   = []string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "grpc_proxy"}
	noProxyVariables = []string{"NO_PROXY", "no_proxy"}
)

// insideSandbox only chooses what an error says. Nothing is granted by it.
func insideSandbox() bool { return os.Getenv(sandboxVariable) == "1" }

func (r *runner) checkEnv() error {
	for _, entry := range r.env {
		name, _, hasValue := strings.Cut(entry, "=")
		if name == "" {
			return fmt.Errorf("--env %q has no name; want NAME or NAME=VALUE", entry)
		}
		if _, isSet := os.LookupEnv(name); !hasValue && !isSet {
			r.notice("warning: --env %s passes on nothing, because %s is not set here", name, name)
		}
	}
	return nil
}

// environment takes nil for a run that has not started.
func (r *runner) environment(run *agentv1.StartRunResponse) map[string]string {
	env := map[string]string{}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	// The caller's own proxy is out of reach, and the daemon's secrets are no business of the command.
	for _, name := range slices.Concat(proxyVariables, noProxyVariables, []string{
		"ALL_PROXY", "all_proxy", "OPENSHELL_DATABASE", "OPENSHELL_UPSTREAM_PROXY", daemon.InferenceKeyVariable, tokenVariable,
	}) {
		delete(env, name)
	}
	env[sandboxVariable] = "1"
	if !r.transparent {
		for _, name := range proxyVariables {
			env[name] = run.GetProxyUrl()
		}
		for _, name := range noProxyVariables {
			env[name] = "127.0.0.1,localhost,::1"
		}
	}
	if account := run.GetAccount(); account.GetName() != "" {
		env["HOME"], env["USER"], env["LOGNAME"] = account.GetHome(), account.GetName(), account.GetName()
	}
	for _, entry := range r.env {
		if name, value, hasValue := strings.Cut(entry, "="); hasValue {
			env[name] = value
		} else if value, isSet := os.LookupEnv(name); isSet {
			env[name] = value
		}
	}
	return env
}

func asList(env map[string]string) []string {
	return listOf(slices.Sorted(maps.Keys(env)), func(name string) string { return name + "=" + env[name] })
}
