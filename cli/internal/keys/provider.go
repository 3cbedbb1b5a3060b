// Package keys decides what a command gets for the secrets of its caller, and reads those from their sources.
package keys

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
	"golang.org/x/net/http/httpguts"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/credential"
)

// ProvidersFile is the name of a user's providers, in their folder of settings.
const ProvidersFile = "providers.yaml"

const formatVersion = 1

// Provider says where some secrets come from, and where they may go. It has no value.
type Provider struct {
	Name string `json:"name" yaml:"name"`
	// Type is empty, or a built-in provider whose hosts and headers it has beside its own.
	Type string `json:"type" yaml:"type,omitempty"`
	// Variables hold the placeholders. Without a command or a file, the caller's hold the values.
	Variables []string `json:"credential_keys" yaml:"credentials"`
	Command   string   `json:"from_command,omitempty" yaml:"from_command,omitempty"`
	File      string   `json:"from_file,omitempty" yaml:"from_file,omitempty"`
	Hosts     []string `json:"hosts" yaml:"hosts,omitempty"`
	Headers   []string `json:"headers" yaml:"headers,omitempty"`
	Rewrite   []string `json:"rewrite" yaml:"rewrite,omitempty"`
}

var (
	validName     = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9][\w.-]{0,252}$`) })
	validVariable = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z_]\w{0,255}$`) })
	places        = []string{credential.InPath, credential.InQuery, credential.InBody, credential.InWebSocket}
	// Servers repeat these, or go by them to find a request's end or its site.
	unfitHeaders = []string{"host", "content-length", "transfer-encoding", "connection", "user-agent", "origin", "referer"}
)

// Check says what is wrong with a provider. Its errors quote nothing that could be a value.
func (p Provider) Check() error {
	profile, isKnown := credential.ProfileNamed(p.Type)
	switch {
	case !validName().MatchString(p.Name):
		return errors.New("a provider's name has letters, digits, dots, hyphens and underscores")
	case p.Type != "" && !isKnown:
		return fmt.Errorf("unknown type %q; see: openshell provider list-profiles", p.Type)
	case len(p.Variables) == 0:
		return errors.New("a provider needs the name of a variable, as in --credential SHOP_TOKEN")
	case slices.ContainsFunc(p.Variables, func(name string) bool { return !validVariable().MatchString(name) }):
		return errors.New("give only the name of a variable; no value is stored, and one on a command line can be seen by others")
	case p.Command != "" && p.File != "":
		return errors.New("give either a command or a file, not both")
	case p.Command+p.File != "" && len(p.Variables) > 1:
		return errors.New("a command or a file gives the value of one variable; make a provider for each")
	case p.File != "" && !filepath.IsAbs(p.File):
		return fmt.Errorf("the file %q is not an absolute path", p.File)
	case len(p.Hosts)+len(profile.Hosts)+len(profile.BaseURLs) == 0:
		return errors.New("a provider needs a host that its secret may go to, or a type that has some")
	}
	for _, host := range p.Hosts {
		if _, err := credential.ParseHost(host); err != nil {
			return err
		}
	}
	for _, header := range p.Headers {
		if !httpguts.ValidHeaderFieldName(header) || slices.Contains(unfitHeaders, strings.ToLower(header)) {
			return fmt.Errorf("%.40q is not a header that can carry a secret", header)
		}
	}
	for _, place := range p.Rewrite {
		if !slices.Contains(places, place) {
			return fmt.Errorf("cannot rewrite %.40q; want %s", place, strings.Join(places, ", "))
		}
	}
	return nil
}

// HostsIn returns where a checked provider's secrets may go. Hosts of its own take the place of its type's.
func (p Provider) HostsIn(env map[string]string) (hosts []credential.Host) {
	for _, written := range p.Hosts {
		host, _ := credential.ParseHost(written)
		hosts = append(hosts, host)
	}
	if len(hosts) > 0 {
		return hosts
	}
	profile, _ := credential.ProfileNamed(p.Type)
	return profile.HostsIn(env)
}

// AllHeaders returns those that take the provider's secrets.
func (p Provider) AllHeaders() []string {
	profile, _ := credential.ProfileNamed(p.Type)
	return slices.Concat([]string{credential.Authorization}, profile.Headers, p.Headers)
}

// ParseSecret takes VAR@HOST[:PORT][,HOST...]. A variable of a built-in provider keeps its headers.
func ParseSecret(written string) (Provider, error) {
	variable, hosts, hasHosts := strings.Cut(written, "@")
	if !hasHosts || !validVariable().MatchString(variable) {
		return Provider{}, errors.New("want the name of a variable and its hosts, as in SHOP_TOKEN@api.example.com")
	}
	profile, _ := credential.ProfileOf(variable)
	p := Provider{Name: strings.TrimLeft(variable, "_"), Type: profile.Name, Variables: []string{variable}, Hosts: strings.Split(hosts, ",")}
	return p, p.Check()
}

type providersFile struct {
	Version   int        `yaml:"version"`
	Providers []Provider `yaml:"providers"`
}

// Load returns the providers in a file, which may be missing.
func Load(path string) ([]Provider, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var file providersFile
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	decoder.KnownFields(true)
	if err := decoder.Decode(&file); err != nil && !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if file.Version > formatVersion {
		return nil, fmt.Errorf("%s is of version %d, from a newer openshell", path, file.Version)
	}
	for _, p := range file.Providers {
		if err := p.Check(); err != nil {
			return nil, fmt.Errorf("%s: provider %.40q: %w", path, p.Name, err)
		}
	}
	return file.Providers, nil
}

// Encode returns what Load reads.
func Encode(providers []Provider) ([]byte, error) {
	return yaml.Marshal(providersFile{formatVersion, providers})
}
