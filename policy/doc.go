// Package policy is the model of a sandbox's policy: its YAML form, its checks,
// the merge of approvals into it, and the verdicts that it gives.
//
// A policy is a SandboxPolicy message. [Parse] and [Normalize] return it in
// normal form, which every other function here expects.
//
// This package and those under proto are the module's Go API. Later releases
// keep it working.
package policy

// Limits of one policy, and of one policy file with its aliases expanded.
const (
	MaxRules = 10_000
	MaxBytes = 4 << 20
)
