package policy

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func parsedSchema(t *testing.T) *jsonschema.Schema {
	t.Helper()
	var root jsonschema.Schema
	if err := json.Unmarshal([]byte(Schema()), &root); err != nil {
		t.Fatal(err)
	}
	return &root
}

func validate(schema *jsonschema.Resolved, document string) error {
	var value any
	if err := yaml.Unmarshal([]byte(document), &value); err != nil {
		return err
	}
	return schema.Validate(value)
}

// follow returns the definition that a schema refers to, or else that schema.
func follow(root, s *jsonschema.Schema) *jsonschema.Schema {
	if s != nil && s.Ref != "" {
		return root.Definitions[strings.TrimPrefix(s.Ref, "#/definitions/")]
	}
	return s
}

// inner returns the schema of a value, or of the entries of a list or a map.
func inner(root, s *jsonschema.Schema, field protoreflect.FieldDescriptor) *jsonschema.Schema {
	if field.IsMap() {
		s = s.AdditionalProperties
	} else if field.IsList() {
		s = s.Items
	}
	return follow(root, s)
}

func allowsType(s *jsonschema.Schema, name string) bool {
	return (s.Type == "" && s.Types == nil) || s.Type == name || slices.Contains(s.Types, name)
}

func TestTheSchemaHasTheParsersKeysAndTypes(t *testing.T) {
	types := map[protoreflect.Kind]string{
		protoreflect.BoolKind: "boolean", protoreflect.StringKind: "string", protoreflect.Uint32Kind: "integer", protoreflect.Int32Kind: "integer", protoreflect.MessageKind: "object",
	}
	root := parsedSchema(t)
	var visit func(*jsonschema.Schema, protoreflect.MessageDescriptor)
	visit = func(s *jsonschema.Schema, message protoreflect.MessageDescriptor) {
		keys := keysOf(message)
		want := slices.Clone(keys.names)
		if message.Name() == "McpOptions" {
			want = append(want, "max_body_bytes")
		}
		slices.Sort(want)
		others, _ := json.Marshal(s.AdditionalProperties)
		if got := slices.Sorted(maps.Keys(s.Properties)); !slices.Equal(got, want) || string(others) != "false" {
			t.Fatalf("%s: the schema has %q, and the parser %q", message.Name(), got, want)
		}
		for key, field := range keys.fields {
			value := inner(root, s.Properties[key], field)
			if field.IsMap() {
				field = field.MapValue()
			}
			if value == nil || !allowsType(value, types[field.Kind()]) {
				t.Errorf("%s.%s: the schema has another type than %s", message.Name(), key, field.Kind())
			} else if field.Message() != nil && field.Message().Name() != "Struct" {
				visit(value, field.Message())
			}
		}
	}
	visit(root, (&sandboxv1.SandboxPolicy{}).ProtoReflect().Descriptor())
}

func TestTheSchemaHasTheParsersWords(t *testing.T) {
	root := parsedSchema(t)
	entries := func(key string) *jsonschema.Schema {
		return follow(root, root.Properties[key].AdditionalProperties)
	}
	for file, s := range map[string]*jsonschema.Schema{
		"landlock: {%s: nonsense-word}": root.Properties["landlock"],
		"network_middlewares: {m: {middleware: m, endpoints: {include: [a.test]}, %s: nonsense-word}}": entries("network_middlewares"),
		withEndpoint("host: a.test, port: 1, %s: nonsense-word"):                                       follow(root, entries("network_policies").Properties["endpoints"].Items),
	} {
		for key, property := range s.Properties {
			var parsers, schemas string
			if _, _, err := Parse("p.yaml", fmt.Appendf(nil, file, key), Network{}); err != nil {
				_, parsers, _ = strings.Cut(strings.Split(err.Error(), "\n")[0], "want one of: ")
			}
			if property.Enum != nil {
				words, _ := json.Marshal(property.Enum)
				schemas = strings.ReplaceAll(strings.Trim(string(words), `["]`), `","`, ", ")
			}
			if parsers != schemas {
				t.Errorf("%s: the schema has %q, and the parser %q", key, schemas, parsers)
			}
		}
	}
}

func TestTheSchemaAndTheParserAgreeOnFiles(t *testing.T) {
	schema, err := parsedSchema(t).Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	for document, valid := range map[string]bool{
		"version: 1\nnetwork_policies:\n":                                                                                               true,
		"preset: {name: x}\nprocess: {run_as_user: 1000}":                                                                               true,
		"files: {write: [~/.cache, build], read: ['~'], hide: [./.env], sockets: [/run/a.sock]}":                                        true,
		"filesystem_policy: {read_only: [/usr, ~/x, y]}":                                                                                true,
		withEndpoint("allowed_ips: [10.0.0.0/8], ports: [1, 2]"):                                                                        true,
		withEndpoint("host: a.test, port: 1, protocol: rest, rules: [{allow: {method: GET, path: /**, query: {a: b, c: {any: [d]}}}}]"): true,
		"network_policy: {}":                                             false,
		"process: {run_as_user: root}":                                   false,
		"filesystem_policy: {read_only: [~bob/x]}":                       false,
		"files: {write: ['/opt/*']}":                                     false,
		"files: {read: [$HOME/x]}":                                       false,
		"files: {hide: ['']}":                                            false,
		"network_policies: {r: {binaries: [/usr/bin/curl]}}":             true,
		withEndpoint("host: a.test"):                                     false,
		withEndpoint("port: 443"):                                        false,
		withEndpoint("host: a.test, port: 65536"):                        false,
		withEndpoint("host: 'https://a.test', port: 443"):                false,
		withEndpoint("host: a.test, port: 1, protocol: rest, rules: []"): false,
	} {
		p, _, parseErr := Parse("p.yaml", []byte(document), Network{})
		if schemaErr := validate(schema, document); (parseErr == nil) != valid || (schemaErr == nil) != valid {
			t.Errorf("%s\nwant valid=%t; the parser says %v, and the schema %v", document, valid, parseErr, schemaErr)
		} else if err := validate(schema, string(EncodeJSON(p))); valid && err != nil {
			t.Errorf("%s\nits export: %v", document, err)
		}
	}
}
