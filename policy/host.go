package policy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// Localhost is the one name under which services on the host's loopback are granted.
const Localhost = "localhost"

const (
	maxHostLength  = 253
	maxLabelLength = 63
)

// Real hosts have underscores, and hyphens where the registration rules forbid them.
var lookupProfile = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// NormalizeHost returns the form in which a destination is judged: lower case,
// no trailing dot, Punycode, canonical IP text, and [Localhost] for each of its
// spellings. It refuses anything that is not one plain name or address.
func NormalizeHost(host string) (string, error) {
	if strings.Contains(host, "*") {
		return "", errors.New("a destination cannot hold a wildcard")
	}
	host, err := normalizePattern(host)
	return foldLocalhost(host), err
}

// SplitHostPort splits HOST:PORT and normalises the host.
func SplitHostPort(hostPort string) (host string, port uint16, err error) {
	host, portText, err := net.SplitHostPort(hostPort)
	if err != nil {
		return "", 0, errors.New("want HOST:PORT, such as example.com:443")
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || number == 0 {
		return "", 0, errors.New("the port must be a number from 1 to 65535")
	}
	host, err = NormalizeHost(host)
	return host, uint16(number), err
}

func foldLocalhost(host string) string {
	switch host {
	case "127.0.0.1", "::1", "host.openshell.internal":
		return Localhost
	}
	return host
}

func normalizePattern(host string) (string, error) {
	if len(host) > 4*maxHostLength {
		return "", fmt.Errorf("a name has at most %d characters", maxHostLength)
	}
	if !utf8.ValidString(host) {
		return "", errors.New("a name must be valid UTF-8")
	}
	bare := host
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		bare = host[1 : len(host)-1]
	}
	if addr, err := netip.ParseAddr(bare); err == nil {
		if addr.Zone() != "" {
			return "", errors.New("an address cannot have a zone")
		}
		return addr.Unmap().String(), nil
	}
	name, err := lookupProfile.ToASCII(host)
	if err != nil {
		return "", fmt.Errorf("not a valid name: %w", err)
	}
	if strings.Count(name, "*") != strings.Count(host, "*") {
		return "", errors.New("write a wildcard as a plain *")
	}
	name = strings.TrimSuffix(name, ".")
	if len(name) > maxHostLength {
		return "", fmt.Errorf("a name has at most %d characters", maxHostLength)
	}
	labels := strings.Split(name, ".")
	for _, label := range labels {
		if err := checkLabel(label); err != nil {
			return "", err
		}
	}
	// Clients disagree on what 010.1, 2130706433 or 0x7f000001 means.
	if isNumber(labels[len(labels)-1]) {
		return "", errors.New("neither a name nor an IP address in its usual form")
	}
	return name, checkWildcards(labels)
}

func isNumber(label string) bool {
	if digits, hex := strings.CutPrefix(label, "0x"); hex {
		return strings.Trim(digits, "0123456789abcdef") == ""
	}
	return strings.Trim(label, "0123456789") == ""
}

func checkLabel(label string) error {
	if label == "" {
		return errors.New("a name cannot be empty or have an empty part")
	}
	if len(label) > maxLabelLength {
		return fmt.Errorf("each part of a name has at most %d characters", maxLabelLength)
	}
	for _, r := range label {
		if !strings.ContainsRune("abcdefghijklmnopqrstuvwxyz0123456789-_*", r) {
			return fmt.Errorf("a name cannot hold %q", r)
		}
	}
	return nil
}

func checkWildcards(labels []string) error {
	for i, label := range labels {
		switch {
		case !strings.Contains(label, "*"):
		case len(labels) < 3 || i == len(labels)-1:
			return errors.New("the wildcard is too wide; it needs a domain after it, as in *.example.com")
		case strings.Contains(label, "**") && (i > 0 || label != "**"):
			return errors.New("** can only be the whole first part, as in **.example.com")
		case i > 0 && label != "*":
			return errors.New("after the first part a wildcard must stand alone, as in api.*.example.com")
		}
	}
	return nil
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}
