package l7

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vektah/gqlparser/v2/ast"
	"github.com/vektah/gqlparser/v2/lexer"
	"github.com/vektah/gqlparser/v2/parser"

	"github.com/openshell/openshell/policy"
)

// The parser's own errors quote the document.
var errSyntax = errors.New("its query is not valid GraphQL")

// readDocument returns the operation that a server runs for a document and an operation's name, which may be empty.
func readDocument(document, name string) (policy.Operation, error) {
	source := &ast.Source{Input: document}
	if !isPlain(document) {
		if err := checkTokens(source); err != nil {
			return policy.Operation{}, err
		}
	}
	parsed, err := parser.ParseQuery(source)
	if err != nil {
		return policy.Operation{}, errSyntax
	}
	chosen, err := chooseOperation(parsed.Operations, name)
	if err != nil {
		return policy.Operation{}, err
	}
	fields, err := rootFields(chosen, parsed.Fragments)
	isTooLong := func(name string) bool { return len(name) > maxNameBytes }
	if isTooLong(chosen.Name) || slices.ContainsFunc(fields, isTooLong) {
		return policy.Operation{}, fmt.Errorf("its query has a name of more than %d bytes", maxNameBytes)
	}
	return policy.Operation{Type: string(chosen.Operation), Name: chosen.Name, Fields: fields}, err
}

// isPlain reports whether checkTokens can find nothing in a document. Most are so, and are then lexed only once.
func isPlain(document string) bool {
	brackets := strings.Count(document, "{") + strings.Count(document, "[") + strings.Count(document, "(")
	return len(document) <= maxTokens && brackets <= maxDepth && !strings.Contains(document, "#") && !strings.Contains(document, `"""`)
}

// checkTokens bounds a document. It refuses strings and comments that end elsewhere for another lexer.
func checkTokens(source *ast.Source) error {
	hasFourQuotes := strings.Contains(source.Input, `""""`)
	hasLoneCR := strings.Count(source.Input, "\r") > strings.Count(source.Input, "\r\n")
	tokens, depth := lexer.New(source), 0
	for range maxTokens + 1 {
		token, err := tokens.ReadToken()
		if err != nil {
			return errSyntax
		}
		switch token.Kind {
		case lexer.EOF:
			return nil
		case lexer.BraceL, lexer.BracketL, lexer.ParenL:
			depth++
		case lexer.BraceR, lexer.BracketR, lexer.ParenR:
			depth--
		case lexer.BlockString:
			// This lexer ends one at the last of several quotes, and the standard at the first three.
			if (hasFourQuotes && strings.HasSuffix(token.Value, `"`)) || strings.Contains(token.Value, "\"\uFFFD") {
				return errors.New("its query has a block string that ends elsewhere for other servers")
			}
		case lexer.Comment:
			if hasLoneCR || strings.ContainsAny(token.Value, "\u0085\u2028\u2029") {
				return errors.New("its query has a comment, and a line break that only some servers know")
			}
		}
		if depth > maxDepth {
			return fmt.Errorf("its query is more than %d levels deep", maxDepth)
		}
	}
	return fmt.Errorf("its query has more than %d tokens", maxTokens)
}

func chooseOperation(operations ast.OperationList, name string) (*ast.OperationDefinition, error) {
	byName := map[string]*ast.OperationDefinition{}
	for _, operation := range operations {
		if byName[operation.Name] != nil || (operation.Name == "" && len(operations) > 1) {
			return nil, errors.New("its query has several operations without a name of their own")
		}
		byName[operation.Name] = operation
	}
	switch {
	case name == "" && len(operations) == 1:
		return operations[0], nil
	case name == "" || byName[name] == nil:
		return nil, errors.New("its operationName does not pick one of the query's operations")
	}
	return byName[name], nil
}

// rootFields returns the names, not the aliases, of the fields at an operation's root, in order.
func rootFields(operation *ast.OperationDefinition, fragments ast.FragmentDefinitionList) ([]string, error) {
	unused := map[string]ast.SelectionSet{}
	for _, fragment := range fragments {
		if _, isRepeated := unused[fragment.Name]; isRepeated {
			return nil, errors.New("its query has two fragments of one name")
		}
		unused[fragment.Name] = fragment.SelectionSet
	}
	fields := map[string]bool{}
	for waiting := slices.Clone(operation.SelectionSet); len(waiting) > 0; waiting = waiting[1:] {
		switch selection := waiting[0].(type) {
		case *ast.Field:
			fields[selection.Name] = true
		case *ast.InlineFragment:
			waiting = append(waiting, selection.SelectionSet...)
		case *ast.FragmentSpread:
			waiting = append(waiting, unused[selection.Name]...)
			delete(unused, selection.Name)
		}
	}
	return slices.Sorted(maps.Keys(fields)), nil
}
