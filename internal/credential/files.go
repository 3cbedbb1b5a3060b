package credential

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/openshell/openshell/internal/secretfiles"
)

// Entry is a secret in a file, bound to the hosts that the file names for it.
type Entry struct {
	// ID tells it from a run's other secrets, and Name is for people.
	ID, Name, Value string
	Hosts           []Host
	Headers         []string
}

// A masker gathers the entries of one file.
type masker struct {
	path    string
	entries []Entry
}

// add returns the placeholder of a value. key tells it from the file's others for that host.
func (m *masker) add(key, value string, hosts ...Host) string {
	e := Entry{
		ID: fmt.Sprint(m.path, " ", hosts[0], " ", key), Name: fmt.Sprint("the login for ", hosts[0], " in ", m.path),
		Value: value, Hosts: hosts, Headers: []string{Authorization},
	}
	for slices.ContainsFunc(m.entries, func(other Entry) bool { return other.ID == e.ID }) {
		e.ID += "+"
	}
	m.entries = append(m.entries, e)
	return Placeholder(e.ID, value)
}

var formats = map[string]func(*masker, string) string{
	"netrc": (*masker).netrc, "git": (*masker).gitCredentials, "npm": (*masker).npmrc, "gh": (*masker).ghHosts, "claude": (*masker).claudeSettings,
}

// MaskFile returns a file's content with placeholders, and what those stand for.
// A secret that names no host is left out. Without entries, the content is not to be used.
func MaskFile(format, path, content string) (masked string, entries []Entry) {
	const maxEntries = 200
	mask, m := formats[format], &masker{path: path}
	if mask == nil {
		return "", nil
	}
	masked = mask(m, strings.TrimPrefix(content, "\uFEFF"))
	if len(m.entries) > maxEntries {
		return "", nil
	}
	return masked, m.entries
}

// IsOnlyPlaceholders reports whether each line of a file has one, so that nothing is lost with it.
// git writes its file of credentials anew after each login, and takes out one that was refused.
func IsOnlyPlaceholders(content string) bool {
	for line := range strings.Lines(content) {
		if logins := LoginsIn(line); len(logins) != 1 || !strings.Contains(logins[0].Secret, Marker) {
			return false
		}
	}
	return true
}

var netrcToken = lazily(`(?m)^\s*#.*|"(?:[^"\\]|\\.)*"|\S+`)

func (m *masker) netrc(content string) string {
	var words []string
	for _, word := range netrcToken().FindAllString(content, -1) {
		if len(word) >= 2 && word[0] == '"' && word[len(word)-1] == '"' {
			words = append(words, strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(word[1:len(word)-1]))
		} else if comment := strings.TrimSpace(word); !strings.HasPrefix(comment, "#") || (comment == word && len(words) > 0 && words[len(words)-1] == "password") {
			words = append(words, word)
		}
	}
	var machines []map[string]string
	for i := 0; i < len(words); i++ {
		if words[i] == "machine" || words[i] == "default" {
			machines = append(machines, map[string]string{})
		}
		if slices.Contains([]string{"machine", "login", "password", "account"}, words[i]) && len(machines) > 0 && i+1 < len(words) {
			machines[len(machines)-1][words[i]] = words[i+1]
			i++
		}
	}
	var masked strings.Builder
	for _, machine := range machines {
		host, err := ParseHost(machine["machine"])
		login, password := machine["login"], machine["password"]
		switch {
		case err != nil || strings.Contains(host.Name, "*"):
			continue
		case IsTokenAsUser(login, password):
			login = m.add("", login, host)
		case password != "":
			password = m.add(login, password, host)
		default:
			continue
		}
		fmt.Fprintf(&masked, "machine %s%s%s\n", machine["machine"], netrcPair("login", login), netrcPair("password", password))
	}
	return masked.String()
}

func netrcPair(key, value string) string {
	if value == "" {
		return ""
	}
	if strings.ContainsAny(value, " \t\"") {
		value = `"` + strings.NewReplacer(`"`, `\"`, `\`, `\\`).Replace(value) + `"`
	}
	return " " + key + " " + value
}

func (m *masker) gitCredentials(content string) string {
	var masked strings.Builder
	for line := range strings.Lines(content) {
		line = strings.TrimSpace(line)
		logins := LoginsIn(line)
		if len(logins) != 1 || strings.HasPrefix(line, "#") {
			continue
		}
		login := logins[0]
		// git writes the colon before a port as an escape.
		if host, err := HostOfURL(strings.NewReplacer("%3a", ":", "%3A", ":").Replace(login.URL)); err == nil {
			before, after := line[:login.Start], line[login.End:]
			masked.WriteString(before + m.add(before+after, login.Secret, host) + after + "\n")
		}
	}
	return masked.String()
}

var (
	npmLogin     = lazily(`^\s*(//[^\s=]+):(_authToken|_auth|_password)\s*=\s*["']?(.*?)["']?\s*$`)
	npmReference = lazily(`^\$\{(\w+)\??\}$`)
)

// parseNpmLogin returns nil for a line that is no login for a registry.
func parseNpmLogin(line string) (match []string, _ Host) {
	if match = npmLogin().FindStringSubmatch(line); match == nil || match[3] == "" {
		return nil, Host{}
	}
	host, err := HostOfURL("https:" + match[1])
	if err != nil {
		return nil, Host{}
	}
	return match, host
}

func (m *masker) npmrc(content string) string {
	var masked strings.Builder
	for line := range strings.Lines(content) {
		match, host := parseNpmLogin(line)
		if match == nil || npmReference().MatchString(match[3]) {
			masked.WriteString(secretfiles.Redact(line))
			continue
		}
		registry, key, value := match[1], match[2], match[3]
		decoded, err := base64.StdEncoding.DecodeString(value)
		user, password, hasUser := strings.Cut(string(decoded), ":")
		switch {
		case key == "_authToken":
			value = m.add(registry+key, value, host)
		case err == nil && key == "_password":
			value = base64.StdEncoding.EncodeToString([]byte(m.add(registry+key, string(decoded), host)))
		case err == nil && hasUser && password != "":
			value = base64.StdEncoding.EncodeToString([]byte(user + ":" + m.add(registry+key, password, host)))
		default:
			continue
		}
		fmt.Fprintf(&masked, "%s:%s=%s\n", registry, key, value)
	}
	return masked.String()
}

// NpmVariables returns the registries for which an .npmrc takes a token from each variable.
func NpmVariables(content string) map[string][]Host {
	hosts := map[string][]Host{}
	for line := range strings.Lines(content) {
		if match, host := parseNpmLogin(line); match != nil && match[2] == "_authToken" {
			if reference := npmReference().FindStringSubmatch(match[3]); reference != nil {
				hosts[reference[1]] = append(hosts[reference[1]], host)
			}
		}
	}
	return hosts
}

type ghUser struct {
	Token string `yaml:"oauth_token,omitempty"`
}

type ghHost struct {
	ghUser      `yaml:",inline"`
	User        string            `yaml:"user,omitempty"`
	GitProtocol string            `yaml:"git_protocol,omitempty"`
	Users       map[string]ghUser `yaml:"users,omitempty"`
}

func (m *masker) ghHosts(content string) string {
	var file map[string]ghHost
	if yaml.Unmarshal([]byte(content), &file) != nil {
		return ""
	}
	for _, name := range slices.Sorted(maps.Keys(file)) {
		host, err := ParseHost(name)
		if err != nil || strings.Contains(name, "*") {
			delete(file, name)
			continue
		}
		hosts, login := []Host{host}, file[name]
		if github, _ := ProfileNamed("github"); host.Name == "github.com" {
			hosts = append(hosts, github.HostsIn(nil)...)
		} else if strings.HasSuffix(host.Name, ".ghe.com") {
			hosts = append(hosts, Host{"api." + host.Name, httpsPort})
		}
		if login.Token != "" {
			login.Token = m.add("", login.Token, hosts...)
		}
		for _, user := range slices.Sorted(maps.Keys(login.Users)) {
			if token := login.Users[user].Token; token != "" {
				login.Users[user] = ghUser{m.add(user, token, hosts...)}
			}
		}
		file[name] = login
	}
	masked, _ := yaml.Marshal(file) // only text
	return string(masked)
}

// claudeSettings takes Claude Code's settings, which hold the key from a login to the Console.
func (m *masker) claudeSettings(content string) string {
	var settings struct {
		Key string `json:"primaryApiKey"`
	}
	const shortest, remembered = 24, 20
	if json.Unmarshal([]byte(content), &settings) != nil || len(settings.Key) < shortest || !strings.Contains(content, settings.Key) {
		return ""
	}
	anthropic, _ := ProfileNamed("anthropic")
	placeholder := m.add("", settings.Key, anthropic.HostsIn(nil)...)
	m.entries[0].Headers = append(m.entries[0].Headers, anthropic.Headers...)
	// The file also has the key's end, among the keys that the user has approved.
	endOf := func(key string) string { return key[len(key)-remembered:] }
	return strings.NewReplacer(settings.Key, placeholder, endOf(settings.Key), endOf(placeholder)).Replace(content)
}
