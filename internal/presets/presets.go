// Package presets knows what coding agents need, and which commands start one. It is not part of the module's Go API.
package presets

import (
	"cmp"
	_ "embed"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/openshell/openshell/policy"
)

//go:embed presets.yaml
var builtIn string

// A Preset is what one coding agent needs.
type Preset struct {
	// Name is its command, and Package its package on npm.
	Name, Title, Package string
	// Hosts are needed on port 443, and it does well without the Optional ones.
	Hosts, Optional []string
	// BaseURLs are the variables that can send it to another server.
	BaseURLs []string `yaml:"base_urls"`
	// Login has the paths of its login file. The first whose variable is set counts.
	Login []string
	// LoginKeys are patterns for the keys of that file that a run may change on the host.
	LoginKeys []string `yaml:"login_keys"`
	// Tokens are those in that file of which a run sees placeholders. TokenURLs issue them, each as a host and a path.
	Tokens    []Token
	TokenURLs []string `yaml:"token_urls"`
	// Nested means that it makes sandboxes of its own.
	Nested bool
}

// A Token is a secret in a login file.
type Token struct {
	// At has the keys that lead to it, with dots between. Field is the one that renews it in an OAuth server's answer.
	At, Field string
	// Hosts take it in the header Authorization, as do the servers that BaseURLs name.
	Hosts []string
}

// All parses the presets.
func All() (all []Preset, _ error) {
	decoder := yaml.NewDecoder(strings.NewReader(builtIn))
	decoder.KnownFields(true)
	err := decoder.Decode(&all)
	return all, err
}

// mentionsAny reports whether a text holds the name of a preset. It spares other commands the parsing.
func mentionsAny(text string) bool {
	for line := range strings.Lines(builtIn) {
		if name, isName := strings.CutPrefix(line, "- name: "); isName && strings.Contains(text, strings.TrimSpace(name)) {
			return true
		}
	}
	return false
}

// LoginFile returns a path that is absolute, or starts with ~/. A variable's value is relative to directory.
func (p Preset) LoginFile(env map[string]string, directory string) string {
	for _, path := range p.Login {
		variable, rest, _ := strings.Cut(path, "/")
		switch folder := env[strings.TrimPrefix(variable, "$")]; {
		case variable == "~":
			return path
		case filepath.IsAbs(folder):
			return filepath.Join(folder, rest)
		case folder != "":
			return filepath.Join(directory, folder, rest)
		}
	}
	return ""
}

// A Server is where a variable sends a coding agent.
type Server struct {
	Variable, Host string
	Port           uint16
}

// Servers returns those that the environment names, other than the preset's own.
func (p Preset) Servers(env map[string]string) (servers []Server) {
	for _, variable := range p.BaseURLs {
		parsed, err := url.Parse(env[variable])
		if err != nil {
			continue
		}
		host, hostErr := policy.NormalizeHost(parsed.Hostname())
		port, portErr := strconv.ParseUint(cmp.Or(parsed.Port(), map[string]string{"http": "80", "https": "443"}[parsed.Scheme]), 10, 16)
		if hostErr == nil && portErr == nil && (port != 443 || !slices.Contains(p.Hosts, host)) {
			servers = append(servers, Server{variable, host, uint16(port)})
		}
	}
	return servers
}
