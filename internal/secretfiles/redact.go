package secretfiles

import (
	"regexp"
	"strings"
	"sync"
)

// The endings of the keys whose values are secret.
const secretKeys = `token|pass(word|wd|phrase)|secret|_auth|authident|extraheader|(api|access|secret|private|signing\.)[_-]?key`

// These are compiled late, because every start of the program would pay for them.
var (
	secretSetting = lazily(`(?i)(` + secretKeys + `|^\s*key|:key)["']?(\s*[=:]\s*|\s+")(?P<value>.*)`)
	secretElement = lazily(`(?is)(<(master|` + secretKeys + `)>)\s*[^$\s].*?(</)`)
	// A variable's name is no secret.
	reference = lazily(`^["']?\$\{?\w+\}?["']?\s*$`)
	// A login with no password is a token where the URL is HTTP's.
	loginInURL = lazily(`(?i)(https?://)[^/\s$]+@`)
)

func lazily(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// Redact returns a file of settings without its tokens and passwords. It knows
// the forms KEY=VALUE, KEY: VALUE, KEY "VALUE" and <KEY>VALUE</KEY>, and logins in URLs.
func Redact(content string) string {
	content = loginInURL().ReplaceAllString(content, "$1")
	if strings.HasPrefix(strings.TrimLeft(content, "\ufeff \t\r\n"), "<") {
		return secretElement().ReplaceAllString(content, "$1</")
	}
	var kept strings.Builder
	droppedIndent := -1
	for line := range strings.Lines(content) {
		indent := len(line) - len(strings.TrimLeft(line, " \t"))
		if droppedIndent >= 0 && indent > droppedIndent { // the value goes on
			continue
		}
		droppedIndent = -1
		match := secretSetting().FindStringSubmatch(line)
		if match != nil && !reference().MatchString(match[secretSetting().SubexpIndex("value")]) {
			droppedIndent = indent
			continue
		}
		kept.WriteString(line)
	}
	return kept.String()
}
