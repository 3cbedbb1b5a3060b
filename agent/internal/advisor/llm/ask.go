package llm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/openshell/openshell/internal/prompt"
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

// Ask makes one call, with no second try.
func (s *Server) Ask(ctx context.Context, proposals []*openshellv1.PolicyChunk) (Answer, Outcome) {
	const maxAnswerBytes = 1 << 20
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	response, err := s.post(ctx, prompt.For(s.Model, proposals))
	if err != nil {
		return Answer{}, outcomeOf(err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusTooManyRequests {
		return Answer{}, RateLimited
	}
	if response.StatusCode != http.StatusOK {
		return Answer{}, Failed
	}
	var completion struct {
		Choices []struct{ Message struct{ Content string } }
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswerBytes)).Decode(&completion); err != nil {
		return Answer{}, outcomeOf(err)
	}
	if len(completion.Choices) == 0 {
		return Answer{}, Invalid
	}
	return readAnswer(completion.Choices[0].Message.Content, len(proposals))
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

func outcomeOf(err error) Outcome {
	if errors.Is(err, context.DeadlineExceeded) {
		return TimedOut
	}
	return Failed
}

func readAnswer(content string, asked int) (answer Answer, _ Outcome) {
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
		return Answer{}, Invalid
	}
	highest := 0
	for _, c := range answer.Connections {
		highest = max(highest, c.ID)
	}
	for _, o := range answer.Offers {
		highest = max(highest, o.ID)
	}
	if highest > asked {
		return Answer{}, Invalid
	}
	return answer, Answered
}
