package policy

import _ "embed"

//go:embed schema.json
var schema string

// Schema returns the JSON Schema of policy files. It describes the usual spelling
// of each key and value; [Parse] forgives more, and checks more.
func Schema() string { return schema }
