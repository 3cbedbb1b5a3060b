package llm

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/prompt"
)

const (
	testKey     = "made-up-key"
	emptyAnswer = `{"choices": [{"message": {"content": "{\"connections\": [], \"offers\": []}"}}]}`
)

func serve(t *testing.T, handler http.HandlerFunc) *Server {
	t.Helper()
	mock := httptest.NewServer(handler)
	t.Cleanup(mock.Close)
	server, err := NewServer(mock.URL, "small", testKey, time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	return server
}

func TestACallHasTheSchemaAndTheLimitThatItsServerTakes(t *testing.T) {
	var limits []string
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		var call prompt.Call
		if err := json.NewDecoder(r.Body).Decode(&call); err != nil || !strings.Contains(call.Messages[0].Content, prompt.AnswerSchema) {
			t.Errorf("got %+v, %v", call, err)
		}
		limits = append(limits, fmt.Sprint(call.MaxTokens, "/", call.MaxCompletionTokens))
		if call.MaxTokens > 0 {
			http.Error(w, "use 'max_completion_tokens'", http.StatusBadRequest)
			return
		}
		_, _ = io.WriteString(w, emptyAnswer)
	})
	for range 2 {
		if _, err := server.Ask(t.Context(), nil); err != nil {
			t.Fatal(err)
		}
	}
	if got := strings.Join(limits, " "); got != "4096/0 0/4096 0/4096" {
		t.Errorf("the limits were %s", got)
	}
}

func TestAFailureNamesItsCauseAndNotTheKey(t *testing.T) {
	for _, row := range []struct {
		status      int
		body, cause string
		outcome     Outcome
	}{
		{404, "no model\nsmall for " + testKey, "404: no model small", Failed},
		{401, "wrong key " + testKey[:7], "OPENSHELL_INFERENCE_API_KEY", Failed},
		{429, "slow down", "slow down", RateLimited},
		{200, `{"choices": [{"finish_reason": "length"}]}`, "cut off", Invalid},
		{200, `{"choices": [{"message": {"content": "{}"}}]}`, "connections", Invalid},
	} {
		_, err := serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, row.body, row.status) }).Ask(t.Context(), nil)
		if said := fmt.Sprint(err); outcomeOf(err) != row.outcome || !strings.Contains(said, row.cause) || strings.Contains(said, testKey[:7]) {
			t.Errorf("%d %q gave %s: %v", row.status, row.body, outcomeOf(err), err)
		}
	}
}
