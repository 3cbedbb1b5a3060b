package policy

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// Servers disagree on what a path means. This file lists what they might make of one.

// A pathReading is a path as one kind of server understands it, spelt as the patterns of rules are.
type pathReading struct {
	path string
	// needsAllow is false for a reading that only takes %2F for a slash. With allow_encoded_slash,
	// a policy says that its server does not, so only deny rules look at that one.
	needsAllow bool
}

// maxReadings bounds the work on one path. No path that a real client sends comes near it.
const maxReadings = 64

var errTooManyReadings = errors.New("the path mixes too many escapes, dots, semicolons and slashes to tell what a server makes of it")

var (
	// IIS reads this as a character, and other servers as text.
	unicodeEscape = regexp.MustCompile(`%[uU][[:xdigit:]]{4}`)
	parameters    = regexp.MustCompile(`;[^/]*`)
	slashes       = regexp.MustCompile(`//+`)
	authority     = regexp.MustCompile(`^//+[^/]+/?`)

	decodeAll = strings.NewReplacer("%2E", ".", "%3B", ";", `\`, "%5C")
)

// serverSteps are what some server or proxy does to a path before it picks a handler.
// A chain of them may take any of the steps, in any order.
var serverSteps = []func(string) string{
	replacing("%2E", "."), replacing("%3B", ";"), replacing("%5C", `\`), replacing(`\`, "/"),
	cutParameters, cuttingAt(";"), cuttingAt("%00"), mergeSlashes, resolveDots,
	// To the URL parser of browsers and Node, //x/y is the path /y on the host x.
	func(path string) string { return authority.ReplaceAllString(path, "/") },
}

func replacing(old, with string) func(string) string {
	return func(path string) string { return strings.ReplaceAll(path, old, with) }
}

func cuttingAt(mark string) func(string) string {
	return func(path string) string {
		before, _, _ := strings.Cut(path, mark)
		return before
	}
}

func cutParameters(path string) string { return parameters.ReplaceAllString(path, "") }
func mergeSlashes(path string) string  { return slashes.ReplaceAllString(path, "/") }

// resolveDots removes the segments . and .., as in RFC 3986, section 5.2.4.
func resolveDots(path string) string {
	if !strings.HasPrefix(path, "/") {
		return path
	}
	segments := strings.Split(path[1:], "/")
	var kept []string
	for i, segment := range segments {
		if segment == ".." && len(kept) > 0 {
			kept = kept[:len(kept)-1]
		}
		if segment != "." && segment != ".." {
			kept = append(kept, segment)
		} else if i == len(segments)-1 {
			kept = append(kept, "")
		}
	}
	return "/" + strings.Join(kept, "/")
}

// respell gives each byte one spelling, but keeps apart the escaped and the plain forms that
// serverSteps tell apart. A % that begins no escape stands for itself.
func respell(raw string) string {
	out := make([]byte, 0, len(raw))
	for i := 0; i < len(raw); i++ {
		b, isEscaped := raw[i], false
		if b == '%' {
			if decoded, err := url.PathUnescape(raw[i:min(i+3, len(raw))]); err == nil {
				b, isEscaped = decoded[0], true
				i += 2
			}
		}
		isPlain := staysPlain(b)
		if strings.IndexByte(`.;/\`, b) >= 0 {
			isPlain = !isEscaped
		}
		if isPlain {
			out = append(out, b)
		} else {
			out = appendEscape(out, b)
		}
	}
	return string(out)
}

// canonicalPath returns the reading with no dot segment, no parameter and no repeated slash.
func canonicalPath(raw string) string {
	path := decodeAll.Replace(respell(raw))
	return resolveDots(mergeSlashes(cutParameters(path)))
}

// readingsOf returns all that servers might take a path for. The first is the path as it was sent.
func readingsOf(raw string) ([]pathReading, error) {
	sent := respell(raw)
	if !strings.ContainsAny(sent, `%;\`) && !strings.Contains(sent, "//") && !strings.Contains(sent, "/.") {
		return []pathReading{{sent, true}}, nil
	}
	forms, err := applyInAnyOrder([]string{sent}, serverSteps)
	if err != nil {
		return nil, err
	}
	needingAllow := len(forms)
	forms, err = applyInAnyOrder(forms, append(slices.Clip(serverSteps), replacing(encodedSlash, "/")))
	if err != nil {
		return nil, err
	}
	// Dots beside an encoded slash can lead out of the folder that a rule allows.
	if slices.ContainsFunc(forms, func(form string) bool { return resolveDots(form) != form }) {
		needingAllow = len(forms)
	}
	var readings []pathReading
	for i, form := range forms {
		readings = append(readings, pathReading{decodeAll.Replace(form), i < needingAllow})
	}
	return withoutRepeats(readings), nil
}

// applyInAnyOrder appends to forms every other form that the steps can make of them.
func applyInAnyOrder(forms []string, steps []func(string) string) ([]string, error) {
	for i := 0; i < len(forms); i++ {
		for _, step := range steps {
			if next := step(forms[i]); !slices.Contains(forms, next) {
				forms = append(forms, next)
			}
		}
		if len(forms) > maxReadings {
			return nil, errTooManyReadings
		}
	}
	return forms, nil
}
