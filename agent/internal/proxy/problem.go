package proxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/openshell/openshell/agent/internal/sni"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// A problem is the body of an answer that comes from the proxy itself. Coding
// agents read it, so it says what to do next.
type problem struct {
	status int
	// hint is one line for clients that drop the body. It is fixed text, with nothing from the sandbox.
	hint      string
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
	p.Detail = fmt.Sprintf("the sandbox's network policy refused %s %s%s: %s", method, text.Endpoint(r.Host, r.Port), path, r.Reason)
	p.requestProblem = &requestProblem{text.Printable(r.Rule), method + " " + path, "l7", "rest", method, path, nil}
	p.NextSteps = []nextStep{}
	if r.Cause != policy.DenyRule { // there, to add a rule would not help
		p.RuleMissing = &missingRule{"rest_allow", "l7", method, path, p.Host, p.Port, p.Binary}
	}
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

func (p problem) encode(header http.Header) []byte {
	body, _ := json.Marshal(p) // only text and numbers
	body = append(body, '\n')
	header.Set("Content-Type", "application/json")
	header.Set("Content-Length", strconv.Itoa(len(body)))
	if p.hint != "" {
		header.Set(hintHeader, p.hint)
	}
	if p.requestProblem != nil {
		header.Set("X-OpenShell-Policy", p.Policy)
	}
	return body
}

// wire is for a connection that net/http does not serve.
func (p problem) wire() []byte {
	answer := http.Response{StatusCode: p.status, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{}, Close: true}
	if p.hint != "" {
		answer.Status = http.StatusText(p.status) + ": " + p.hint
	}
	body := p.encode(answer.Header)
	answer.Body, answer.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	var wire bytes.Buffer
	_ = answer.Write(&wire) // a buffer takes everything
	return wire.Bytes()
}

func writeProblem(response http.ResponseWriter, request *http.Request, p problem) {
	body := p.encode(response.Header())
	if request.ProtoMajor == 1 {
		response.Header().Set("Connection", "close")
	}
	response.WriteHeader(p.status)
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
