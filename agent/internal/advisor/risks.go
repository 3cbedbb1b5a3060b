package advisor

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/idna"
	"golang.org/x/net/publicsuffix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Anyone can receive data at these, without an account or with a free one.
var dropSites = map[string][]string{
	"a paste or file-drop service": {
		"0x0.st", "bashupload.com", "catbox.moe", "dpaste.com", "dpaste.org", "file.io", "gist.github.com", "gofile.io", "hastebin.com", "paste.ee",
		"paste.rs", "pastebin.com", "rentry.co", "temp.sh", "termbin.com", "transfer.sh",
	},
	"a tunnel service": {
		"bore.pub", "devtunnels.ms", "lhr.life", "loca.lt", "localhost.run", "localtunnel.me", "ngrok-free.app", "ngrok-free.dev", "ngrok.app", "ngrok.dev",
		"ngrok.io", "pinggy.io", "pinggy.link", "serveo.net", "trycloudflare.com",
	},
	"a webhook or request-capture service": {
		"beeceptor.com", "burpcollaborator.net", "hooks.slack.com", "hooks.zapier.com", "interact.sh", "oast.fun", "oast.live", "oast.me", "oast.online",
		"oast.pro", "oast.site", "oastify.com", "pipedream.net", "requestbin.com", "requestcatcher.com", "smee.io", "webhook.site",
	},
}

func isUnder(host string, domains []string) bool {
	return slices.ContainsFunc(domains, func(domain string) bool { return host == domain || strings.HasSuffix(host, "."+domain) })
}

func dropSite(host string) string {
	for kind, domains := range dropSites {
		if isUnder(host, domains) {
			return kind
		}
	}
	return ""
}

// Known is a policy as the advisor sees it. It is safe for concurrent use.
type Known struct {
	Engine *policy.Engine
	// nearby has each allowed domain under its shape, and under that with any one letter dropped.
	nearby func() map[string]string
}

// NewKnown costs nothing until a host is compared.
func NewKnown(engine *policy.Engine, of *sandboxv1.SandboxPolicy) *Known {
	return &Known{engine, sync.OnceValue(func() map[string]string {
		allowed := map[string]string{}
		for _, rule := range of.GetNetworkPolicies() {
			for _, endpoint := range rule.GetEndpoints() {
				if domain := registered(endpoint.GetHost()); domain != "" && !strings.Contains(domain, "*") {
					allowed[domain] = domain
				}
			}
		}
		nearby := map[string]string{}
		for _, domain := range slices.Sorted(maps.Keys(allowed)) {
			for _, key := range withOneDropped(shapeOf(domain)) {
				nearby[key] = domain
			}
		}
		maps.Copy(nearby, allowed) // no other domain's shape may hide one
		return nearby
	})}
}

// registered returns the part of a public name that somebody has registered, or "".
func registered(host string) string {
	domain, err := publicsuffix.EffectiveTLDPlusOne(host)
	_, isPublic := publicsuffix.PublicSuffix(host[strings.LastIndex(host, ".")+1:])
	if _, notAddress := netip.ParseAddr(host); err != nil || !isPublic || notAddress == nil {
		return ""
	}
	return domain
}

// These look alike in most fonts. The last ones are Cyrillic and Greek.
var lookAlikes = strings.NewReplacer("0", "o", "1", "l", "i", "l", "rn", "m", "vv", "w",
	"а", "a", "е", "e", "о", "o", "р", "p", "с", "c", "х", "x", "у", "y", "і", "l", "ѕ", "s", "һ", "h", "ο", "o", "α", "a")

func shapeOf(domain string) string {
	shown, _ := idna.ToUnicode(domain) // on an error it is as good as it gets
	return lookAlikes.Replace(shown)
}

// Two names are one slip apart if they have one of these in common. Short names are too close to each other for that.
func withOneDropped(shape string) []string {
	const shortest = len("pypi.org")
	keys, letters := []string{shape}, []rune(shape)
	for i := 0; i < len(letters) && len(letters) >= shortest; i++ {
		keys = append(keys, string(letters[:i])+string(letters[i+1:]))
	}
	return keys
}

// imitated returns an allowed domain that a host could be taken for, or "".
func (k *Known) imitated(host string) string {
	domain, nearby := registered(host), k.nearby()
	if domain == "" || nearby[domain] == domain {
		return ""
	}
	for _, key := range withOneDropped(shapeOf(domain)) {
		if nearby[key] != "" {
			return nearby[key]
		}
	}
	labels := strings.Split(host, ".")
	for i := 2; i < len(labels); i++ {
		if inner := registered(strings.Join(labels[:i], ".")); inner != "" && nearby[inner] == inner {
			return inner
		}
	}
	return ""
}

// looksEncoded goes by a long label whose letters are as mixed as those of hex or base32, or by sheer length.
func looksEncoded(host string) bool {
	const longName, longLabel, mixedBits = 100, 20, 3
	return len(host) > longName || slices.ContainsFunc(strings.FieldsFunc(host, func(r rune) bool { return r == '.' || r == '-' }), func(label string) bool {
		var bits, digits float64
		for _, letter := range label {
			bits -= math.Log2(float64(strings.Count(label, string(letter)))/float64(len(label))) / float64(len(label))
			if letter <= '9' {
				digits++
			}
		}
		return len(label) >= longLabel && digits >= 2 && bits >= mixedBits
	})
}

// Risks returns the findings that a host and a program call for, beside those of their rule.
func (k *Known) Risks(host, program string) []policy.Finding {
	var found []policy.Finding
	if allowed := k.imitated(host); allowed != "" {
		found = append(found, warning("look_alike", "The host looks like "+allowed+", which is allowed, but it is another domain."))
	}
	if looksEncoded(host) {
		found = append(found, warning("encoded_name", "The name looks like encoded data, which may be what the program wants to send."))
	}
	if kind := dropSite(host); kind != "" {
		found = append(found, warning("drop_site", "The host is "+kind+", where anyone can receive data."))
	}
	return append(found, programRisks(program)...)
}

func programRisks(program string) []policy.Finding {
	for _, folder := range []string{"/tmp/", "/var/tmp/", "/dev/shm/"} {
		if strings.HasPrefix(program, folder) {
			const text = "The program is in a temporary folder, where anything can take its place."
			return []policy.Finding{warning("temporary_program", text)}
		}
	}
	return nil
}

// denialRisks returns what the denials showed, beyond their host and program.
func denialRisks(s *access.Aggregate) []policy.Finding {
	var found []policy.Finding
	if s.Stage == access.SSRF {
		found = append(found, notice("refused_address", "It was refused for its address, which is the guard against SSRF."))
	}
	const firstEphemeralPort = 32768
	if name := buildDaemonOf(path.Base(s.Program)); name != "" && s.Host == policy.Localhost && s.Port >= firstEphemeralPort {
		found = append(found, policy.BuildDaemonFinding(name, s.Port))
	}
	if len(s.Packages) > 0 {
		found = append(found, warning("install_script", fmt.Sprintf(
			"It seems to be the install script of the package %s, and not the installer. The rule would serve every other use of %.200s too.",
			strings.Join(quoted(s.Packages), " or "), text.Printable(path.Base(s.Program)))))
	}
	if len(s.Secrets) > 0 {
		found = append(found, warning("carries_secret", "Its requests can carry "+text.Abridged(s.Secrets)+", and so act with your rights there."))
	}
	if s.Replaceable && !isSystemProgram(s.Program) {
		found = append(found, notice("replaceable_program", replaceableText))
	}
	return found
}

// buildDaemonOf names the daemon that a program is a client of, for those that have no fixed port.
func buildDaemonOf(program string) string {
	switch program {
	case "java", "gradle", "gradlew", "mvnd":
		return "a Gradle, Kotlin or Maven daemon"
	case "bazel", "bazel-real", "bazelisk":
		return "Bazel's server"
	case "buck2":
		return "Buck's daemon"
	}
	return ""
}

func quoted(names []string) (list []string) {
	for _, name := range names {
		list = append(list, strconv.Quote(name))
	}
	return list
}

const replaceableText = "The sandbox can overwrite this program, and so give the grant to any other."

// isSystemProgram reports whether a path is in a folder that only root writes. That a run as root can
// overwrite it is true of all its proposals, so the rationale says it, and no finding flags them all.
func isSystemProgram(path string) bool {
	return slices.ContainsFunc([]string{"/usr/", "/bin/", "/sbin/", "/lib/"}, func(folder string) bool {
		return strings.HasPrefix(path, folder)
	})
}

func notice(code, text string) policy.Finding {
	return policy.Finding{Code: code, Severity: policy.Notice, Text: text}
}

func warning(code, text string) policy.Finding {
	return policy.Finding{Code: code, Severity: policy.Warning, Text: text}
}
