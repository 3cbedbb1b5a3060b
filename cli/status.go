package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/client"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

const statusTimeout = 14 * time.Second

type processJSON struct {
	Running bool   `json:"running"`
	PID     int32  `json:"pid"`
	Version string `json:"version"`
}

type healthJSON struct {
	Name          string `json:"name"`
	Runs          uint32 `json:"runs"`
	PolicyVersion uint32 `json:"policy_version"`
	LoadError     string `json:"load_error"`
}

type statusJSON struct {
	// The agent's, or else the gateway's.
	PID     int32 `json:"pid"`
	Gateway struct {
		processJSON
		// Error says why a gateway that may be running has given no status.
		Error         string `json:"error"`
		DatabaseError string `json:"database_error"`
		Caller        string `json:"caller"`
		Role          string `json:"role"`
	} `json:"gateway"`
	Agent struct {
		processJSON
		GatewayConnected bool   `json:"gateway_connected"`
		ProxyAddress     string `json:"proxy_address"`
	} `json:"agent"`
	Sandboxes   []healthJSON      `json:"sandboxes"`
	Attachments []attachmentJSON  `json:"attachments"`
	Settings    map[string]string `json:"settings"`
	// Warnings name the runs and cgroups that the agent could not take over, and say what to do.
	Warnings []string `json:"warnings"`
}

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Show the daemon's health and settings",
		Long:  "Show the health of the gateway, the agent and the running sandboxes, and the settings\nin force. The exit status is 1 when nothing is running, or when the gateway's database\nis locked, full, read-only or out of reach.",
		Example: `  openshell status
  openshell status -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s, absent, err := a.gatherStatus(cmd.Context())
			if err != nil {
				return err
			}
			if a.wantsJSON() {
				if err := a.printJSON(s); err != nil {
					return err
				}
			} else if absent == nil {
				a.write(s.table())
			}
			if absent != nil {
				return absent
			}
			return s.failure()
		},
	}
}

// failure gives the exit status of a daemon that runs but can store nothing. The result says why.
func (s statusJSON) failure() error {
	if s.Gateway.DatabaseError != "" {
		return exitError{code: exitFailure}
	}
	return nil
}

// gatherStatus sets absent if neither half runs.
func (a *app) gatherStatus(ctx context.Context) (s statusJSON, absent, err error) {
	connection, err := a.gateway()
	if err != nil {
		return s, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	// Side by side, so that a daemon that does not answer is waited for once.
	var gateway *controlv1.GetGatewayStatusResponse
	var gatewayErr error
	var asking sync.WaitGroup
	asking.Go(func() { gateway, gatewayErr = connection.GetGatewayStatus(ctx, &controlv1.GetGatewayStatusRequest{}) })
	agent, agentErr := a.agentStatus(ctx)
	asking.Wait()
	if client.IsDatabaseUnavailable(gatewayErr) { // it could not even check the token
		gateway, gatewayErr = &controlv1.GetGatewayStatusResponse{DatabaseError: status.Convert(gatewayErr).Message()}, nil
	}
	for _, err := range []error{gatewayErr, agentErr} {
		// An agent that is cut off or refused still has something to say.
		if err != nil && !isAbsent(err) &&
			(agentErr != nil || agent.GetGatewayConnected() && status.Code(err) != codes.Unavailable) {
			return s, nil, err
		}
	}
	if gatewayErr != nil && !isAbsent(gatewayErr) {
		s.Gateway.Error = client.CauseOf(status.Convert(gatewayErr))
	}
	s.PID = cmp.Or(agent.GetPid(), gateway.GetPid())
	s.Gateway.processJSON = processJSON{gatewayErr == nil, gateway.GetPid(), gateway.GetVersion()}
	s.Gateway.DatabaseError = gateway.GetDatabaseError()
	s.Agent.processJSON = processJSON{agentErr == nil, agent.GetPid(), agent.GetVersion()}
	s.Agent.GatewayConnected, s.Agent.ProxyAddress = agent.GetGatewayConnected(), agent.GetProxyAddress()
	s.Sandboxes = listOf(agent.GetSandboxes(), func(h *agentv1.SandboxHealth) healthJSON {
		return healthJSON{h.GetName(), h.GetRuns(), h.GetPolicyVersion(), h.GetLoadError()}
	})
	s.Gateway.Caller, s.Gateway.Role = gateway.GetCaller(), gateway.GetRole()
	s.Attachments = listOf(agent.GetAttachments(), toAttachmentJSON)
	s.Warnings = orEmpty(agent.GetWarnings())
	s.Settings = map[string]string{}
	maps.Copy(s.Settings, gateway.GetSettings())
	maps.Copy(s.Settings, agent.GetSettings())
	if agentErr != nil {
		absent = gatewayErr
	}
	return s, absent, nil
}

func (p processJSON) describe(trouble string) string {
	if p.PID == 0 {
		return cmp.Or(trouble, "not running")
	}
	return fmt.Sprintf("%s; pid %d, version %s", cmp.Or(trouble, "running"), p.PID, p.Version)
}

func (s statusJSON) table() string {
	gatewayTrouble, agentTrouble := cmp.Or(s.Gateway.Error, s.Gateway.DatabaseError), ""
	if s.Agent.Running && !s.Agent.GatewayConnected {
		agentTrouble = "cut off from the gateway, and enforcing the last policies"
	}
	halves, settings := &table{}, newTable("SETTING", "VALUE")
	halves.field("Gateway", s.Gateway.describe(gatewayTrouble))
	halves.field("Agent", s.Agent.describe(agentTrouble))
	if s.Gateway.Caller != "" {
		halves.field("You", s.Gateway.Caller+", with the role "+s.Gateway.Role)
	}
	for _, attached := range s.Attachments {
		halves.field("Attached", attached.String())
	}
	for _, warning := range s.Warnings {
		halves.field("Warning", warning)
	}
	for _, name := range slices.Sorted(maps.Keys(s.Settings)) {
		settings.add(name, s.Settings[name])
	}
	shown := halves.String() + "\n" + settings.String()
	if len(s.Sandboxes) == 0 {
		return shown
	}
	sandboxes := newTable("SANDBOX", "RUNS", "POLICY VERSION")
	for _, health := range s.Sandboxes {
		sandboxes.add(health.Name, fmt.Sprint(health.Runs), fmt.Sprint(health.PolicyVersion))
		if health.LoadError != "" {
			sandboxes.remark(health.LoadError)
		}
	}
	return shown + "\n" + sandboxes.String()
}
