package credential

import (
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
)

var (
	// secretWords make a name secret wherever they stand in it, and lastWords only at its end.
	secretWords = []string{"TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "APIKEY", "CREDENTIALS", "CREDENTIAL"}
	lastWords   = []string{"KEY", "PAT", "PASS", "PWD", "AUTH", "JWT", "COOKIE", "WEBHOOK"}
	// A name that ends in one of these is about a secret, and holds none.
	aboutWords = []string{
		"FILE", "PATH", "DIR", "URL", "URI", "HOST", "ENDPOINT", "SOCK", "ID", "NAME", "ARN", "TYPE", "MODE", "SOURCE", "STORE",
		"HELPER", "COMMAND", "CMD", "PROVIDER", "BACKEND", "TTL", "MS", "TIMEOUT", "EXPIRATION", "LIMIT", "LENGTH",
	}
	harmlessNames = []string{"PWD", "GPG_KEY", "GOAUTH", "STARSHIP_SESSION_KEY"}
	plainValue    = lazily(`^(?i:true|false|yes|no|on|off|none|\d{0,3})$`)
	tokenRest     = lazily(`^[\w.-]{16,}$`)
	loginInURL    = lazily(`([a-zA-Z][a-zA-Z0-9+.-]*://)([^/\s@]+)@([^/\s,|?#]+)`)
	secretText    = lazily(`-----BEGIN [A-Z ]*PRIVATE KEY|(?i:authorization[:=] ?(bearer|basic)|\bpassword=)\s*\S`)
)

// These are compiled late, because every start of the program would pay for them.
func lazily(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// LooksSecret goes by a variable's name, and by what its value is like.
func LooksSecret(name, value string) bool {
	if name == AWSKeyID { // it goes with the secret key, and is of no use alone
		return true
	}
	if hasSecretName(name) && !strings.HasPrefix(value, "/") && !plainValue().MatchString(value) {
		return true
	}
	if hasSecretName(name) && strings.HasPrefix(value, "/") && !isPath(value) {
		return true
	}
	return looksLikeToken(value) || len(LoginsIn(value)) > 0 || (mayHoldText(value) && secretText().MatchString(value))
}

func hasSecretName(name string) bool {
	words := strings.FieldsFunc(strings.ToUpper(name), func(r rune) bool { return r < 'A' || r > 'Z' })
	if len(words) == 0 || slices.Contains(harmlessNames, name) || strings.HasPrefix(name, "GIT_CONFIG_KEY_") {
		return false
	}
	last := words[len(words)-1]
	isSecret := func(word string) bool { // also as in PGPASSWORD
		return slices.ContainsFunc(secretWords, func(secret string) bool { return strings.HasSuffix(word, secret) })
	}
	isWebhook := slices.Contains(words, "WEBHOOK") && last == "URL"
	hasKey := strings.Contains(strings.ToUpper(name), "API_KEY") || strings.Contains(strings.ToUpper(name), "PRIVATE_KEY")
	return isWebhook || !slices.Contains(aboutWords, last) && (hasKey || slices.Contains(lastWords, last) || slices.ContainsFunc(words, isSecret))
}

// isPath tells a file's path from a key in Base64 that starts with a slash.
func isPath(value string) bool {
	first, _, isNested := strings.Cut(value[1:], "/")
	return isNested && first == strings.ToLower(first) && !strings.ContainsAny(value, "+=")
}

func looksLikeToken(value string) bool {
	prefix := prefixOf(value)
	return claimsOf(value) != nil || (prefix != "" && tokenRest().MatchString(value[len(prefix):]) && strings.ContainsAny(value, "0123456789"))
}

func mayHoldText(value string) bool {
	lower := strings.ToLower(value)
	return strings.Contains(lower, "private key") || strings.Contains(lower, "authorization") || strings.Contains(lower, "password=")
}

// URLLogin is the secret part of a login in a URL: its password, or a token in the place of its user.
type URLLogin struct {
	// Start and End are where the secret is written in the text, and Secret is that without its escapes.
	Start, End int
	Secret     string
	// URL has only the scheme and the host.
	URL string
}

// LoginsIn returns those of the URLs in a text.
func LoginsIn(text string) (logins []URLLogin) {
	if !strings.Contains(text, "://") || !strings.Contains(text, "@") {
		return nil
	}
	for _, at := range loginInURL().FindAllStringSubmatchIndex(text, -1) {
		login := URLLogin{Start: at[4], End: at[5], URL: text[at[2]:at[3]] + text[at[6]:at[7]]}
		user, password, _ := strings.Cut(text[login.Start:login.End], ":")
		switch {
		case IsTokenAsUser(user, password):
			login.End = login.Start + len(user)
		case password != "":
			login.Start += len(user) + len(":")
		default:
			continue
		}
		login.Secret = text[login.Start:login.End]
		if unescaped, err := url.PathUnescape(login.Secret); err == nil {
			login.Secret = unescaped
		}
		logins = append(logins, login)
	}
	return logins
}

// IsTokenAsUser reports whether the secret of a login is its user, as forges allow.
func IsTokenAsUser(user, password string) bool {
	return password == "x-oauth-basic" || (password == "" && looksLikeToken(user))
}
