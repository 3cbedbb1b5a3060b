package cli

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// requestFlags describe the request that policy check judges.
type requestFlags struct {
	method, path, bodyFile string
	headers                []string
	// sent is set by parse.
	sent l7.Request
}

func (f *requestFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.method, "method", "", "judge a request with this `METHOD`")
	cmd.Flags().StringVar(&f.path, "path", "", "the request's `PATH`, with its query if it has one")
	cmd.Flags().StringVar(&f.bodyFile, "body", "", "the `FILE` that has the request's body; - is standard input")
	cmd.Flags().StringArrayVar(&f.headers, "header", nil, "a header of the request, as `'NAME: VALUE'`; may repeat")
	cmd.MarkFlagsRequiredTogether("method", "path")
	completeFlag(cmd, "body", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
}

func (f *requestFlags) parse(stdin io.Reader) (_ *policy.Request, err error) {
	header := http.Header{}
	for _, line := range f.headers {
		name, value, hasColon := strings.Cut(line, ":")
		if !hasColon {
			return nil, fmt.Errorf("--header %q: want NAME: VALUE", line)
		}
		header.Add(strings.TrimSpace(name), strings.TrimSpace(value))
	}
	f.sent = l7.Request{Method: strings.ToUpper(f.method), Target: f.path, Header: l7.EachHeader(header)}
	if f.sent.Method == policy.WebSocketText {
		f.sent.Method, f.sent.Transport = http.MethodGet, policy.WebSocketMessage
	} else if l7.IsWebSocket(header.Values("Upgrade")) {
		f.sent.Transport = policy.WebSocketUpgrade
	}
	if f.bodyFile != "" {
		if f.sent.Body, err = readBody(f.bodyFile, stdin); err != nil {
			return nil, fmt.Errorf("--body: %w", err)
		}
	}
	request, err := f.sent.Parse()
	if err != nil {
		return nil, fmt.Errorf("an inspected endpoint refuses this request unjudged: %w", err)
	}
	return request, nil
}

// readBody reads no more than it takes to know that a body is over every limit.
func readBody(name string, from io.Reader) (l7.Bytes, error) {
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		from = file
	}
	return io.ReadAll(io.LimitReader(from, policy.MaxMessageBytes+1))
}

// decideWhole judges a connection as the agent does, which reads a request's message if the verdict depends on that.
func decideWhole(ctx context.Context, engine *policy.Engine, c policy.Connection, sent l7.Request) (policy.Decision, error) {
	decision, err := engine.Decide(ctx, c)
	if err != nil || decision.Reason != policy.MessageUnread {
		return decision, err
	}
	c.Request.Message = &l7.Decode(decision.Protocol, sent, decision.MessageLimit).Message
	return engine.Decide(ctx, c)
}

// operationsIn names the operations that a decision has denied, or else all of a request's.
func operationsIn(request *policy.Request, decision policy.Decision) (names []string) {
	if request == nil || request.Message == nil {
		return nil
	}
	operations := decision.Operations
	if len(operations) == 0 {
		operations = request.Message.Operations
	}
	for _, o := range operations {
		if o.PersistedID != "" {
			names = append(names, "the persisted query "+text.Printable(o.PersistedID))
		} else {
			names = append(names, text.Printable(access.OperationOf(request.Message.Protocol, o).String()))
		}
	}
	return names
}

// verbOf returns what stands before the place in a verdict on a request.
func verbOf(request *policy.Request, operations []string) string {
	switch {
	case len(operations) > 0:
		return text.Abridged(operations) + " at"
	case request.Transport == policy.WebSocketMessage:
		return policy.WebSocketText
	}
	return request.Method
}
