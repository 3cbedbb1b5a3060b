package cli

import (
	"bufio"
	"fmt"
	"net/netip"
	"os"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/policy"
)

// app is what all commands share: the standard streams and the global flags.
type app struct {
	stdin, stdout, stderr *os.File

	home         string
	output       string
	publicRanges []netip.Prefix
	standIns     netip.Prefix
	choice       gatewayChoice

	usageAccepted bool
	writeErr      error // the first failure to write a result
	answers       *bufio.Reader
	connection    *client.Gateway
	agentClient   *client.Agent
	policyFiles   []policyFile      // those that have been read
	lastRun       supervisor.Result // how the command of `run` ended
}

func (a *app) instance() (instance.Instance, error) {
	inst, err := instance.At(a.home)
	if err != nil {
		return inst, fmt.Errorf("find the folder %s: %w", a.home, err)
	}
	return inst, nil
}

// gateway returns a client that lasts as long as the command. It connects on first use.
func (a *app) gateway() (*client.Gateway, error) {
	if a.connection != nil {
		return a.connection, nil
	}
	if remote, err := a.choice.remote(); err != nil {
		return nil, err
	} else if remote != nil {
		a.connection, err = client.NewRemoteGateway(*remote)
		return a.connection, err
	}
	inst, err := a.instance()
	if err != nil {
		return nil, err
	}
	a.connection, err = client.NewGateway(inst.GatewaySocket())
	return a.connection, err
}

// agent returns a client of the agent that lasts as long as the command.
func (a *app) agent() (*client.Agent, error) {
	if a.agentClient != nil {
		return a.agentClient, nil
	}
	inst, err := a.instance()
	if err != nil {
		return nil, err
	}
	a.agentClient, err = client.NewAgent(inst.AgentSocket())
	return a.agentClient, err
}

func (a *app) network() policy.Network {
	return policy.Network{Public: a.publicRanges, StandIns: a.standIns}
}

// close drops the clients. The next ones do not wait out these ones' back-off.
func (a *app) close() {
	if a.connection != nil {
		a.connection.Close()
	}
	if a.agentClient != nil {
		a.agentClient.Close()
	}
	a.connection, a.agentClient = nil, nil
}
