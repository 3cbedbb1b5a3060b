package proxy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/text"
)

// A problem is the body of an answer that comes from the proxy itself. Coding
// agents read it, so it says what to do next.
type problem struct {
	status   int
	Error    string `json:"error"`
	Detail   string `json:"detail"`
	Message  string `json:"message,omitempty"`
	Reason   string `json:"reason,omitempty"`
	Host     string `json:"host,omitempty"`
	Port     uint16 `json:"port,omitempty"`
	Binary   string `json:"binary,omitempty"`
	Review   string `json:"review,omitempty"`
	Guidance string `json:"agent_guidance,omitempty"`
}

func denied(request *http.Request, r *sandbox.Refusal, review string) problem {
	target := text.Endpoint(r.Host, r.Port)
	if request.Method != http.MethodConnect {
		target += request.URL.EscapedPath()
	}
	p := problem{
		status: http.StatusForbidden, Error: "policy_denied", Reason: r.Reason, Host: r.Host, Port: r.Port, Binary: text.Printable(r.Program),
		Detail: fmt.Sprintf("the sandbox's network policy refused %s %s", request.Method, target),
	}
	switch r.Stage {
	case advisor.SSRF:
		p.Error = "ssrf_denied"
	case advisor.L7:
		p.Error = "unsupported_l7_protocol"
	}
	if r.Proposed && r.Outcome == runmode.Denied {
		p.Review, p.Guidance = review, "A rule has been proposed. Ask the user to review it outside the sandbox, then try again."
	}
	return p
}

func unreachable(cause error) problem {
	return problem{status: http.StatusBadGateway, Error: "upstream_unreachable", Detail: text.Printable(cause.Error())}
}

func badScheme(scheme string) problem {
	if scheme == "" {
		return problem{status: http.StatusBadRequest, Error: "invalid_request_target", Detail: "this is a proxy: send CONNECT, or a whole URL"}
	}
	return problem{status: http.StatusBadRequest, Error: "unsupported_proxy_scheme", Detail: "only http and https URLs are fetched; use CONNECT for others"}
}

func (p problem) encode(header http.Header) []byte {
	body, _ := json.Marshal(p) // only text and numbers
	body = append(body, '\n')
	header.Set("Content-Type", "application/json")
	header.Set("Content-Length", strconv.Itoa(len(body)))
	header.Set("Connection", "close")
	return body
}

func writeProblem(response http.ResponseWriter, p problem) {
	body := p.encode(response.Header())
	response.WriteHeader(p.status)
	_, _ = response.Write(body)
}

// mismatchAnswer says, in the client's own protocol, why its connection ends.
func mismatchAnswer(violation *guard.Violation, passage *sandbox.Passage) []byte {
	switch violation.Protocol {
	case guard.TLS:
		const alert, fatal, accessDenied = 0x15, 2, 49
		return []byte{alert, 3, 3, 0, 2, fatal, accessDenied}
	case guard.HTTP1:
		why := fmt.Sprintf("this connection was granted for %s, but %s", passage.Host, violation)
		answer := http.Response{StatusCode: http.StatusForbidden, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{}}
		body := problem{Error: "request_authority_mismatch", Detail: why, Message: why}.encode(answer.Header)
		answer.Body, answer.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		var wire bytes.Buffer
		_ = answer.Write(&wire) // a buffer takes everything
		return wire.Bytes()
	}
	return nil
}
