// Package text makes what a sandbox chose safe to show. It is not part of the
// module's Go API.
package text

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Printable escapes every character that could move a terminal's cursor, start a
// new line, or reorder or hide what is around it.
func Printable(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&b, `\x%02x`, s[0])
		case unicode.IsPrint(r):
			b.WriteRune(r)
		default:
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
		s = s[size:]
	}
	return b.String()
}

// Endpoint writes HOST:PORT, with brackets around an IPv6 address.
func Endpoint[Port uint16 | uint32](host string, port Port) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// Count writes a number and a noun with a regular plural.
func Count[N int | int64 | uint32 | uint64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// RuleName returns the name of a rule that is written for one endpoint.
func RuleName(host string, port uint16) string {
	return fmt.Sprintf("allow_%s_%d", strings.NewReplacer(".", "_", "-", "_", ":", "", "*", "").Replace(host), port)
}

// Abridged lists a few items, and counts the rest.
func Abridged(items []string) string {
	const shown = 4
	if len(items) > shown {
		return strings.Join(items[:shown], ", ") + " and " + Count(len(items)-shown, "other")
	}
	return strings.Join(items, ", ")
}
