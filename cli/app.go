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
	agentLink     *client.Agent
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

// agent is like gateway.
func (a *app) agent() (*client.Agent, error) {
	if a.agentLink != nil {
		return a.agentLink, nil
	}
	inst, err := a.instance()
	if err != nil {
		return nil, err
	}
	a.agentLink, err = client.NewAgent(inst.AgentSocket())
	return a.agentLink, err
}

func (a *app) network() policy.Network {
	return policy.Network{Public: a.publicRanges, StandIns: a.standIns}
}

// close drops the clients. The next ones do not wait out these ones' back-off.
func (a *app) close() {
	if a.connection != nil {
		a.connection.Close()
	}
	if a.agentLink != nil {
		a.agentLink.Close()
	}
	a.connection, a.agentLink = nil, nil
}
