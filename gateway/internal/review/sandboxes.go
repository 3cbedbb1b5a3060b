package review

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var notInName = regexp.MustCompile(`[^A-Za-z0-9._-]+`)

// Place is where, and by whom, a sandbox is used.
type Place struct {
	// Directory is empty if the caller did not say.
	Directory string
	OwnerUID  uint32
}

func (p Place) check() error {
	if p.Directory != "" && !path.IsAbs(p.Directory) {
		return invalid("the directory %s is not an absolute path", quote(p.Directory))
	}
	return checkText("the directory", p.Directory, maxPathBytes)
}

// key stands for the place in an index, where a path might not fit.
func (p Place) key() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%d:%s", p.OwnerUID, path.Clean(p.Directory))))
}

// names returns what a sandbox for the place may be called, best first.
func (p Place) names() []string {
	name := notInName.ReplaceAllString(path.Base(path.Clean(p.Directory)), "-")
	name = cmp.Or(strings.TrimLeft(name, "._-"), "sandbox")
	names := []string{name[:min(len(name), maxNameLength)]}
	for _, digits := range []int{6, 12, 32} {
		names = append(names, name[:min(len(name), maxNameLength-1-digits)]+"-"+p.key()[:digits])
	}
	return names
}

// Opening asks for a sandbox to run in.
type Opening struct {
	// Name is empty if it should follow from Place.
	Name  string
	Place Place
	// Policy, if set, becomes the base. Without it a new sandbox takes DefaultPolicy.
	Policy, DefaultPolicy *sandboxv1.SandboxPolicy
	// Sockets are added to those remembered, which ForgetSockets empties first.
	Sockets       *openshellv1.HostSockets
	ForgetSockets bool
	// Permit may refuse the name that the sandbox turns out to have.
	Permit func(name string) error
}

// Open returns a sandbox, creating it if need be, and marks it as used.
func (d *Desk) Open(ctx context.Context, actor string, o Opening) (result Result, created bool, err error) {
	if o.Name != "" {
		err = checkName(o.Name)
	} else if o.Place.Directory == "" {
		err = invalid("a sandbox name or a directory is required")
	}
	if err = cmp.Or(err, o.Place.check()); err != nil {
		return Result{}, false, err
	}
	lock := func(tx store.Tx) (store.Sandbox, error) {
		which := store.ByName(o.Name)
		if o.Name == "" {
			which = store.ByHome(o.Place.key())
		}
		sandbox, err := tx.LockSandbox(which)
		if created = errors.Is(err, store.ErrNotFound); created {
			return create(tx, o)
		}
		return sandbox, err
	}
	result, err = d.lockAndUpdate(ctx, lock, actor, func(c *change) error {
		if err := o.Permit(c.sandbox.Name); err != nil {
			return err
		}
		if created || o.Policy != nil {
			base, err := d.readBase(cmp.Or(o.Policy, o.DefaultPolicy, &sandboxv1.SandboxPolicy{}))
			if err == nil {
				err = c.setBase(base)
			}
			if err != nil {
				return err
			}
		}
		if err := c.rememberSockets(o.Sockets, o.ForgetSockets); err != nil {
			return err
		}
		return c.markUsed(o.Place)
	})
	return result, created, err
}

// create adds a sandbox. If another call gets there first, the conflict has the transaction tried again.
func create(tx store.Tx, o Opening) (store.Sandbox, error) {
	sandbox := store.Sandbox{ID: uuid.NewString(), Name: o.Name, OwnerUID: o.Place.OwnerUID, RefusalsVersion: 1, CreatedAtMs: time.Now().UnixMilli()}
	switch {
	case o.Name == "":
		// Or a caller who may use only the name with a suffix would learn whether the plain one is taken.
		if err := o.Permit(o.Place.names()[0]); err != nil {
			return sandbox, err
		}
		sandbox.Home = o.Place.key()
		for _, name := range o.Place.names() {
			sandbox.Name = name
			if _, err := tx.Sandbox(store.ByName(name)); errors.Is(err, store.ErrNotFound) {
				break
			} else if err != nil {
				return sandbox, err
			}
		}
	case o.Place.Directory != "" && slices.Contains(o.Place.names(), o.Name):
		// To give the name that the place would have given is the same as to give none.
		if _, err := tx.Sandbox(store.ByHome(o.Place.key())); errors.Is(err, store.ErrNotFound) {
			sandbox.Home = o.Place.key()
		} else if err != nil {
			return sandbox, err
		}
	}
	return sandbox, tx.InsertSandbox(sandbox)
}

func (c *change) markUsed(place Place) error {
	last, err := c.tx.LastUseMs()
	if err != nil {
		return err
	}
	// Uses keep their order within a millisecond, and when the clock is set back.
	c.sandbox.LastUsedMs = max(c.nowMs, last+1)
	c.sandbox.OwnerUID = place.OwnerUID
	if place.Directory != "" {
		c.sandbox.Directory = path.Clean(place.Directory)
	}
	c.sandbox.ResourceVersion++
	return c.tx.RecordUse(c.sandbox, place.key())
}

// Find returns the name of a place's sandbox. Failing that, with orLastUsed, it returns the sandbox
// that was used last, and ofPlace is false. It answers as if those that permit refuses did not exist.
func (d *Desk) Find(
	ctx context.Context, place Place, orLastUsed bool, permit func(name string) error,
) (name string, ofPlace bool, err error) {
	if place.Directory == "" && !orLastUsed {
		return "", false, invalid("a directory is required")
	}
	if err := place.check(); err != nil {
		return "", false, err
	}
	err = d.store.View(ctx, func(tx store.Tx) error {
		names, err := namesOfPlace(tx, place)
		if err != nil {
			return err
		}
		name, err = firstPermitted(names, permit)
		ofPlace = err == nil
		if ofPlace || !orLastUsed {
			return err
		}
		names, err = tx.NamesLastUsed(place.OwnerUID)
		if err != nil {
			return err
		}
		name, err = firstPermitted(names, permit)
		return err
	})
	switch {
	case !errors.Is(err, store.ErrNotFound):
		return name, ofPlace, err
	case orLastUsed:
		return "", false, status.Error(codes.NotFound, "there are no sandboxes yet")
	}
	return "", false, status.Errorf(codes.NotFound, "no sandbox has been run from %s", quote(place.Directory))
}

// namesOfPlace returns the sandbox that was made for a place, and then those that were run from it.
func namesOfPlace(tx store.Tx, place Place) ([]string, error) {
	if place.Directory == "" {
		return nil, nil
	}
	names, err := tx.NamesLastUsedFrom(place.key())
	if err != nil {
		return nil, err
	}
	home, err := tx.Sandbox(store.ByHome(place.key()))
	if errors.Is(err, store.ErrNotFound) {
		return names, nil
	}
	return slices.Insert(names, 0, home.Name), err
}

func firstPermitted(names []string, permit func(name string) error) (string, error) {
	for _, name := range names {
		if permit(name) == nil {
			return name, nil
		}
	}
	return "", store.ErrNotFound
}

// Delete deletes a sandbox with its chunks, revisions and history.
func (d *Desk) Delete(ctx context.Context, ref Ref) error {
	_, err := d.update(ctx, ref, "", func(c *change) error {
		c.topics |= watch.Records | watch.Policy | watch.Agents
		d.active.Remove(c.sandbox.ID)
		return c.tx.DeleteSandbox(c.sandbox.ID)
	})
	return err
}
