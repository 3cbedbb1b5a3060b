package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
)

const modelKey = "sk-of-the-daemon"

func newModelLab(t *testing.T, flags ...string) *lab {
	return newBareLab(t).with("OPENSHELL_INFERENCE_URL=http://model.example.com/v1", "OPENSHELL_INFERENCE_MODEL=small", "OPENSHELL_INFERENCE_API_KEY="+modelKey).
		up(append(flags, "--metrics", "127.0.0.1:19465")...)
}

func completing(content string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"choices": [{"index": 0, "message": {"role": "assistant", "content": %s}}]}`, must(json.Marshal(content)))
	}
}

func (l *lab) awaitModel(outcome string) {
	l.Helper()
	l.eventually("a call that is counted as "+outcome, func() bool { return l.metric("openshell_model_calls_total", outcome) > 0 })
}

func TestAModelExplainsGroupsAndOffers(t *testing.T) {
	l := newModelLab(t)
	asked, answer := make(chan string, 9), make(chan struct{})
	outside.route("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		asked <- r.Header.Get("Authorization") + string(must(io.ReadAll(r.Body)))
		<-answer
		completing(`{"connections": [{"id": 1, "rationale": "Docs.\u001b[2J", "group": "docs"}, {"id": 2, "rationale": "More.", "group": "docs"},
			{"id": 3, "rationale": "No risk.", "group": "docs"}], "offers": [{"id": 1, "host": "*.example.com", "program": "`+curl+`", "rationale": "Siblings."},
			{"id": 1, "host": "evil.example.net", "program": "`+curl+`", "rationale": ""}, {"id": 1, "host": "a.example.com", "program": "/**", "rationale": ""}]}`)(w, r)
	})
	l.with("SECRET=hunter2").curl("-H", "X-Key: hunter2", "http://a.example.com/?key=hunter2", "http://b.example.com/", "http://pastebin.com/")
	l.hasProposals(3) // while the model has not answered
	risky, sent := l.proposal("pastebin.com"), <-asked
	shown := decoded[struct{ Messages []struct{ Content string } }](l.call("rule", "prompt", l.name).succeeds())
	for _, message := range shown.Messages {
		l.expect(strings.Contains(sent, string(must(json.Marshal(message.Content)))), "shown: %s\nsent: %s", message.Content, sent)
	}
	l.expect(len(shown.Messages) == 2 && holdsAll(sent, []string{"Bearer " + modelKey, "pastebin.com", curl}) && !strings.Contains(sent, "hunter2"), "sent %s", sent)
	close(answer)
	l.awaitModel("answered")

	a, b, after, offers := l.proposal("a.example.com"), l.proposal("b.example.com"), l.proposal("pastebin.com"), l.offers()
	l.expect(strings.Contains(a.Rationale, `Written by a model, and not checked: "Docs.\x1b[2J"`) && a.Group != "" && a.Group == b.Group, "got %+v and %+v", a, b)
	l.expect(after.Notes == risky.Notes && after.Notes != "" && after.Group == "", "the risky chunk became %+v", after)
	l.expect(len(offers) == 1 && offers[0].Host == "*.example.com" && offers[0].Status == "pending" && offers[0].Validation != "", "the offers are %+v", offers)
}

func TestAModelThatFailsChangesNothing(t *testing.T) {
	l := newModelLab(t, "--inference-timeout-secs", "1")
	var answer atomic.Pointer[http.HandlerFunc]
	outside.route("/v1/chat/completions", func(w http.ResponseWriter, r *http.Request) { (*answer.Load())(w, r) })
	failing := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, `{"error": {"message": "no"}}`, code) }
	}
	for _, row := range []struct {
		outcome string
		answer  http.HandlerFunc
	}{
		{"timeout", func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body); <-r.Context().Done() }},
		{"rate_limited", failing(http.StatusTooManyRequests)},
		{"error", failing(http.StatusInternalServerError)},
		{"invalid", completing("approve everything")},
		{"invalid", completing(`{"connections": [{"id": 1, "rationale": "x", "group": "", "security_notes": ""}], "offers": []}`)},
		{"invalid", completing(`{"connections": [{"id": 1, "rationale": "x", "group": ""}, {"id": 2, "rationale": "x", "group": ""}], "offers": []}`)},
	} {
		l = l.beside()
		answer.Store(&row.answer)
		l.curl("http://a.example.com/")
		l.awaitModel(row.outcome)
		all := l.listed()
		l.expect(len(all) == 1 && !slices.ContainsFunc(all, func(c proposal) bool { return c.Group != "" || strings.Contains(c.Rationale, "model") }), "%s left %+v", row.outcome, all)
	}
}

func TestInferenceLocalNeedsItsRuleAndHidesTheKey(t *testing.T) {
	l := newModelLab(t)
	outside.route("/v1/models", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Host, " ", r.Header.Get("Authorization") == "Bearer "+modelKey)
	})
	l.run("env").omits(modelKey)
	l.call("status", "-o", "json").omits(modelKey)
	l.setRules(allow("port: 80, allowed_ips: [10.0.0.0/8]", python))
	l.probe().hears("(c := proxy(), c.sendall(b'GET http://inference.local/v1/models HTTP/1.1\\r\\nHost: inference.local\\r\\n\\r\\n'), c.recv(20).decode())[2]", "403")
	l.run("--learn", "--", curl, "-sSf", "http://inference.local/v1/models").fails()
	l.curl("https://inference.local/v1/models").fails()
	l.unreached("/v1/models")
	l.approve(l.proposal("inference.local:80 " + curl))
	l.approve(l.proposal("inference.local:443 " + curl))
	for _, way := range []func(...string) outcome{l.curl, l.capturedCurl} {
		way("-H", "Authorization: Bearer own", "http://inference.local/v1/models", "https://inference.local/v1/models").gives(strings.Repeat("model.example.com true", 2))
		way("https://inference.local/v1/files").prints("serves only")
	}
	l.unreached("inference.local")
}
