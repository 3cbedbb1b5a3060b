package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
)

// A mockModel has a coding agent run one shell command, and then says that it is done.
// It speaks Anthropic's Messages API and OpenAI's Responses API.
type mockModel struct {
	command string

	mu sync.Mutex
	// results are what the coding agents have reported of the command, and credentials what they have logged in with.
	results, credentials []string
}

const (
	modelTask   = "Do the chores"
	modelIsDone = "The chores are done"
)

func serveModel(command string) *mockModel {
	m := &mockModel{command: command}
	outside.route("/v1/messages", m.messages)
	outside.route("/v1/responses", m.responses)
	return m
}

func (m *mockModel) note(list *[]string, entry string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	*list = append(*list, entry)
}

func (m *mockModel) heard() (results, credentials string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return strings.Join(m.results, "\n"), strings.Join(m.credentials, "\n")
}

func quoted(text string) string { return string(must(json.Marshal(text))) }

// sendEvents takes each event as its type, a space, and its other fields.
func sendEvents(w http.ResponseWriter, events ...string) {
	w.Header().Set("Content-Type", "text/event-stream")
	for _, event := range events {
		kind, fields, _ := strings.Cut(event, " ")
		fmt.Fprintf(w, "event: %s\ndata: {%s}\n\n", kind, strings.TrimSuffix(`"type":`+quoted(kind)+","+fields, ","))
	}
}

func (m *mockModel) messages(w http.ResponseWriter, r *http.Request) {
	m.note(&m.credentials, r.Header.Get("Authorization"))
	var call struct {
		Tools    []struct{ Name string }
		Messages []struct{ Content json.RawMessage }
	}
	_ = json.NewDecoder(r.Body).Decode(&call) // any other call gets the closing words
	isDue := false
	for _, tool := range call.Tools {
		isDue = isDue || tool.Name == "Bash"
	}
	for _, message := range call.Messages {
		if bytes.Contains(message.Content, []byte(`"type":"tool_result"`)) {
			isDue = false
			m.note(&m.results, string(message.Content))
		}
	}
	block, delta, stop := `{"type":"text","text":""}`, `{"type":"text_delta","text":`+quoted(modelIsDone)+`}`, "end_turn"
	if isDue {
		block, stop = `{"type":"tool_use","id":"toolu_1","name":"Bash","input":{}}`, "tool_use"
		delta = `{"type":"input_json_delta","partial_json":` + quoted(`{"command":`+quoted(m.command)+`}`) + `}`
	}
	sendEvents(w,
		`message_start "message":{"id":"msg_`+stop+`","type":"message","role":"assistant","model":"mock","content":[],"usage":{"input_tokens":1,"output_tokens":1}}`,
		`content_block_start "index":0,"content_block":`+block,
		`content_block_delta "index":0,"delta":`+delta,
		`content_block_stop "index":0`,
		`message_delta "delta":{"stop_reason":"`+stop+`"},"usage":{"output_tokens":1}`,
		`message_stop`)
}

func (m *mockModel) responses(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodPost { // this has Codex give up its WebSocket
		w.WriteHeader(http.StatusUpgradeRequired)
		return
	}
	m.note(&m.credentials, r.Header.Get("Authorization"))
	var call struct {
		Input []struct {
			Type   string
			Output json.RawMessage
		}
	}
	_ = json.Unmarshal(must(io.ReadAll(r.Body)), &call) // then the test finds the chores undone
	arguments := `{"cmd":` + quoted(m.command) + `,"login":false,"yield_time_ms":30000}`
	item := `{"type":"function_call","call_id":"call_1","name":"exec_command","arguments":` + quoted(arguments) + `}`
	for _, input := range call.Input {
		if input.Type == "function_call_output" {
			m.note(&m.results, string(input.Output))
			item = `{"type":"message","id":"msg_1","role":"assistant","content":[{"type":"output_text","text":` + quoted(modelIsDone) + `}]}`
		}
	}
	sendEvents(w,
		`response.created "response":{"id":"resp_1"}`,
		`response.output_item.done "item":`+item,
		`response.completed "response":{"id":"resp_1","usage":{"input_tokens":1,"output_tokens":1,"total_tokens":2}}`)
}
