// Package credential knows which values are secrets, where each may go, and what a sandbox holds in its place.
// It is not part of the module's Go API.
package credential

import (
	_ "embed"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
)

//go:embed providers.yaml
var builtIn string

// The variables of AWS. Their values sign a request, and the secret key is never sent.
const (
	AWSKeyID        = "AWS_ACCESS_KEY_ID"
	AWSSecretKey    = "AWS_SECRET_ACCESS_KEY"
	AWSSessionToken = "AWS_SESSION_TOKEN"
)

// Authorization is the header that takes every secret which has no other place.
const Authorization = "Authorization"

// The other places in a request where a binding can have its placeholder replaced.
const (
	InPath      = "path"
	InQuery     = "query"
	InBody      = "body"
	InWebSocket = "websocket"
)

// A Profile is a built-in provider: the variables of one service, and where they may go.
type Profile struct {
	Name      string   `json:"name"`
	Title     string   `json:"title"`
	Variables []string `json:"variables"`
	Hosts     []string `json:"hosts"`
	// Headers take the secret beside Authorization.
	Headers []string `json:"headers"`
	// BaseURLs are patterns for the variables that name another server. That replaces Hosts, unless KeepsHosts is set.
	BaseURLs   []string `json:"base_urls" yaml:"base_urls"`
	KeepsHosts bool     `json:"-" yaml:"keeps_hosts"`
}

// Profiles returns the built-in providers.
var Profiles = sync.OnceValue(func() (all []Profile) {
	decoder := yaml.NewDecoder(strings.NewReader(builtIn))
	decoder.KnownFields(true)
	if err := decoder.Decode(&all); err != nil {
		panic(err)
	}
	return all
})

// ProfileNamed returns the zero value if there is none.
func ProfileNamed(name string) (_ Profile, isKnown bool) {
	return findProfile(func(p Profile) bool { return p.Name == name })
}

// ProfileOf returns the one that has a variable, or the zero value.
func ProfileOf(variable string) (_ Profile, isKnown bool) {
	return findProfile(func(p Profile) bool { return slices.Contains(p.Variables, variable) })
}

func findProfile(matches func(Profile) bool) (Profile, bool) {
	if at := slices.IndexFunc(Profiles(), matches); at >= 0 {
		return Profiles()[at], true
	}
	return Profile{}, false
}

// HostsIn returns where the profile's secrets may go for a caller with some variables.
func (p Profile) HostsIn(env map[string]string) (hosts []Host) {
	for _, name := range p.Hosts {
		hosts = append(hosts, Host{Name: name, Port: httpsPort})
	}
	var others []Host
	namesOwn := false
	for _, variable := range slices.Sorted(maps.Keys(env)) {
		isBaseURL := slices.ContainsFunc(p.BaseURLs, func(pattern string) bool {
			matches, _ := path.Match(pattern, variable)
			return matches
		})
		if !isBaseURL || env[variable] == "" {
			continue
		}
		// A key that is meant for a server which it cannot be sent to is not sent to the usual one instead.
		host, err := HostOfURL(env[variable])
		if err == nil && Covers(hosts, host.Name, host.Port) {
			namesOwn = true
		} else {
			others = append(others, host)
		}
	}
	if len(others) > 0 && !p.KeepsHosts && !namesOwn {
		hosts = nil
	}
	return append(hosts, slices.DeleteFunc(others, func(h Host) bool { return h.Name == "" })...)
}
