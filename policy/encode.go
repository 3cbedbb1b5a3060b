package policy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/structpb"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// EncodeYAML writes a policy, or a part of one such as a rule, as a policy file
// has it. Keys come in a fixed order, and lists in their own. Characters that
// are not printable are escaped.
func EncodeYAML(part proto.Message) ([]byte, error) {
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	if err := encoder.Encode(messageNode(part.ProtoReflect())); err != nil {
		return nil, fmt.Errorf("encode policy: %w", err)
	}
	err := encoder.Close()
	return escapeUnprintable(out.String()), err
}

// escapeUnprintable covers what YAML counts as printable and a terminal acts on,
// such as a change of direction. textNode has put all of those in double quotes.
func escapeUnprintable(document string) []byte {
	out := make([]byte, 0, len(document))
	for _, r := range document {
		switch {
		case r == '\n' || unicode.IsPrint(r):
			out = utf8.AppendRune(out, r)
		case r <= 0xffff:
			out = fmt.Appendf(out, `\u%04X`, r)
		default:
			out = fmt.Appendf(out, `\U%08X`, r)
		}
	}
	return out
}

// EncodeJSON writes what [EncodeYAML] does, as compact JSON.
func EncodeJSON(part proto.Message) json.RawMessage {
	return appendJSON(nil, messageNode(part.ProtoReflect()), false)
}

// appendJSON with unordered set sorts every list, so that order makes no difference.
func appendJSON(out []byte, node *yaml.Node, unordered bool) []byte {
	switch {
	case node.Kind == yaml.MappingNode:
		out = append(out, '{')
		for i := 0; i < len(node.Content); i += 2 {
			if i > 0 {
				out = append(out, ',')
			}
			out = append(appendJSON(out, node.Content[i], false), ':')
			// Only a middleware knows whether order matters in its config.
			out = appendJSON(out, node.Content[i+1], unordered && node.Content[i+1].Tag != freeFormTag)
		}
		return append(out, '}')
	case node.Kind == yaml.SequenceNode:
		items := make([][]byte, len(node.Content))
		for i, item := range node.Content {
			items[i] = appendJSON(nil, item, unordered)
		}
		if unordered {
			slices.SortFunc(items, bytes.Compare)
			items = slices.CompactFunc(items, bytes.Equal)
		}
		return append(append(append(out, '['), bytes.Join(items, []byte{','})...), ']')
	case node.Tag == "!!str":
		text, _ := json.Marshal(node.Value) //nolint:errchkjson // a string always encodes
		return append(out, text...)
	}
	return append(out, node.Value...)
}

// freeFormTag is YAML's own tag for a mapping. Only a middleware's config spells it out.
const freeFormTag = "!!map"

func textNode(text string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	// Only double quotes allow escapes, and << would be read as a merge key.
	if text == "<<" || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

func plainNode(text string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: text} }

func put(mapping *yaml.Node, key string, value *yaml.Node) {
	mapping.Content = append(mapping.Content, textNode(key), value)
}

func messageNode(m protoreflect.Message) *yaml.Node {
	switch source := m.Interface().(type) {
	case *structpb.Struct:
		return freeNode(structpb.NewStructValue(source))
	case *sandboxv1.L7QueryMatcher:
		if len(source.GetAny()) == 0 {
			return textNode(source.GetGlob())
		}
	}
	node := &yaml.Node{Kind: yaml.MappingNode}
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		// An empty network_policies shows a reader that everything is denied.
		shown := m.Has(field) || field.Name() == "network_policies"
		if !putSpecial(node, m, field) && shown && keyOf(field) != "" {
			put(node, keyOf(field), fieldNode(field, m.Get(field)))
		}
	}
	return node
}

// putSpecial is the inverse of the decoder's specialKey. It also picks between port and ports.
func putSpecial(node *yaml.Node, m protoreflect.Message, field protoreflect.FieldDescriptor) bool {
	if field.Name() == "params" && m.Has(field) {
		if params := fieldNode(field, m.Get(field)); len(params.Content) == 2 && params.Content[0].Value == "name" {
			put(node, "tool", params.Content[1])
			return true
		}
	}
	endpoint, ok := m.Interface().(*sandboxv1.NetworkEndpoint)
	if !ok {
		return false
	}
	switch field.Name() {
	case "port":
		putPorts(node, endpoint)
		return true
	case "ports":
		return true
	case "mcp":
		key, options := "json_rpc", messageNode(endpoint.GetMcp().ProtoReflect())
		if endpoint.GetMcp() != nil || endpoint.GetProtocol() == MCP {
			key = "mcp"
		}
		if limit := endpoint.GetJsonRpcMaxBodyBytes(); limit != 0 {
			put(options, "max_body_bytes", plainNode(fmt.Sprint(limit)))
		}
		if len(options.Content) > 0 {
			put(node, key, options)
		}
		return true
	}
	return false
}

func putPorts(node *yaml.Node, endpoint *sandboxv1.NetworkEndpoint) {
	list := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
	for _, ports := range PortsOf(endpoint) {
		item := plainNode(ports.String())
		if ports.Len() > 1 {
			item.Tag, item.Style = "!!str", yaml.DoubleQuotedStyle
		}
		list.Content = append(list.Content, item)
	}
	if len(list.Content) == 1 {
		put(node, "port", list.Content[0])
	} else if len(list.Content) > 1 {
		put(node, "ports", list)
	}
}

func fieldNode(field protoreflect.FieldDescriptor, value protoreflect.Value) *yaml.Node {
	switch {
	case field.IsMap():
		entries := map[string]protoreflect.Message{}
		value.Map().Range(func(key protoreflect.MapKey, entry protoreflect.Value) bool {
			entries[key.String()] = entry.Message()
			return true
		})
		node := &yaml.Node{Kind: yaml.MappingNode}
		for _, key := range slices.Sorted(maps.Keys(entries)) {
			put(node, key, messageNode(entries[key]))
		}
		return node
	case field.IsList():
		node := &yaml.Node{Kind: yaml.SequenceNode}
		for i := range value.List().Len() {
			node.Content = append(node.Content, valueNode(field, value.List().Get(i)))
		}
		return node
	}
	return valueNode(field, value)
}

func valueNode(field protoreflect.FieldDescriptor, value protoreflect.Value) *yaml.Node {
	switch {
	case field.Message() != nil:
		return messageNode(value.Message())
	case field.Kind() == protoreflect.StringKind:
		return textNode(value.String())
	}
	return plainNode(value.String())
}

func freeNode(value *structpb.Value) *yaml.Node {
	switch kind := value.GetKind().(type) {
	case *structpb.Value_StructValue:
		node := &yaml.Node{Kind: yaml.MappingNode, Tag: freeFormTag}
		fields := kind.StructValue.GetFields()
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			put(node, key, freeNode(fields[key]))
		}
		return node
	case *structpb.Value_ListValue:
		node := &yaml.Node{Kind: yaml.SequenceNode}
		for _, item := range kind.ListValue.GetValues() {
			node.Content = append(node.Content, freeNode(item))
		}
		return node
	case *structpb.Value_StringValue:
		return textNode(kind.StringValue)
	case *structpb.Value_BoolValue:
		return plainNode(strconv.FormatBool(kind.BoolValue))
	case *structpb.Value_NumberValue:
		if number, err := json.Marshal(kind.NumberValue); err == nil {
			return plainNode(string(number))
		}
	}
	return plainNode("null")
}
