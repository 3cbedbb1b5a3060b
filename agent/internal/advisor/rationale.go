package advisor

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

var (
	shells       = []string{"sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "nu", "pwsh", "tcsh", "zsh"}
	interpreters = []string{"beam.smp", "bun", "deno", "dotnet", "java", "lua", "luajit", "node", "nodejs", "perl", "php", "pypy", "python", "ruby", "tclsh"}
)

func rationale(s *access.Aggregate, endpoint *sandboxv1.NetworkEndpoint, present policy.Decision) string {
	program := text.Printable(path.Base(s.Program))
	sentence := "Let " + program + " connect to " + text.Endpoint(s.Host, s.Port)
	if service := policy.Service(s.Port); service != "" {
		sentence += " (" + service + ")"
	}
	if ips := endpoint.GetAllowedIps(); len(ips) > 0 {
		sentence += ", which resolves to " + text.Abridged(ips)
	}
	if len(s.Requests) > 0 {
		sentence += text.Printable(ruletext.Inspection(&sandboxv1.NetworkPolicyRule{Endpoints: []*sandboxv1.NetworkEndpoint{endpoint}}))
	} else if policy.ProtocolOf(endpoint) != "" {
		sentence += ", with no more requests than every program has there"
	}
	sentences := []string{sentence + "."}
	switch key := s.Key(); {
	case key.Operation.IsSet():
		sentences = operationRationale(program, key, present)
	case len(s.Requests) > 0 && endsAudit(present):
		sentences = append(sentences, "These were seen in audit mode. Approving blocks every other request.")
	}
	if s.Container != "" {
		sentences = append(sentences, "It ran in the container "+s.Container+".")
	}
	if s.Unstable == s.Program {
		sentences = append(sentences, "Its path is in the checkout or a temporary folder, so the rule may match nowhere else.")
	} else if s.Unstable != "" {
		sentences = append(sentences, fmt.Sprintf("It was %.200s that connected. That path is in the checkout or a temporary folder, so the rule names its stable ancestor.", text.Printable(s.Unstable)))
	}
	var before []string
	for _, granted := range present.Granting {
		before = append(before, granted.GetAllowedIps()...)
	}
	slices.Sort(before)
	if len(before) > 0 && len(s.Requests) == 0 && len(endpoint.GetAllowedIps()) > 0 {
		sentences = append(sentences, "So far it is allowed at "+text.Abridged(slices.Compact(before))+".")
	}
	switch unversioned := strings.TrimRight(program, "0123456789.-"); {
	case access.IsInstaller(s.Program):
		sentences = append(sentences, "The install scripts that "+program+" runs inherit the grant; any other host that they try is a proposal of its own.")
	case s.Interpreter != "" && s.Program == s.Script:
		sentences = append(sentences, fmt.Sprintf("%s is a script of %.200s, whose other scripts gain nothing.", program, text.Printable(path.Base(s.Interpreter))))
	case slices.Contains(shells, unversioned):
		sentences = append(sentences, program+" is a shell: every command that it starts inherits the grant.")
	case slices.Contains(interpreters, unversioned):
		sentences = append(sentences, program+" is an interpreter: every script that it runs, and their children, inherit the grant.")
	}
	if s.Replaceable && isSystemProgram(s.Program) {
		sentences = append(sentences, replaceableText)
	}
	return strings.Join(sentences, " ")
}

func operationRationale(program string, key access.Key, present policy.Decision) []string {
	at := text.Endpoint(key.Host, key.Port) + key.Path
	sentences := []string{text.Printable(fmt.Sprintf("%s wants %.300s at %s.", program, key.Operation, at))}
	if key.Operation == access.Opening(policy.GraphQL) {
		sentences = append(sentences, "That is the least with which it can open a WebSocket for GraphQL; each subscription is a proposal of its own.")
	}
	if endsAudit(present) {
		sentences = append(sentences, "It was seen in audit mode. Approving blocks all else at that path that no rule allows.")
	} else if present.Protocol == policy.REST && policy.HasMessages(key.Operation.Protocol) {
		sentences = append(sentences, "Once it is approved, every request to that path is judged as "+key.Operation.Protocol+".")
	}
	return sentences
}
