package advisor

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// enforcingOperation returns an endpoint that allows one operation at one path. That comes first among its rules.
func enforcingOperation(request access.Request, present policy.Decision) *sandboxv1.NetworkEndpoint {
	e := &sandboxv1.NetworkEndpoint{
		Protocol: request.Operation.Protocol, Path: request.Path, Enforcement: string(policy.Enforced), Rules: request.Rules(),
		AllowEncodedSlash: strings.Contains(request.Path, "%2F"),
	}
	for _, audit := range present.Granting {
		if endsAudit(present) && policy.ProtocolOf(audit) == e.Protocol && policy.HasPath(audit, request.Path) {
			e.Rules = append(e.Rules, policy.OperationRules(audit)...)
		}
	}
	return e
}

// ruleNameFor tells the rules for one host's operations apart.
func ruleNameFor(key access.Key) string {
	const maxSuffixBytes = 48
	name, o := text.RuleName(key.Host, key.Port), key.Operation
	if !o.IsSet() {
		return name
	}
	said := slices.DeleteFunc([]string{o.Names, o.Verb, o.Protocol}, func(part string) bool { return part == "" })[0]
	suffix := strings.Join(wordsOf(said), "_")
	return name + "_" + suffix[:min(len(suffix), maxSuffixBytes)]
}

var word = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[A-Z]?[a-z]+|[A-Z]+|[0-9]+`) })

// wordsOf splits a name such as createIssue or send_mail, and returns its words in lower case.
func wordsOf(name string) []string {
	words := word().FindAllString(name, -1)
	for i := range words {
		words[i] = strings.ToLower(words[i])
	}
	return words
}

var (
	deletingWords = []string{"delete", "remove", "destroy", "drop", "purge", "erase", "wipe", "truncate", "revoke", "terminate", "kill", "rm", "del"}
	sendingWords  = []string{"send", "post", "publish", "upload", "share", "forward", "reply", "transfer", "pay", "push", "invite", "broadcast"}
	readingWords  = []string{"get", "list", "read", "search", "find", "fetch", "view", "describe"}
)

// OperationRisks warns of a name that says that it deletes or sends. A name is only the server's word for what it does.
func OperationRisks(o access.Operation) (found []policy.Finding) {
	names := strings.Fields(o.Names)
	switch {
	case o.Protocol == policy.GraphQL && o.Verb != "mutation":
		return nil
	case len(names) == 0:
		names = []string{o.Verb}
	}
	for _, name := range names {
		words := wordsOf(name)
		has := func(some []string) bool {
			return slices.ContainsFunc(words, func(word string) bool { return slices.Contains(some, word) })
		}
		// In get_post, the post is a thing.
		isThing := len(words) == 2 && words[1] == "post" && slices.Contains(readingWords, words[0])
		switch shown := text.Printable(name); {
		case has(deletingWords):
			found = append(found, warning("deleting_operation", fmt.Sprintf("The name %.100s says that it deletes something.", shown)))
		case has(sendingWords) && !isThing:
			found = append(found, warning("sending_operation", fmt.Sprintf("The name %.100s says that it sends something to others.", shown)))
		}
	}
	const maxFindings = 4
	return found[:min(len(found), maxFindings)]
}
