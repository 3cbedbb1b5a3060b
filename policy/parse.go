package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Parse reads a policy file, in YAML or JSON, and normalises it. The name is
// only for messages. It returns every problem that it found; if any of them is
// an error, so is err, and there is no policy.
func Parse(name string, data []byte, network Network) (*sandboxv1.SandboxPolicy, Problems, error) {
	r := &report{file: name, lines: map[place]int{}}
	p := &sandboxv1.SandboxPolicy{}
	if root := readDocument(r, data); root != nil {
		decoder{r}.message(root, p.ProtoReflect(), "the policy")
	}
	if r.errors == 0 {
		checker{r, network}.policy(p)
	}
	problems, err := r.result()
	if err != nil {
		return nil, problems, err
	}
	return p, problems, nil
}

// ParseRule is like [Parse] for a file with one rule: bare, under its key, or in a policy that has nothing else.
func ParseRule(name string, data []byte, network Network) (*sandboxv1.NetworkPolicyRule, Problems, error) {
	r := &report{file: name, lines: map[place]int{}}
	rule := &sandboxv1.NetworkPolicyRule{}
	if root := readDocument(r, data); root != nil {
		decoder{r}.onlyRule(root, rule)
	}
	given := rule.GetName()
	if r.errors == 0 {
		checker{r, network}.rule(cmp.Or(given, "this"), rule)
		rule.Name = given
	}
	problems, err := r.result()
	if err != nil {
		return nil, problems, err
	}
	return rule, problems, nil
}

func (d decoder) onlyRule(node *yaml.Node, rule *sandboxv1.NetworkPolicyRule) {
	entries := d.pairs(node, "the rule")
	holdsRule := func(p pair) bool {
		return keysOf(rule.ProtoReflect().Descriptor()).fields[p.key.Value] == nil && resolve(p.value).Kind == yaml.MappingNode
	}
	if slices.ContainsFunc(entries, func(p pair) bool { return p.key.Value == "network_policies" }) {
		entries = slices.DeleteFunc(entries, func(p pair) bool { return p.key.Value == "version" })
	}
	switch {
	case !slices.ContainsFunc(entries, holdsRule):
		d.lines[place{message: rule}] = node.Line
		d.fields(entries, rule.ProtoReflect(), "the rule")
	case len(entries) > 1:
		d.failAt(entries[1].key, "the file must hold one rule and nothing else, but has both "+quote(entries[0].key.Value)+" and "+quote(entries[1].key.Value))
	case entries[0].key.Value == "network_policies":
		d.onlyRule(entries[0].value, rule)
	default:
		d.message(entries[0].value, rule.ProtoReflect(), "the rule")
		rule.Name = cmp.Or(rule.Name, entries[0].key.Value)
	}
}

func readDocument(r *report, data []byte) *yaml.Node {
	if len(data) > MaxBytes {
		r.add(1, false, "the file is over the limit of 4 MiB")
		return nil
	}
	var root *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(withYAMLEscapes(data))); ; {
		var document yaml.Node
		err := documents.Decode(&document)
		switch {
		case errors.Is(err, io.EOF) && root == nil:
			r.add(1, false, `the file is empty; a policy that denies everything is the one line "version: 1"`)
			return nil
		case errors.Is(err, io.EOF):
			if (expansion{}).size(root) > MaxBytes {
				r.add(root.Line, false, "with its aliases expanded, the policy is over the limit of 4 MiB")
				return nil
			}
			return root
		case err != nil:
			reportSyntax(r, data, err)
			return nil
		case len(document.Content) == 0 || isNull(document.Content[0]):
		case root != nil:
			r.add(document.Line, false, "a second document starts here; put it in a file of its own, and give --policy twice")
			return nil
		default:
			root = document.Content[0]
		}
	}
}

var jsonEscapes = regexp.MustCompile(`(?i)\\[\\/]|\\ud[89ab]..\\ud[c-f]..`)

// withYAMLEscapes rewrites the escapes of JSON that the YAML library lacks: \/ and surrogate pairs.
func withYAMLEscapes(data []byte) []byte {
	if !json.Valid(data) {
		return data
	}
	return jsonEscapes.ReplaceAllFunc(data, func(escape []byte) []byte {
		var character string
		if err := json.Unmarshal(fmt.Appendf(nil, `"%s"`, escape), &character); err != nil {
			return escape
		}
		return bytes.Trim(strconv.AppendQuoteToASCII(nil, character), `"`)
	})
}

// The YAML library gives the line of a syntax error only in its text.
var syntaxError = regexp.MustCompile(`(?s)^yaml: (?:line (\d+): )?(.*)$`)

func reportSyntax(r *report, data []byte, err error) {
	line, message := 1, err.Error()
	if parts := syntaxError.FindStringSubmatch(message); parts != nil {
		line, _ = strconv.Atoi(parts[1])
		message = parts[2]
	}
	lines := strings.Split(string(data), "\n")
	// The library notices a fault up to two lines late, or names the line before it.
	for i := max(line-3, 0); i < min(line+1, len(lines)); i++ {
		switch text := lines[i]; {
		case strings.HasPrefix(strings.TrimLeft(text, " "), "\t"):
			line, message = i+1, "this line is indented with a tab; YAML needs spaces"
		case strings.HasPrefix(text, "```"):
			line, message = i+1, "this line is a Markdown code fence; delete it"
		case strings.HasPrefix(strings.TrimSpace(text), "//"):
			line, message = i+1, "a comment starts with #, not //"
		case strings.Contains(text, "\u00a0"):
			line, message = i+1, "this line has a no-break space (U+00A0); replace it with a plain one"
		case strings.Contains(text, ": *"):
			line, message = i+1, message+`; a value that starts with * needs quotes, as in "*.example.com"`
		default:
			continue
		}
		break
	}
	r.add(line, false, fmt.Sprintf("not valid YAML: %s", message))
}

// An expansion measures a document as if its aliases were written out, without doing so.
type expansion map[*yaml.Node]int

func (sizes expansion) size(node *yaml.Node) int {
	const tooLarge = MaxBytes + 1
	if node.Kind == yaml.AliasNode {
		return sizes[node.Alias]
	}
	if node.Anchor != "" {
		sizes[node] = tooLarge // an alias inside its own anchor has no end
	}
	total := 1 + len(node.Value)
	for _, child := range node.Content {
		total = min(total+sizes.size(child), tooLarge)
	}
	if node.Anchor != "" {
		sizes[node] = total
	}
	return total
}
