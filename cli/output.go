package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

const (
	formatTable = "table"
	formatJSON  = "json"
)

func (a *app) wantsJSON() bool { return a.output == formatJSON }

// notice writes one printable line to stderr.
func (a *app) notice(format string, args ...any) {
	fmt.Fprintln(a.stderr, "openshell: "+text.Printable(fmt.Sprintf(format, args...)))
}

// result writes one printable line to stdout.
func (a *app) result(format string, args ...any) {
	a.write(text.Printable(fmt.Sprintf(format, args...)) + "\n")
}

// write is for results that are printable already. If it fails, so does the command.
func (a *app) write(printable string) {
	_, err := a.stdout.WriteString(printable)
	a.writeErr = cmp.Or(a.writeErr, err)
}

// printJSON escapes more than JSON requires, because it too may reach a terminal.
func (a *app) printJSON(value any) error {
	var encoded, safe strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return fmt.Errorf("encode the result: %w", err)
	}
	for _, r := range encoded.String() {
		if r == '\n' || unicode.IsPrint(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	a.write(safe.String())
	return nil
}

func (a *app) printYAML(part proto.Message) error {
	encoded, err := policy.EncodeYAML(part)
	if err == nil {
		a.write(string(encoded))
	}
	return err
}

// listOf converts each item. The result is never nil, so in JSON it is never null.
func listOf[From, To any](items []From, convert func(From) To) []To {
	list := make([]To, len(items))
	for i, item := range items {
		list[i] = convert(item)
	}
	return list
}

func orEmpty[T any](items []T) []T { return append([]T{}, items...) }

// ago says how long before now a time in Unix milliseconds was.
func ago(ms int64, now time.Time) string {
	const day = 24 * time.Hour
	switch since := max(now.Sub(time.UnixMilli(ms)), 0); {
	case ms == 0:
		return "never"
	case since < time.Minute:
		return fmt.Sprintf("%ds ago", since/time.Second)
	case since < time.Hour:
		return fmt.Sprintf("%dm ago", since/time.Minute)
	case since < 2*day:
		return fmt.Sprintf("%dh ago", since/time.Hour)
	default:
		return fmt.Sprintf("%dd ago", since/day)
	}
}

// timestamp gives Unix milliseconds as local time, and zero as nothing.
func timestamp(ms int64) string {
	if ms == 0 {
		return ""
	}
	return time.UnixMilli(ms).Format(time.DateTime)
}
