package review

import (
	"cmp"
	"context"
	"errors"

	"github.com/openshell/openshell/gateway/internal/store"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Opened is a sandbox that is ready for a run.
type Opened struct {
	Decisions
	Created bool
	Offers  []store.Offer
}

func (o OpenRequest) check() error {
	if o.Name == "" && o.Project.Directory == "" {
		return invalid("a sandbox name or a directory is required")
	}
	if o.Name != "" {
		if err := checkName(o.Name); err != nil {
			return err
		}
	}
	if o.Answered != nil {
		if err := checkOffer(o.Answered); err != nil {
			return err
		}
	}
	return cmp.Or(o.Project.check(), checkText("the name of the machine", o.User, 2*maxIDBytes))
}

// Open returns a sandbox, creating it if need be, and marks it as used.
func (s *Service) Open(ctx context.Context, actor string, o OpenRequest) (opened Opened, err error) {
	if err := o.check(); err != nil {
		return Opened{}, err
	}
	given, err := readGivenFiles(o.Files)
	if err != nil {
		return Opened{}, err
	}
	if o.Nested {
		given = append(given, nestedKey)
	}
	layer, err := s.readLayer(o.Layer)
	if err != nil {
		return Opened{}, err
	}
	lock := func(tx store.Tx) (sandbox store.Sandbox, err error) {
		if o.Name == "" {
			sandbox, err = o.Project.findSandbox(tx.LockSandbox)
		} else {
			sandbox, err = tx.LockSandbox(store.ByName(o.Name))
		}
		opened.Created = errors.Is(err, store.ErrNotFound)
		if opened.Created {
			return create(tx, o)
		}
		return sandbox, err
	}
	opened.Result, err = s.lockAndUpdate(ctx, lock, actor, func(c *change) error {
		if err := o.Permit(c.sandbox.Name); err != nil {
			return err
		}
		if err := s.setLayers(c, o, layer); err != nil {
			return err
		}
		if err := c.rememberSockets(o.Sockets, o.ForgetSockets); err != nil {
			return err
		}
		if err := c.rememberAnswer(o); err != nil {
			return err
		}
		d := newDecisionTx(c)
		if err := d.rememberFiles(given); err != nil {
			return err
		}
		opened.Decided = d.decided
		return c.markUsed(o.Project)
	})
	if err != nil {
		return Opened{}, err
	}
	err = s.alignWithUser(ctx, actor, &opened, layer)
	return opened, err
}

// setLayers gives a sandbox the user, the layer and the base of a request, in one revision.
func (s *Service) setLayers(c *change, o OpenRequest, layer *userLayer) error {
	isNew, hadNoUser := c.sandbox.PolicyVersion == 0, c.sandbox.UserKey == ""
	if c.sandbox.UserKey != o.User {
		c.sandbox.UserKey, layer = o.User, cmp.Or(layer, &userLayer{})
		if !hadNoUser {
			c.sandbox.UserVersion = -1 // no user has this version, so the last one's approvals will be revoked
		}
	}
	isFirstLayer, changed := c.sandbox.LayerFile == "", false
	if layer != nil {
		var err error
		if changed, err = c.takeLayer(*layer); err != nil {
			return err
		}
	}
	if isNew || o.Policy != nil {
		base, err := s.readBase(cmp.Or(o.Policy, o.DefaultPolicy, &sandboxv1.SandboxPolicy{}))
		if err != nil {
			return err
		}
		return c.setBase(base)
	}
	if !changed {
		return nil
	}
	base, err := c.currentBase()
	if err != nil {
		return err
	}
	if isFirstLayer && base.hash == layer.hash { // an earlier release has copied the file, and the copy would outlive its rules
		base = emptyBase()
	}
	return c.setBase(base)
}

// alignWithUser has an opened sandbox take its user's decisions, and the user's others its layer. It reads
// after the opening has committed, so a decision that is made meanwhile either finds the sandbox or is found.
func (s *Service) alignWithUser(ctx context.Context, actor string, opened *Opened, layer *userLayer) error {
	var version int64
	var outdated []string
	sandbox := opened.Sandbox
	err := s.store.View(ctx, func(tx store.Tx) (err error) {
		if version, err = tx.UserVersion(sandbox.UserKey); err != nil {
			return err
		}
		if layer != nil && sandbox.UserKey != "" {
			if outdated, err = tx.SandboxesWithOtherLayer(sandbox); err != nil {
				return err
			}
		}
		opened.Offers, err = tx.Offers(sandbox)
		return err
	})
	if err != nil {
		return err
	}
	if version != sandbox.UserVersion {
		caughtUp, err := s.catchUp(ctx, actor, sandbox.ID)
		if err != nil {
			return err
		}
		opened.follow(caughtUp.Result)
	}
	if len(outdated) > 0 {
		opened.Elsewhere, err = s.spreadLayer(context.WithoutCancel(ctx), actor, sandbox, *layer, outdated)
	}
	return err
}

// rememberAnswer notes that the user has answered an offer. One that has become the base replaces the earlier answers.
func (c *change) rememberAnswer(o OpenRequest) error {
	if o.Answered == nil {
		return nil
	}
	if o.Policy != nil {
		if err := c.tx.DeleteOffers(c.sandbox.ID, o.Answered.GetName()); err != nil {
			return err
		}
	}
	return c.tx.SaveOffer(store.Offer{Scope: c.sandbox.ID, Name: o.Answered.GetName(), Digest: o.Answered.GetDigest()})
}
