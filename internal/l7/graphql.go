package l7

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/openshell/openshell/policy"
)

// idKeys are those under which servers take the id of a document that they have stored.
var idKeys = []string{"id", "documentId", "queryId", "doc_id"}

var (
	graphQLKeys   = keys(append([]string{"query", "operationName", "variables", "extensions"}, idKeys...)...)
	extensionKeys = keys("persistedQuery")
	persistedKeys = keys("sha256Hash")
	frameKeys     = keys("id", "type", "payload")
)

// A graphQLRequest is one entry of a batch.
type graphQLRequest struct {
	document, operationName string
	// hash is that of an automatic persisted query, and ids are the other names for a stored document.
	hash string
	ids  []string
}

func (m *Message) readGraphQL(h *head, body []byte) error {
	parameters, err := h.parameters(graphQLKeys)
	switch {
	case err != nil:
		return err
	case h.Method == http.MethodPost && h.Transport == policy.PlainHTTP:
		return m.readGraphQLBody(parameters, body)
	case h.Method != http.MethodGet:
		return errors.New("GraphQL is sent by POST or GET")
	case len(body) > 0:
		return errors.New("it is a GET with a body, which only some servers read")
	case h.Transport == policy.WebSocketUpgrade && len(parameters) == 0:
		return nil
	}
	return m.readGraphQLParameters(parameters)
}

func (m *Message) readGraphQLBody(parameters map[string]string, body []byte) error {
	return m.eachInBatch(body, func(value jsontext.Value) error {
		request, err := readGraphQLRequest(value)
		if err != nil {
			return err
		}
		for key, given := range parameters {
			// Some clients repeat the name in the URL, for the server's log.
			if key != "operationName" || given != request.operationName {
				return errors.New("it has a GraphQL request in both its URL and its body")
			}
		}
		return m.addGraphQL(request)
	})
}

func (m *Message) readGraphQLParameters(parameters map[string]string) error {
	request := graphQLRequest{document: parameters["query"], operationName: parameters["operationName"]}
	for _, key := range idKeys {
		if id := parameters[key]; id != "" {
			request.ids = append(request.ids, id)
		}
	}
	if text := parameters["extensions"]; text != "" {
		extensions, err := readJSON([]byte(text))
		if err != nil {
			return err
		}
		if request.hash, err = persistedHash(extensions); err != nil {
			return err
		}
	}
	return m.addGraphQL(request)
}

func readGraphQLRequest(value jsontext.Value) (request graphQLRequest, err error) {
	o, err := readObject(value, "a GraphQL request", graphQLKeys)
	if err != nil {
		return request, err
	}
	if request.document, err = o.text("query"); err != nil {
		return request, err
	}
	if request.operationName, err = o.name("operationName"); err != nil {
		return request, err
	}
	for _, key := range idKeys {
		id, err := o.text(key)
		if err != nil {
			return request, err
		}
		if id != "" {
			request.ids = append(request.ids, id)
		}
	}
	if o.has("extensions") {
		request.hash, err = persistedHash(o.members["extensions"])
	}
	return request, err
}

func persistedHash(extensions jsontext.Value) (string, error) {
	if extensions.Kind() == 'n' {
		return "", nil
	}
	o, err := readObject(extensions, "extensions", extensionKeys)
	if err != nil || !o.has("persistedQuery") {
		return "", err
	}
	if o, err = readObject(o.members["persistedQuery"], "persistedQuery", persistedKeys); err != nil {
		return "", err
	}
	return o.text("sha256Hash")
}

func (m *Message) addGraphQL(request graphQLRequest) error {
	ids := request.ids
	if request.hash != "" {
		ids = append(ids, request.hash)
	}
	switch {
	case len(ids) > 1:
		return errors.New("it names a stored query in more than one way")
	case request.document == "" && len(ids) == 0:
		return errors.New("it has no query")
	case request.document == "":
		m.CanResend = m.CanResend || request.hash != ""
		m.add(policy.Operation{PersistedID: ids[0]})
		return checkName("id", ids[0])
	case len(ids) == 1 && !isHashOf(ids[0], request.document):
		return errors.New("it has a query, and the hash or id of another")
	}
	operation, err := readDocument(request.document, request.operationName)
	m.add(operation)
	return err
}

func isHashOf(id, document string) bool {
	sum := sha256.Sum256([]byte(document))
	return strings.EqualFold(strings.TrimPrefix(id, "sha256:"), hex.EncodeToString(sum[:]))
}

// add notes an operation, unless the message has its like.
func (m *Message) add(o policy.Operation) {
	isSame := func(other policy.Operation) bool {
		return o.Method == other.Method && o.Tool == other.Tool && o.PersistedID == other.PersistedID &&
			o.Type == other.Type && o.Name == other.Name && slices.Equal(o.Fields, other.Fields)
	}
	if !slices.ContainsFunc(m.Operations, isSame) {
		m.Operations = append(m.Operations, o)
	}
}

func (m *Message) hasPersistedQuery() bool {
	return slices.ContainsFunc(m.Operations, func(o policy.Operation) bool { return o.PersistedID != "" })
}

// readFrame reads a client's message in graphql-transport-ws, or in the older graphql-ws.
func (m *Message) readFrame(text []byte) error {
	value, err := readJSON(text)
	if err != nil {
		return err
	}
	o, err := readObject(value, "the message", frameKeys)
	if err != nil {
		return err
	}
	if o.hasOthers { // it could be a message of another protocol as well
		return errors.New("it has other keys than id, type and payload")
	}
	if m.frameType, err = o.text("type"); err != nil {
		return err
	}
	switch m.frameType {
	case "connection_init", "connection_terminate", "ping", "pong", "complete", "stop":
		return nil
	case "subscribe", "start":
	default:
		return errors.New("its type is not one of GraphQL over WebSocket")
	}
	if id, err := o.name("id"); err != nil || id == "" {
		return errors.New("it starts an operation, but its id is not a short string")
	}
	m.keepID(o.members["id"])
	request, err := readGraphQLRequest(o.members["payload"])
	if err != nil {
		return err
	}
	return m.addGraphQL(request)
}
