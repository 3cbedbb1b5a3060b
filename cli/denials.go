package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const reconnectPause = 200 * time.Millisecond

type denialJSON struct {
	TimestampMs int64  `json:"timestamp_ms"`
	Kind        string `json:"kind"`
	Host        string `json:"host"`
	Port        uint32 `json:"port"`
	Protocol    string `json:"protocol"`
	Binary      string `json:"binary"`
	Method      string `json:"method,omitempty"`
	Path        string `json:"path,omitempty"`
	Operation   string `json:"operation,omitempty"`
	Access      string `json:"access,omitempty"`
	Stage       string `json:"denial_stage"`
	Reason      string `json:"reason"`
	Outcome     string `json:"outcome"`
	Count       uint64 `json:"count"`
	Proposed    bool   `json:"proposed"`
	ProposalID  string `json:"chunk_id,omitempty"`
}

func toDenialJSON(d *agentv1.Denial) denialJSON {
	protocol := "tcp"
	switch {
	case d.GetUdp():
		protocol = "udp"
	case d.GetKind() == apiconst.Socket:
		protocol = "unix"
	case !apiconst.IsNetworkKind(d.GetKind()):
		protocol = ""
	}
	return denialJSON{
		d.GetTimeMs(), cmp.Or(d.GetKind(), apiconst.Network), d.GetHost(), d.GetPort(), protocol, d.GetBinary(), d.GetMethod(), d.GetPath(),
		d.GetOperation(), d.GetAccess(), d.GetStage(), d.GetReason(), d.GetOutcome(), d.GetCount(), d.GetProposed(), d.GetChunkId(),
	}
}

func (a *app) denialsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:     "denials [NAME]",
		Aliases: []string{"logs"},
		Short:   "Show recent denials, also those without a proposal",
		Long: `Show a sandbox's latest 1,000 denials on this host, oldest first, each with its reason.
The daemon keeps them in memory until it stops. With -o json, each is one line.`,
		Example: `  openshell denials
  openshell denials myproject --follow -o json`,
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on with new denials")
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		found, err := sandbox.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: sandbox.name})
		if err != nil {
			return err
		}
		request := &agentv1.WatchDenialsRequest{SandboxId: found.GetSandbox().GetMetadata().GetId(), Follow: follow}
		for everHeard := false; ; time.Sleep(reconnectPause) {
			heard, err := a.printDenials(ctx, sandbox, request)
			everHeard = everHeard || heard
			if !follow || !everHeard || status.Code(err) != codes.Unavailable {
				return err
			}
			if heard {
				a.notice("the daemon has stopped; waiting for the next one")
			}
		}
	})
}

// printDenials reports whether the agent answered at all.
func (a *app) printDenials(ctx context.Context, sandbox target, request *agentv1.WatchDenialsRequest) (heard bool, err error) {
	daemon, err := a.agent()
	if err != nil {
		return false, err
	}
	stream, err := daemon.WatchDenials(ctx, request)
	if err != nil {
		return false, err
	}
	for {
		news, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return heard, nil
		}
		if err != nil {
			return heard, err
		}
		heard = true
		if n := news.GetMissed(); n > 0 {
			a.notice("not kept: %s before these", text.Count(n, "record"))
		} else if len(news.GetDenials()) == 0 && !request.GetFollow() {
			a.notice("sandbox %q has had no denials since the daemon started; for its proposals, see: %s", sandbox.name, a.commandLine("rule", "get", sandbox.name))
		}
		for _, d := range news.GetDenials() {
			if err := a.printDenial(d); err != nil {
				return heard, err
			}
			if a.writeErr != nil {
				return heard, a.writeErr
			}
		}
	}
}

func (a *app) printDenial(d *agentv1.Denial) error {
	if a.wantsJSON() {
		line, err := encodeJSON(toDenialJSON(d), "")
		a.write(line)
		return err
	}
	a.result("%s  %-7s  %s", present.Timestamp(d.GetTimeMs()), d.GetStage(), present.Denial(d))
	return nil
}
