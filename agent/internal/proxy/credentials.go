package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
)

// putSecrets returns a request as it is to be sent, or nil if no secret is bound to its host. A refusal is a *problem.
func (p *permit) putSecrets(ctx context.Context, r secrets.Request) (*secrets.Exchange, error) {
	store := p.client.session.Secrets
	r.To = p.to
	x, err := store.Prepare(ctx, r)
	if err != nil {
		p.refuse("its secret cannot be used: " + err.Error())
		// The cause may name the host's files, so only the user is told.
		return nil, &problem{
			status: http.StatusForbidden, Code: "credential_unavailable", hint: hintDenied,
			Detail: "the request was not passed on, because its secret cannot be used",
		}
	}
	if x != nil {
		r = x.Request
		p.noteUse(x.Used())
	}
	for _, stray := range store.Strays(r) {
		p.report(access.Stray, "it had the placeholder of "+stray.Name+", which went out as it is: "+stray.Why)
	}
	return x, nil
}

func (p *permit) noteUse(names []string) {
	for _, name := range names {
		p.client.session.UsedSecret(p.client.subject, p.access(), name)
	}
}

// noteUnsearchable reports an answer that is not passed on, if that is why a copy has failed.
func (p *permit) noteUnsearchable(err error) {
	if cause, ok := errors.AsType[*secrets.Error](err); ok {
		p.refuse(cause.Error())
	}
}

// putSecretsInHTTP1 is putSecrets for a request whose head has just been read. It changes that head.
func putSecretsInHTTP1(request *http1.Request, sent l7.Request, permit *permit, isTLS bool, terms access.CredentialTerms) (*secrets.Exchange, error) {
	if permit.client.session.Secrets == nil {
		return nil, nil
	}
	x, err := permit.putSecrets(permit.client.ctx, secrets.Request{
		IsVerified: isTLS, Method: request.Method, Authority: request.Header.Get("Host"), Target: sent.Target,
		Header: request.Header, Body: sent.Body, Length: request.Length(), Terms: terms,
	})
	if x == nil {
		return nil, err
	}
	awaitsContinue := request.Header.Get("Expect") != "" // if the body has been read meanwhile, that has been answered
	if request.Header = x.Header; !awaitsContinue {
		request.Header = request.Header.Without("Expect")
	}
	if x.Target != sent.Target {
		request.Target = x.Target
	}
	return x, nil
}

// putSecretsInHandled is putSecrets for a request that net/http has read. It changes the request's header.
func (h *handledConn) putSecretsInHandled(ctx context.Context, request *http.Request, sent l7.Request, terms access.CredentialTerms) (*secrets.Exchange, error) {
	up := h.inspection.upstream
	if up.client.session.Secrets == nil {
		return nil, nil
	}
	x, err := up.permit.putSecrets(ctx, secrets.Request{
		IsVerified: up.tls != nil, Method: request.Method, Authority: request.Host, Target: sent.Target,
		Header: linesOf(request.Header), Body: sent.Body, Length: request.ContentLength, Terms: terms,
	})
	if x == nil {
		return nil, err
	}
	awaitsContinue := request.Header.Get("Expect") != "" // if the body has been read meanwhile, that has been answered
	request.Header = http.Header{}
	for name, value := range x.Header.All {
		request.Header.Add(name, value)
	}
	if !awaitsContinue {
		request.Header.Del("Expect")
	}
	return x, nil
}

func linesOf(header http.Header) (lines http1.Header) {
	for name, value := range l7.EachHeader(header) {
		lines = append(lines, name+": "+value)
	}
	return lines
}

// filterHandled takes the secrets out of the body of an answer that net/http has read.
func filterHandled(x *secrets.Exchange, response *http.Response) error {
	answer := &secrets.Answer{Status: response.StatusCode, Header: linesOf(response.Header), Length: response.ContentLength}
	if response.ContentLength != 0 && response.Request.Method != http.MethodHead && response.StatusCode != http.StatusNotModified {
		answer.Body = response.Body
	}
	if err := x.Filter(answer); err != nil || answer.Body == nil {
		return err
	}
	response.Body = readCloser{answer.Body, response.Body}
	if answer.Length != response.ContentLength {
		response.ContentLength = answer.Length
		if response.Header.Del("Content-Length"); answer.Length >= 0 {
			response.Header.Set("Content-Length", strconv.FormatInt(answer.Length, 10))
		}
	}
	return nil
}

type readCloser struct {
	io.Reader
	io.Closer
}

// A scrubbingResponse takes the secrets out of each head that is written, informational ones too.
type scrubbingResponse struct {
	http.ResponseWriter
	exchange *secrets.Exchange
}

func (s scrubbingResponse) Unwrap() http.ResponseWriter { return s.ResponseWriter }

func (s scrubbingResponse) WriteHeader(status int) {
	s.scrubHeader()
	s.ResponseWriter.WriteHeader(status)
}

// scrubHeader must be called once more after the body, for the trailers.
func (s scrubbingResponse) scrubHeader() {
	for _, values := range s.Header() {
		for i, value := range values {
			values[i] = s.exchange.ScrubText(value)
		}
	}
}
