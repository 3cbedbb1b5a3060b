package review

import (
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/apiconst"
)

// A namedLayer is one of the parts that an active policy is merged from, as a policy of its own.
type namedLayer struct {
	name string
	*activePolicy
}

// layers takes the active policy apart.
func (c *change) layers() ([]namedLayer, error) {
	base, err := c.currentBase()
	if err != nil {
		return nil, err
	}
	usersOwn, err := c.tx.Layer(c.sandbox.ID, c.sandbox.LayerHash)
	if err != nil {
		return nil, err
	}
	approved, err := c.tx.Proposals(c.sandbox.ID, store.Approved)
	if err != nil {
		return nil, err
	}
	grants := map[bool][]store.Grant{} // by whether they hold everywhere
	for _, proposal := range approved {
		grants[proposal.Everywhere] = append(grants[proposal.Everywhere], store.Grant{Key: proposal.Key, Rule: proposal.Rule})
	}
	alone := func(name string, parts Parts) namedLayer { return namedLayer{name, newActive(parts, c.network, "", 0)} }
	return []namedLayer{
		alone(apiconst.BaseLayer, partsOf(base.policy, nil, nil)),
		alone(apiconst.UserLayer, partsOf(usersOwn, nil, nil)),
		alone(apiconst.EverywhereLayer, partsOf(nil, nil, grants[true])),
		alone(apiconst.ApprovalLayer, partsOf(nil, nil, grants[false])),
	}, nil
}

// layerCovering names the first layer that allows a proposal's access by itself, or returns "".
func (c *change) layerCovering(load func() ([]namedLayer, error), proposal *store.Proposal) (string, error) {
	layers, err := load()
	if err != nil {
		return "", err
	}
	for _, layer := range layers {
		if rule, err := layer.ruleCovering(c.ctx, proposal); err != nil || rule != "" {
			return layer.name, err
		}
	}
	return "", nil
}
