package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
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

func (a *app) printJSON(value any) error {
	encoded, err := encodeJSON(value, "  ")
	a.write(encoded)
	return err
}

// encodeJSON escapes more than JSON requires, because it too may reach a terminal. With no indent it gives one line.
func encodeJSON[T any](value T, indent string) (string, error) {
	var encoded, safe strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return "", fmt.Errorf("encode the result: %w", err)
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
	return safe.String(), nil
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
