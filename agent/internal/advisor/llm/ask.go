package llm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/openshell/openshell/internal/prompt"
	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Outcome is how a call went, as a metric's label.
type Outcome string

// The outcomes. Only Answered has an answer.
const (
	Answered    Outcome = "answered"
	TimedOut    Outcome = "timeout"
	RateLimited Outcome = "rate_limited"
	Failed      Outcome = "error"
	Invalid     Outcome = "invalid"
)

// Answer follows the schema, and its ids are those of the call. Nothing else is known of it.
type Answer struct {
	Connections []struct {
		ID               int
		Rationale, Group string
	}
	Offers []struct {
		ID                       int
		Host, Program, Rationale string
	}
}

var answerSchema = sync.OnceValues(func() (*jsonschema.Resolved, error) {
	var schema jsonschema.Schema
	if err := json.Unmarshal([]byte(prompt.AnswerSchema), &schema); err != nil {
		return nil, err
	}
	return schema.Resolve(nil)
})

var errInvalid = errors.New("the answer is not valid")

// A statusError is a server's refusal of a call.
type statusError struct {
	code int
	body string
}

func (e *statusError) Error() string {
	return fmt.Sprintf("the server answered %d: %s", e.code, e.body)
}

// Ask makes one call. It repeats that only for a server that wants the other name for the limit on tokens.
// Its errors are fit for the log.
func (s *Server) Ask(ctx context.Context, proposals []*openshellv1.PolicyChunk) (Answer, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	call := prompt.For(s.Model, proposals)
	content, err := s.complete(ctx, call)
	refusal, isRefused := errors.AsType[*statusError](err)
	if isRefused && strings.Contains(refusal.body, "max_completion_tokens") && !s.refusesMaxTokens.Swap(true) {
		content, err = s.complete(ctx, call)
	}
	if err != nil {
		return Answer{}, err
	}
	return readAnswer(content, len(proposals))
}

// complete returns the text of the model's message.
func (s *Server) complete(ctx context.Context, call prompt.Call) (string, error) {
	const maxAnswerBytes = 1 << 20
	if s.refusesMaxTokens.Load() {
		call.MaxTokens, call.MaxCompletionTokens = 0, call.MaxTokens
	}
	response, err := s.post(ctx, call)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", s.refusalIn(response)
	}
	var completion struct {
		Choices []struct {
			Message      struct{ Content string }
			FinishReason string `json:"finish_reason"`
		}
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxAnswerBytes)).Decode(&completion)
	switch {
	case err != nil:
		return "", fmt.Errorf("read the answer: %w", err)
	case len(completion.Choices) == 0:
		return "", fmt.Errorf("%w: it has no choices", errInvalid)
	case completion.Choices[0].FinishReason == "length":
		return "", fmt.Errorf("%w: it was cut off at the limit on tokens", errInvalid)
	}
	return completion.Choices[0].Message.Content, nil
}

// refusalIn keeps the start of an answer's body, without the key.
func (s *Server) refusalIn(response *http.Response) error {
	if response.StatusCode == http.StatusUnauthorized || response.StatusCode == http.StatusForbidden { // it may quote a part of the key
		return &statusError{response.StatusCode, "check OPENSHELL_INFERENCE_API_KEY"}
	}
	start, _ := io.ReadAll(io.LimitReader(response.Body, 16<<10)) // the status says enough
	body := string(start)
	if s.Key != "" {
		body = strings.ReplaceAll(body, s.Key, "[the key]")
	}
	return &statusError{response.StatusCode, excerpt(body)}
}

// excerpt returns the start of a server's text, as one printable line.
func excerpt(whole string) string {
	return text.Printable(fmt.Sprintf("%.300s", strings.Join(strings.Fields(whole), " ")))
}

// post follows no redirect, which would take the key elsewhere.
func (s *Server) post(ctx context.Context, call prompt.Call) (*http.Response, error) {
	body, err := json.Marshal(call)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL.JoinPath("chat/completions").String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	s.authorize(request)
	return s.transport.RoundTrip(request)
}

// outcomeOf takes the error of Ask.
func outcomeOf(err error) Outcome {
	refusal, isRefused := errors.AsType[*statusError](err)
	switch {
	case err == nil:
		return Answered
	case errors.Is(err, context.DeadlineExceeded):
		return TimedOut
	case errors.Is(err, errInvalid):
		return Invalid
	case isRefused && refusal.code == http.StatusTooManyRequests:
		return RateLimited
	}
	return Failed
}

func readAnswer(content string, asked int) (answer Answer, _ error) {
	// Small models put a code fence around it, whatever they are told.
	content = strings.TrimPrefix(strings.Trim(strings.TrimSpace(content), "`"), "json")
	var document map[string]any // as the validator takes it
	schema, err := answerSchema()
	if err == nil {
		err = json.Unmarshal([]byte(content), &document)
	}
	if err == nil {
		err = schema.Validate(document)
	}
	if err == nil {
		err = json.Unmarshal([]byte(content), &answer)
	}
	if err != nil {
		return Answer{}, fmt.Errorf("%w: %s", errInvalid, excerpt(err.Error()))
	}
	highest := 0
	for _, c := range answer.Connections {
		highest = max(highest, c.ID)
	}
	for _, o := range answer.Offers {
		highest = max(highest, o.ID)
	}
	if highest > asked {
		return Answer{}, fmt.Errorf("%w: it has the id %d, in a call about %d connections", errInvalid, highest, asked)
	}
	return answer, nil
}
