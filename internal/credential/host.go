package credential

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/publicsuffix"

	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

const httpsPort = 443

// Host is where a secret may go.
type Host struct {
	// Name is normalised. A * in it stands for one label, and a ** at its start for one or more.
	Name string
	// Port is zero for any.
	Port uint16
}

func (h Host) String() string {
	if h.Port == httpsPort && !strings.Contains(h.Name, ":") {
		return h.Name
	}
	return text.Endpoint(h.Name, h.Port)
}

// TakesClearText reports whether a secret may go there without TLS. That holds for a port of the loopback that was named.
func (h Host) TakesClearText() bool { return h.Name == policy.Localhost && h.Port != httpsPort }

// ParseHost takes HOST or HOST:PORT. The host may start with "*.".
func ParseHost(written string) (h Host, err error) {
	rest, isWildcard := strings.CutPrefix(strings.TrimSpace(written), "*.")
	if strings.Contains(rest, "/") {
		return Host{}, fmt.Errorf("%q is a URL; want HOST or HOST:PORT", written)
	}
	h.Port = httpsPort
	if strings.LastIndex(rest, ":") > strings.LastIndex(rest, "]") {
		h.Name, h.Port, err = policy.SplitHostPort(rest)
	} else {
		h.Name, err = policy.NormalizeHost(rest)
	}
	if err != nil {
		return Host{}, fmt.Errorf("host %q: %w", written, err)
	}
	if h.Name == policy.PolicySite || h.Name == policy.InferenceSite {
		return Host{}, fmt.Errorf("%s is the daemon's own, and takes no secret", h.Name)
	}
	if !isWildcard {
		return h, nil
	}
	if suffix, _ := publicsuffix.PublicSuffix(h.Name); suffix == h.Name {
		return Host{}, fmt.Errorf("anyone can get a name that matches %q; give each host", written)
	}
	h.Name = "*." + h.Name
	return h, nil
}

// HostOfURL returns the host of a URL, whose scheme may be left out. It fails if a secret would go there in clear text.
func HostOfURL(address string) (Host, error) {
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	parsed, err := url.Parse(strings.TrimSpace(address))
	if err != nil {
		return Host{}, errors.New("it is not a URL") // the parser's error would quote a password
	}
	name, err := policy.NormalizeHost(parsed.Hostname())
	if err != nil {
		return Host{}, err
	}
	port, err := strconv.ParseUint(cmp.Or(parsed.Port(), strconv.Itoa(httpsPort)), 10, 16)
	h := Host{name, uint16(port)}
	if err != nil || port == 0 || (parsed.Scheme != "https" && (parsed.Scheme != "http" || !h.TakesClearText())) {
		return Host{}, errors.New("it is neither HTTPS, nor HTTP to a port of the loopback")
	}
	return h, nil
}

// Covers reports whether one of some hosts stands for a normalised name and a port.
func Covers(hosts []Host, name string, port uint16) bool {
	return slices.ContainsFunc(hosts, func(h Host) bool { return (h.Port == port || h.Port == 0) && matches(h.Name, name) })
}

func matches(pattern, name string) bool {
	if suffix, isDeep := strings.CutPrefix(pattern, "**"); isDeep {
		return strings.HasSuffix(name, suffix)
	}
	before, after, isWildcard := strings.Cut(pattern, "*")
	if !isWildcard {
		return pattern == name
	}
	rest, hasStart := strings.CutPrefix(name, before)
	label, hasEnd := strings.CutSuffix(rest, after)
	return hasStart && hasEnd && label != "" && !strings.Contains(label, ".")
}
