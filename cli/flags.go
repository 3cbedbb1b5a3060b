package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

const envAnnotation = "openshell_variable"

// bindEnv makes a variable the value of a flag that is not given. The flag's
// Changed stays false then, and an empty variable counts as unset.
func bindEnv(flags *pflag.FlagSet, name, variable string) {
	flags.Lookup(name).Usage += " [$" + variable + "]"
	must(flags.SetAnnotation(name, envAnnotation, []string{variable}))
}

func applyEnv(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		for _, variable := range flag.Annotations[envAnnotation] {
			if value := os.Getenv(variable); value != "" && !flag.Changed {
				if cause := flag.Value.Set(value); cause != nil {
					err = errors.Join(err, fmt.Errorf("invalid value %q in %s: %w", value, variable, cause))
				}
			}
		}
	})
	return err
}

// must is for errors that only a mistake in a command's definition can cause.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// choiceFlag defines a flag that takes one of a few words, in any case.
func choiceFlag(flags *pflag.FlagSet, target *string, name, shorthand, initial, usage string, words ...string) {
	*target = initial
	flags.VarP(choice{target, words}, name, shorthand, usage+": "+strings.Join(words, ", "))
}

type choice struct {
	value *string
	words []string
}

func (c choice) Type() string   { return "word" }
func (c choice) String() string { return *c.value }

func (c choice) Set(word string) error {
	word = strings.ToLower(word)
	if !slices.Contains(c.words, word) {
		return errors.New("want one of: " + strings.Join(c.words, ", "))
	}
	*c.value = word
	return nil
}

// rangeList is a flag of address ranges, repeated or with commas between.
type rangeList []netip.Prefix

func (l *rangeList) Type() string { return "ranges" }

func (l *rangeList) String() string {
	texts := make([]string, len(*l))
	for i, addresses := range *l {
		texts[i] = addresses.String()
	}
	return strings.Join(texts, ",")
}

func (l *rangeList) Set(list string) error {
	for _, entry := range splitList(list) {
		addresses, err := netip.ParsePrefix(entry)
		if err != nil {
			return fmt.Errorf("%q is not a range such as 203.0.113.0/24", entry)
		}
		*l = append(*l, addresses.Masked())
	}
	return nil
}

func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
}

type ipv4Range netip.Prefix

func (r *ipv4Range) Type() string   { return "range" }
func (r *ipv4Range) String() string { return netip.Prefix(*r).String() }

func (r *ipv4Range) Set(text string) error {
	addresses, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil || !addresses.Addr().Is4() || addresses.Bits() > 24 {
		return errors.New("want an IPv4 range of at least 256 addresses, such as 198.18.0.0/15")
	}
	*r = ipv4Range(addresses.Masked())
	return nil
}

// span is a flag for a length of time. Beside Go's units it takes days.
type span time.Duration

func (s *span) Type() string { return "duration" }

func (s *span) String() string {
	if *s == 0 {
		return ""
	}
	return time.Duration(*s).String()
}

func (s *span) Set(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	var whole time.Duration
	if count, rest, hasDays := strings.Cut(text, "d"); hasDays {
		if days, err := strconv.ParseUint(count, 10, 16); err == nil {
			whole, text = time.Duration(days)*24*time.Hour, cmp.Or(rest, "0")
		}
	}
	length, err := time.ParseDuration(text)
	if err != nil || length < 0 || whole+length < time.Millisecond {
		return errors.New("want a length of time with its unit, such as 30s, 15m, 1h30m or 7d")
	}
	*s = span(whole + length)
	return nil
}

func (s *span) milliseconds() int64 { return time.Duration(*s).Milliseconds() }
