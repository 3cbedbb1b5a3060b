package inference

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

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

func bounded(request *http.Request, next option.MiddlewareNext) (*http.Response, error) {
	const maxAnswerBytes = 1 << 20
	response, err := next(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxAnswerBytes)
	}
	return response, err
}

// Ask makes one call, with no second try.
func (s *Server) Ask(ctx context.Context, chunks []*openshellv1.PolicyChunk) (Answer, Outcome) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	web := &http.Client{Transport: s.transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	options := []option.RequestOption{option.WithBaseURL(s.URL.String()), option.WithHTTPClient(web), option.WithMaxRetries(0), option.WithMiddleware(bounded)}
	if s.Key != "" {
		options = append(options, option.WithAPIKey(s.Key))
	}
	// Not openai.NewClient, which would send the OPENAI_API_KEY of whoever started the daemon.
	service := openai.NewChatCompletionService(options...)
	completion, err := service.New(ctx, prompt.For(s.Model, chunks))
	switch refusal, _ := errors.AsType[*openai.Error](err); {
	case refusal != nil && refusal.StatusCode == http.StatusTooManyRequests:
		return Answer{}, RateLimited
	case errors.Is(err, context.DeadlineExceeded):
		return Answer{}, TimedOut
	case err != nil:
		return Answer{}, Failed
	case completion == nil || len(completion.Choices) == 0:
		return Answer{}, Invalid
	}
	return readAnswer(completion.Choices[0].Message.Content, len(chunks))
}

func readAnswer(content string, asked int) (answer Answer, _ Outcome) {
	// Small models put a code fence around it, whatever they are told.
	content = strings.TrimPrefix(strings.Trim(strings.TrimSpace(content), "`"), "json")
	var document map[string]any // as the validator takes it
	schema, err := answerSchema()
	if err != nil || json.Unmarshal([]byte(content), &document) != nil || schema.Validate(document) != nil || json.Unmarshal([]byte(content), &answer) != nil {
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
