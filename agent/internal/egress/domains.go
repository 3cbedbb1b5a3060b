package egress

import (
	"slices"
	"strings"

	"golang.org/x/net/publicsuffix"
)

// internalEndings are reserved for private use, or are so common there that nobody can register them.
// Any other unknown ending may be served by an alternative root, or have been delegated since this build.
var internalEndings = []string{"internal", "local", "localdomain", "test", "lan", "corp", "home", "svc", "home.arpa"}

// IsInternal reports whether a query for a name stays where no outsider can read
// it. domains are those that count as internal besides the search domains.
func IsInternal(name string, domains []string) bool {
	isUnder := func(domain string) bool { return strings.HasSuffix("."+name, "."+domain) }
	if !strings.Contains(name, ".") || slices.ContainsFunc(internalEndings, isUnder) {
		return true
	}
	return slices.ContainsFunc(slices.Concat(domains, readConfig().Search), func(domain string) bool {
		domain = strings.ToLower(strings.Trim(domain, "."))
		return isUnder(domain) && !isOpenToAnyone(domain)
	})
}

// IsPublic reports whether a name belongs to the public DNS. A name under an unknown ending
// is neither public nor internal: it may lead to a private address, and a stranger may serve it.
func IsPublic(name string, internalDomains []string) bool {
	return HasPublicEnding(name) && !IsInternal(name, internalDomains)
}

// isOpenToAnyone reports whether strangers can register names under a domain, as under com or github.io.
func isOpenToAnyone(domain string) bool {
	if !strings.Contains(domain, ".") {
		return isTopLevelDomain(domain)
	}
	suffix, _ := publicsuffix.PublicSuffix(domain)
	return suffix == domain
}

// HasPublicEnding reports whether a name has several labels, of which the last is an ICANN top-level domain.
func HasPublicEnding(name string) bool {
	last := name[strings.LastIndex(name, ".")+1:]
	return last != name && isTopLevelDomain(last)
}

func isTopLevelDomain(label string) bool {
	// Some, such as za, are on the list only through the domains below them.
	return slices.ContainsFunc([]string{"a.", "a.co.", "a.com."}, func(below string) bool {
		_, icann := publicsuffix.PublicSuffix(below + label)
		return icann
	})
}
