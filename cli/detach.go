package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/openshell/openshell/daemon"
	"github.com/openshell/openshell/internal/client"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

func (a *app) agentStatus(ctx context.Context) (*agentv1.GetAgentStatusResponse, error) {
	agent, err := a.agent()
	if err != nil {
		return nil, err
	}
	return statusOf(ctx, agent)
}

func statusOf(ctx context.Context, agent *client.Agent) (*agentv1.GetAgentStatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return agent.GetAgentStatus(ctx, &agentv1.GetAgentStatusRequest{})
}

// ensureDaemon starts a daemon in the background, unless one answers.
func (a *app) ensureDaemon(
	ctx context.Context, s *settings,
) (running *agentv1.GetAgentStatusResponse, started bool, err error) {
	if running, err = a.agentStatus(ctx); !isAbsent(err) || insideSandbox() {
		return running, false, err
	}
	if unit := daemon.EnabledUnit(); unit != "" && a.home == "" {
		return nil, false, fmt.Errorf("no daemon is running, and here systemd starts it; use: sudo systemctl start %s",
			unit)
	}
	if os.Geteuid() != 0 {
		return nil, false, fmt.Errorf("no daemon is running, and only root can start one; use: sudo %s",
			a.commandLine("up", "--detach"))
	}
	inst, err := a.instance()
	if err == nil {
		err = inst.Create()
	}
	if err != nil {
		return nil, false, fmt.Errorf("make the instance's folders: %w", err)
	}
	lock, err := inst.Lock("start")
	if err != nil {
		return nil, false, err
	}
	defer lock.Close()
	a.close()
	if running, err = a.agentStatus(ctx); !isAbsent(err) { // another command got here first
		return running, false, err
	}
	if err := daemon.Spawn(a.home, s.Settings, s.asEnvironment(), a.stderr); err != nil {
		return nil, false, err
	}
	a.close()
	running, err = a.agentStatus(ctx)
	return running, true, err
}
