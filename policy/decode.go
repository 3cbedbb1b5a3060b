package policy

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/structpb"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A decoder fills messages from YAML nodes, and notes the line of everything in them.
type decoder struct{ *report }

type pair struct{ key, value *yaml.Node }

func (d decoder) failAt(node *yaml.Node, message string) { d.add(node.Line, false, message) }

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return resolve(node).ShortTag() == "!!null" }

// pairs returns a mapping's own entries, then those that its merge keys add.
func (d decoder) pairs(node *yaml.Node, what string) []pair {
	if isNull(node) {
		return nil
	}
	if node = resolve(node); node.Kind != yaml.MappingNode {
		d.failAt(node, what+" must be a mapping of keys to values")
		return nil
	}
	var own, merged []pair
	firstLine := map[string]int{}
	for i := 0; i < len(node.Content); i += 2 {
		key, value := resolve(node.Content[i]), node.Content[i+1]
		line, repeated := firstLine[key.Value]
		switch {
		case key.Kind != yaml.ScalarNode:
			d.failAt(key, "a key must be plain text; is this a placeholder that was not filled in?")
		case key.ShortTag() == "!!merge" && resolve(value).Kind == yaml.SequenceNode:
			for _, source := range resolve(value).Content {
				merged = append(merged, d.pairs(source, "what << merges")...)
			}
		case key.ShortTag() == "!!merge":
			merged = append(merged, d.pairs(value, "what << merges")...)
		case repeated:
			d.failAt(key, fmt.Sprintf("%s is given twice; the first is on line %d", quote(key.Value), line))
		default:
			firstLine[key.Value] = key.Line
			own = append(own, pair{key, value})
		}
	}
	for _, entry := range merged {
		if _, taken := firstLine[entry.key.Value]; !taken {
			firstLine[entry.key.Value] = entry.key.Line
			own = append(own, entry)
		}
	}
	return own
}

func (d decoder) message(node *yaml.Node, m protoreflect.Message, what string) {
	d.lines[place{message: m.Interface()}] = node.Line
	if !d.shorthand(resolve(node), m) {
		d.fields(d.pairs(node, what), m, what)
	}
}

func (d decoder) fields(entries []pair, m protoreflect.Message, what string) {
	keys := keysOf(m.Descriptor())
	for _, entry := range entries {
		key := entry.key.Value
		d.lines[place{message: m.Interface(), key: key}] = entry.key.Line
		switch field := keys.fields[key]; {
		case d.specialKey(key, entry.value, m):
		case field == nil:
			d.failAt(entry.key, "unknown key "+quote(key)+" in "+what+suggest(key, keys.names))
		case !isNull(entry.value):
			d.field(entry.value, m, field)
		}
	}
	if endpoint, ok := m.Interface().(*sandboxv1.NetworkEndpoint); ok {
		d.ports(entries, endpoint)
		if !hasRequestRules(endpoint) {
			d.blankLimits(entries)
		}
	}
}

// ports reads the keys port and ports, each of which may hold ranges. Where both are given, ports counts.
func (d decoder) ports(entries []pair, endpoint *sandboxv1.NetworkEndpoint) {
	var one, several []PortRange
	for _, entry := range entries {
		switch value := resolve(entry.value); {
		case isNull(value):
		case entry.key.Value == "port":
			one = []PortRange{d.portRange(value)}
		case entry.key.Value != "ports":
		case value.Kind != yaml.SequenceNode:
			d.failAt(value, "ports"+mustBeList)
		default:
			for _, item := range value.Content {
				several = append(several, d.portRange(resolve(item)))
			}
		}
	}
	if len(several) == 0 {
		several = one
	} else if len(one) > 0 && !slices.Contains(several, one[0]) {
		d.warn(at(endpoint, "port"), "port "+one[0].String()+" has no effect, because ports is given too")
	}
	SetPorts(endpoint, several...)
}

func (d decoder) portRange(node *yaml.Node) PortRange {
	ports, err := ParsePortRange(node.Value)
	switch {
	case err == nil:
	case node.Kind == yaml.SequenceNode:
		d.failAt(node, "a port must be one whole number from 1 to 65535; list several as ports: [80, 443]")
	case strings.Contains(node.Value, ","):
		d.failAt(node, err.Error()+"; list several as ports: [80, 443]")
	default:
		d.failAt(node, err.Error())
	}
	return ports
}

const mustBeList = ` must be a list; start each entry with "- ", or put them in [brackets]`

// blankLimits refuses access or rules with nothing after it, on an endpoint that would then allow
// everything. That is what an unset variable leaves, or a list whose entries are all commented out.
func (d decoder) blankLimits(entries []pair) {
	for _, entry := range entries {
		key := entry.key.Value
		if (key == "access" || key == "rules") && isNull(entry.value) && resolve(entry.value).Value == "" {
			d.failAt(entry.key, key+" is blank; to allow no request write access: none, and to allow all, access: full")
		}
	}
}

// shorthand reads the messages that a file does not write as their fields.
func (d decoder) shorthand(node *yaml.Node, m protoreflect.Message) bool {
	scalar := node.Kind == yaml.ScalarNode && !isNull(node)
	switch target := m.Interface().(type) {
	case *structpb.Struct:
		target.Fields = d.freeMapping(node).GetFields()
		return true
	case *sandboxv1.L7QueryMatcher:
		if scalar {
			target.Glob = node.Value
		}
		return scalar
	case *sandboxv1.NetworkBinary:
		if scalar {
			target.Path = node.Value
		}
		return scalar
	}
	return false
}

func (d decoder) specialKey(key string, node *yaml.Node, m protoreflect.Message) bool {
	switch target := m.Interface().(type) {
	case *sandboxv1.SandboxPolicy:
		if key == "preset" { // a label on shared fragments, with no effect
			d.pairs(node, key)
			return true
		}
	case *sandboxv1.NetworkEndpoint:
		if key == "mcp" || key == "json_rpc" {
			d.bodyOptions(key, node, target)
			return true
		}
		return key == "port" || key == "ports" // they are read together
	case *sandboxv1.L7Allow, *sandboxv1.L7DenyRule:
		if key == "tool" {
			params := m.Mutable(m.Descriptor().Fields().ByName("params")).Map()
			d.message(node, params.Mutable(protoreflect.ValueOfString("name").MapKey()).Message(), key)
			return true
		}
	}
	return false
}

// bodyOptions reads mcp or json_rpc, whose max_body_bytes is one field of the endpoint.
func (d decoder) bodyOptions(key string, node *yaml.Node, endpoint *sandboxv1.NetworkEndpoint) {
	for _, entry := range d.pairs(node, key) {
		switch {
		case entry.key.Value == "max_body_bytes":
			endpoint.JsonRpcMaxBodyBytes = uint32(d.number(resolve(entry.value), "max_body_bytes", 0, math.MaxUint32))
		case key == "mcp":
			if endpoint.Mcp == nil {
				endpoint.Mcp = &sandboxv1.McpOptions{}
			}
			d.fields([]pair{entry}, endpoint.Mcp.ProtoReflect(), key)
		default:
			d.failAt(entry.key, "unknown key "+quote(entry.key.Value)+" in "+key+suggest(entry.key.Value, []string{"max_body_bytes"}))
		}
	}
}

func (d decoder) field(node *yaml.Node, m protoreflect.Message, field protoreflect.FieldDescriptor) {
	key := keyOf(field)
	switch {
	case field.IsMap():
		entries := d.pairs(node, key)
		if key == "network_policies" && len(entries) > MaxRules {
			d.failAt(node, tooManyRules(len(entries)))
			return
		}
		for _, entry := range entries {
			value := m.Mutable(field).Map().Mutable(protoreflect.ValueOfString(entry.key.Value).MapKey()).Message()
			d.message(entry.value, value, quote(entry.key.Value))
			d.lines[place{message: value.Interface()}] = entry.key.Line
		}
	case field.IsList():
		d.list(resolve(node), m, field)
	case field.Message() != nil:
		d.message(node, m.Mutable(field).Message(), key)
	default:
		m.Set(field, d.scalar(resolve(node), field))
	}
}

func (d decoder) list(node *yaml.Node, m protoreflect.Message, field protoreflect.FieldDescriptor) {
	key := keyOf(field)
	if node.Kind != yaml.SequenceNode {
		d.failAt(node, key+mustBeList)
		return
	}
	// Once loaded, these would look absent, which means something else.
	if len(node.Content) == 0 && (key == "rules" || key == "deny_rules" || key == "any" || key == "versions") {
		d.failAt(node, key+" is an empty list; fill it, or leave it out")
	}
	list := m.Mutable(field).List()
	for i, item := range node.Content {
		d.lines[place{m.Interface(), key, i + 1}] = item.Line
		if field.Message() != nil {
			d.message(item, list.AppendMutable().Message(), "an entry of "+key)
		} else {
			list.Append(d.scalar(resolve(item), field))
		}
	}
}

func (d decoder) scalar(node *yaml.Node, field protoreflect.FieldDescriptor) protoreflect.Value {
	key := keyOf(field)
	switch {
	case field.Kind() == protoreflect.BoolKind:
		var value bool
		plain := yaml.Node{Kind: yaml.ScalarNode, Value: node.Value} // "true" in quotes is as good
		if node.Value == "" || plain.Decode(&value) != nil {
			d.failAt(node, key+" must be true or false, not "+quote(node.Value))
		}
		return protoreflect.ValueOfBool(value)
	case key == "version" && node.Value == "1.0":
		return protoreflect.ValueOfUint32(1)
	case field.Kind() == protoreflect.Uint32Kind:
		return protoreflect.ValueOfUint32(uint32(d.number(node, key, 0, math.MaxUint32)))
	case field.Kind() == protoreflect.Int32Kind:
		return protoreflect.ValueOfInt32(int32(d.number(node, key, math.MinInt32, math.MaxInt32)))
	case node.Kind != yaml.ScalarNode:
		d.failAt(node, key+" must be one piece of text; put it in quotes if it starts with a bracket or brace")
	}
	return protoreflect.ValueOfString(node.Value)
}

func (d decoder) number(node *yaml.Node, what string, lowest, highest int64) int64 {
	value, err := strconv.ParseInt(strings.TrimSpace(node.Value), 10, 64)
	if err == nil && value >= lowest && value <= highest {
		return value
	}
	message := fmt.Sprintf("%s must be one whole number from %d to %d", what, lowest, highest)
	if node.Kind == yaml.ScalarNode {
		message += ", not " + quote(node.Value)
	}
	d.failAt(node, message)
	return 0
}

func (d decoder) freeMapping(node *yaml.Node) *structpb.Struct {
	fields := map[string]*structpb.Value{}
	for _, entry := range d.pairs(node, "config") {
		fields[entry.key.Value] = d.freeValue(resolve(entry.value))
	}
	return &structpb.Struct{Fields: fields}
}

func (d decoder) freeValue(node *yaml.Node) *structpb.Value {
	var number float64
	var truth bool
	switch tag := node.ShortTag(); {
	case node.Kind == yaml.MappingNode:
		return structpb.NewStructValue(d.freeMapping(node))
	case node.Kind == yaml.SequenceNode:
		list := &structpb.ListValue{}
		for _, item := range node.Content {
			list.Values = append(list.Values, d.freeValue(resolve(item)))
		}
		return structpb.NewListValue(list)
	case tag == "!!null":
		return structpb.NewNullValue()
	case tag == "!!bool" && node.Decode(&truth) == nil:
		return structpb.NewBoolValue(truth)
	case node.Decode(&number) == nil && !math.IsInf(number, 0) && !math.IsNaN(number):
		return structpb.NewNumberValue(number)
	}
	return structpb.NewStringValue(node.Value)
}
