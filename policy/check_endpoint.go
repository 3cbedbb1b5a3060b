package policy

import (
	"cmp"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func (c checker) endpoint(e *sandboxv1.NetworkEndpoint) {
	e.AdvisorProposed, e.ProviderCredentialed = false, false
	errorsBefore := c.errors
	c.host(e)
	if c.errors == errorsBefore { // the port may be part of a bad host
		c.ports(e)
	}
	c.allowedIPs(e)
	c.requests(e)
	c.credentials(e)
}

func (c checker) host(e *sandboxv1.NetworkEndpoint) {
	where, written := at(e, "host"), strings.TrimSpace(e.Host)
	if written == "" {
		e.Host = ""
		if len(e.AllowedIps) == 0 {
			c.fail(where, "an endpoint needs a host, or allowed_ips in its place")
		}
		return
	}
	host, err := normalizePattern(written)
	switch {
	case err != nil:
		c.fail(where, "host "+quote(written)+explainHost(written, err))
	case c.network.forbids(host):
		c.fail(where, "host "+quote(written)+" can never be allowed: it is a metadata, link-local, multicast, unspecified or stand-in address")
	default:
		e.Host = host
	}
}

// explainHost recognises what people write in place of a host, and shows the fix.
func explainHost(written string, cause error) string {
	if strings.Contains(written, "${") || strings.Contains(written, "{{") || strings.HasPrefix(written, "<") {
		return " is a placeholder that was not filled in"
	}
	if _, err := netip.ParsePrefix(written); err == nil {
		return " is an address range; leave host out, and write allowed_ips: [" + written + "]"
	}
	what, text := " is a URL", written
	if !strings.Contains(written, "://") {
		what, text = " has a port or path in it", "https://"+written
	}
	if u, err := url.Parse(text); err == nil {
		if host, err := normalizePattern(u.Hostname()); err == nil {
			port := cmp.Or(u.Port(), map[string]string{"http": "80", "ws": "80", "ssh": "22"}[u.Scheme], "443")
			if strings.ContainsAny(host, "*:") {
				host = quote(host)
			}
			return what + "; write host: " + host + " and port: " + port
		}
	}
	return ": " + cause.Error()
}

func (c checker) allowedIPs(e *sandboxv1.NetworkEndpoint) {
	const broadBelow = 16
	for i, written := range e.AllowedIps {
		where := place{e, "allowed_ips", i + 1}
		addresses, ok := parseRange(strings.TrimSpace(written))
		switch {
		case !ok:
			c.fail(where, quote(written)+" in allowed_ips is neither an address nor a range such as 10.0.0.0/24")
			continue
		case c.network.forbidsAll(addresses):
			c.fail(where, quote(written)+" can never be allowed: it is a metadata, link-local, multicast, unspecified or stand-in address")
		case addresses.Addr().IsLoopback() && !addresses.IsSingleIP():
			c.warn(where, "a range never covers loopback; list each address, or use host: localhost")
		case addresses.Bits() < broadBelow:
			c.warn(where, quote(written)+" is a very wide range")
		}
		e.AllowedIps[i] = formatRange(addresses)
	}
	if len(e.AllowedIps) > 0 && foldLocalhost(e.Host) == Localhost {
		c.warn(at(e, "allowed_ips"), "allowed_ips has no effect here: "+e.Host+" is the host's loopback, which is granted by port")
	}
}

func (c checker) credentials(e *sandboxv1.NetworkEndpoint) {
	c.choice(at(e, "credential_signing"), &e.CredentialSigning, "sigv4", "sigv4:body", "sigv4:no_body")
	switch where := at(e, "credential_signing"); {
	case e.CredentialSigning != "" && e.SigningService == "":
		c.fail(where, "credential_signing needs signing_service")
	case e.CredentialSigning != "" && e.RequestBodyCredentialRewrite:
		c.fail(where, "credential_signing cannot be combined with request_body_credential_rewrite")
	}
	if e.CredentialBinding != nil && e.CredentialBinding.Provider == "" {
		c.warn(at(e, "credential_binding"), "credential_binding has no effect without the name of a provider")
	}
	needsInspection := e.CredentialBinding != nil || e.CredentialSigning != "" || e.RequestBodyCredentialRewrite || e.WebsocketCredentialRewrite
	if needsInspection && e.Tls == tlsSkip && !e.AllowUninspectedCredentials {
		c.warn(at(e, "tls"), "with tls: skip, "+describe(e)+" gets no secret, only its placeholder")
	}
}

func describe(e *sandboxv1.NetworkEndpoint) string {
	first := append(PortsOf(e), PortRange{})[0]
	return net.JoinHostPort(cmp.Or(e.GetHost(), "any host"), first.String())
}

func withoutRepeats[T comparable](items []T) []T {
	if len(items) < 2 {
		return items
	}
	seen := make(map[T]bool, len(items))
	return slices.DeleteFunc(items, func(item T) bool {
		repeat := seen[item]
		seen[item] = true
		return repeat
	})
}
