package proxy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/openshell/openshell/agent/internal/sni"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// A problem is the body of an answer that comes from the proxy itself. Coding
// agents read it, so it says what to do next.
type problem struct {
	status int
	// hint is one line for clients that drop the body. It is fixed text, with nothing from the sandbox.
	hint string
	// message is nil, or the GraphQL or JSON-RPC message whose error the problem is sent as.
	message *l7.Message

	Code      string     `json:"error"`
	Detail    string     `json:"detail"`
	Message   string     `json:"message,omitempty"`
	Reason    string     `json:"reason,omitempty"`
	Host      string     `json:"host,omitempty"`
	Port      uint16     `json:"port,omitempty"`
	Binary    string     `json:"binary,omitempty"`
	Review    string     `json:"review,omitempty"`
	Guidance  string     `json:"agent_guidance,omitempty"`
	NextSteps []nextStep `json:"next_steps,omitzero"`
	*requestProblem
}

// The hints, and the header that has them. In HTTP/1 they are in the status line too, which many clients print.
const (
	hintHeader   = "X-OpenShell-Hint"
	hintDenied   = "denied by the openshell sandbox; do not work around it, tell the user (openshell denials)"
	hintProposed = "denied by the openshell sandbox; ask the user to approve it (openshell rule get), then retry"
)

type requestProblem struct {
	Policy      string       `json:"policy"`
	Rule        string       `json:"rule"`
	Layer       string       `json:"layer"`
	Protocol    string       `json:"protocol"`
	Method      string       `json:"method"`
	Path        string       `json:"path"`
	RuleMissing *missingRule `json:"rule_missing,omitempty"`
	Operation   string       `json:"operation,omitempty"`
}

type missingRule struct {
	Type   string `json:"type"`
	Layer  string `json:"layer"`
	Method string `json:"method"`
	Path   string `json:"path"`
	Host   string `json:"host"`
	Port   uint16 `json:"port"`
	Binary string `json:"binary"`
}

// Error makes a problem the error of a request that is refused.
func (p *problem) Error() string { return p.Detail }

// explain turns a denial into the *problem that answers it, and returns any other error as it is.
// target is the request's path and query, or empty for a CONNECT.
func (c *client) explain(err error, method, target string) error {
	refusal, ok := errors.AsType[*access.Error](err)
	if !ok {
		return err
	}
	p := denied(method, target, &refusal.Denial, c.session.ReviewCommand)
	if refusal.Message != nil {
		p.addMessage(refusal.Message)
	}
	if c.session.proxy.TakesProposals && p.Guidance != "" {
		p.Guidance, p.NextSteps = p.Guidance+localGuidance, localSteps
	}
	return &p
}

func denied(method, target string, r *access.Denial, review string) problem {
	path, _, _ := strings.Cut(target, "?")
	p := problem{
		status: http.StatusForbidden, Code: "policy_denied", Reason: r.Reason, Host: r.Host, Port: r.Port, Binary: text.Printable(r.Program),
		Detail: fmt.Sprintf("the sandbox's network policy refused %s %s", method, text.Endpoint(r.Host, r.Port)+text.Printable(path)),
	}
	switch {
	case r.Stage == access.SSRF:
		p.Code = "ssrf_denied"
	case r.Cause == "":
		p.status, p.Code, p.Detail = http.StatusBadRequest, "invalid_request_target", r.Reason
	case r.Cause == policy.Unenforceable:
		p.Code = "unsupported_l7_protocol"
	case len(r.Requests) > 0:
		p.addRequest(r)
	}
	if r.Proposable && r.Outcome == access.Denied {
		p.Review, p.Guidance = review, "A rule has been proposed. Ask the user to review it outside the sandbox, then try again."
		p.hint = hintProposed
	} else if p.status == http.StatusForbidden {
		p.hint = hintDenied
	}
	return p
}

func (p *problem) addRequest(r *access.Denial) {
	method, path := r.Requests[0].Method, r.Requests[0].Path
	protocol, what := cmp.Or(r.Requests[0].Operation.Protocol, policy.REST), method
	p.requestProblem = &requestProblem{text.Printable(r.Rule), method + " " + path, "l7", protocol, method, path, nil, operationsOf(r)}
	if p.Operation != "" {
		what = p.Operation + " at"
	}
	p.Detail = fmt.Sprintf("the sandbox's network policy refused %s %s%s: %s", what, text.Endpoint(r.Host, r.Port), path, r.Reason)
	p.NextSteps = []nextStep{}
	if r.Cause != policy.DenyRule && r.Cause != policy.MalformedMessage { // there, to add a rule would not help
		p.RuleMissing = &missingRule{protocol + "_allow", "l7", method, path, p.Host, p.Port, p.Binary}
	}
}

// operationsOf puts a denial's operations into a few words. An answer to a batch repeats them for each call.
func operationsOf(r *access.Denial) string {
	var operations []string
	for _, request := range r.Requests {
		if request.Operation.IsSet() {
			operations = append(operations, fmt.Sprintf("%.200s", text.Printable(request.Operation.String())))
		}
	}
	return text.Abridged(operations)
}

// addMessage has the problem sent as an error of the message's protocol.
func (p *problem) addMessage(m *l7.Message) {
	p.message = m
	if p.requestProblem != nil {
		p.Protocol = m.Protocol
	}
	if m.Flaw == "" {
		return
	}
	p.status, p.Code, p.hint = http.StatusBadRequest, "invalid_jsonrpc_request", ""
	if m.Protocol == policy.GraphQL {
		p.Code = "invalid_graphql_request"
	}
	if m.IsTooLarge {
		p.status = http.StatusRequestEntityTooLarge
	}
}

// refusal says in one text what was refused and how to ask for it, since that is all that most clients show.
func (p problem) refusal() l7.Refusal {
	details, _ := json.Marshal(p) // only text and numbers
	said := "openshell: " + p.Detail + "."
	if p.Review != "" {
		said += " A rule has been proposed. Ask the user to review it outside the sandbox, with `" + p.Review + "`, then try again."
	} else if p.status == http.StatusForbidden {
		said += " Do not work around it; tell the user, who can see it with `openshell denials`."
	}
	return l7.Refusal{Status: p.status, Text: said, Details: details}
}

func mismatch(permit *permit, why string) problem {
	why = fmt.Sprintf("this connection was granted for %s, but %s", permit.endpoint(), why)
	return problem{status: http.StatusForbidden, Code: "request_authority_mismatch", Detail: why, Message: why}
}

func unreachable(cause error) problem {
	return problem{status: http.StatusBadGateway, Code: "upstream_unreachable", Detail: text.Printable(cause.Error())}
}

func badTarget(scheme string, isKnownScheme bool) problem {
	if scheme == "" || isKnownScheme {
		return problem{status: http.StatusBadRequest, Code: "invalid_request_target", Detail: "this is a proxy: send CONNECT, or a whole URL"}
	}
	return problem{status: http.StatusBadRequest, Code: "unsupported_proxy_scheme", Detail: "only http and https URLs are fetched; use CONNECT for others"}
}

// encode adds the answer's headers, and returns its status and body.
func (p problem) encode(header http.Header) (status int, body []byte) {
	refusal := p.refusal()
	status, body = p.status, refusal.Details
	if p.message != nil {
		status, body = p.message.Answer(refusal)
	}
	body = append(body, '\n')
	header.Set("Content-Type", "application/json")
	header.Set("Content-Length", strconv.Itoa(len(body)))
	if p.hint != "" {
		header.Set(hintHeader, p.hint)
	}
	if p.requestProblem != nil {
		header.Set("X-OpenShell-Policy", p.Policy)
	}
	return status, body
}

// wire is for a connection that net/http does not serve.
func (p problem) wire() []byte {
	header := http.Header{}
	status, body := p.encode(header)
	answer := http.Response{StatusCode: status, ProtoMajor: 1, ProtoMinor: 1, Header: header, Close: true}
	if p.hint != "" {
		answer.Status = http.StatusText(status) + ": " + p.hint
	}
	answer.Body, answer.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	var wire bytes.Buffer
	_ = answer.Write(&wire) // a buffer takes everything
	return wire.Bytes()
}

func writeProblem(response http.ResponseWriter, request *http.Request, p problem) {
	status, body := p.encode(response.Header())
	if request.ProtoMajor == 1 {
		response.Header().Set("Connection", "close")
	}
	response.WriteHeader(status)
	_, _ = response.Write(body)
}

// deniedAlert is TLS's fatal alert access_denied.
var deniedAlert = fatalAlert(49)

func fatalAlert(code byte) []byte { return []byte{0x15, 3, 3, 0, 2, 2, code} }

// mismatchAnswer says, in the client's own protocol, why its connection ends.
func mismatchAnswer(violation *sni.Violation, permit *permit) []byte {
	switch violation.Protocol {
	case sni.TLS:
		return deniedAlert
	case sni.HTTP1:
		return mismatch(permit, violation.Error()).wire()
	}
	return nil
}
