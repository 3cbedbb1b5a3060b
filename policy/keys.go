package policy

import (
	"slices"
	"sync"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// A policy file has the keys and shape of the protobuf messages, but for the
// exceptions here and the shorthands in decode.go.

// keyOf returns a field's key in a file, or "" if it has none.
func keyOf(field protoreflect.FieldDescriptor) string {
	switch field.Name() {
	case "filesystem":
		return "filesystem_policy"
	case "advisor_proposed", "provider_credentialed", "json_rpc_max_body_bytes", "port_ranges":
		return ""
	}
	return string(field.Name())
}

// extraKeys are the keys that are not a field of their message.
var extraKeys = map[protoreflect.Name][]string{
	"SandboxPolicy":   {"preset"},
	"NetworkEndpoint": {"json_rpc"},
	"L7Allow":         {"tool"},
	"L7DenyRule":      {"tool"},
}

type keySet struct {
	fields map[string]protoreflect.FieldDescriptor
	names  []string
}

var keySets sync.Map // by message descriptor

func keysOf(message protoreflect.MessageDescriptor) *keySet {
	cached, _ := keySets.Load(message)
	if keys, ok := cached.(*keySet); ok {
		return keys
	}
	keys := &keySet{fields: map[string]protoreflect.FieldDescriptor{}}
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		if key := keyOf(field); key != "" {
			keys.fields[key] = field
			keys.names = append(keys.names, key)
		}
	}
	keys.names = slices.Concat(keys.names, extraKeys[message.Name()])
	keySets.Store(message, keys)
	return keys
}
