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

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var notInName = regexp.MustCompile(`[^A-Za-z0-9._-]+`)

// Project is a directory, and the user who runs sandboxes from it.
type Project struct {
	// Directory is empty if the caller did not say.
	Directory string
	OwnerUID  uint32
	// Repository is the main folder of the repository, if Directory is a linked worktree.
	Repository string
}

func (p Project) check() error {
	if p.Directory != "" && !path.IsAbs(p.Directory) {
		return invalid("the directory %s is not an absolute path", quote(p.Directory))
	}
	if p.Repository != "" {
		if err := p.shared().check(); err != nil {
			return err
		}
	}
	return checkText("the directory", p.Directory, maxPathBytes)
}

// shared returns the project whose sandbox this one uses if it has none of its own.
func (p Project) shared() Project {
	return Project{Directory: cmp.Or(p.Repository, p.Directory), OwnerUID: p.OwnerUID}
}

// key returns a hash of the project, since a path might not fit in an index.
func (p Project) key() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%d:%s", p.OwnerUID, path.Clean(p.Directory))))
}

// names returns what a sandbox for the project may be called, best first.
func (p Project) names() []string {
	name := notInName.ReplaceAllString(path.Base(path.Clean(p.Directory)), "-")
	name = cmp.Or(strings.TrimLeft(name, "._-"), "sandbox")
	names := []string{name[:min(len(name), maxNameLength)]}
	for _, digits := range []int{6, 12, 32} {
		names = append(names, name[:min(len(name), maxNameLength-1-digits)]+"-"+p.key()[:digits])
	}
	return names
}

// OpenRequest asks for a sandbox to run in.
type OpenRequest struct {
	// Name is empty if it should follow from Project.
	Name    string
	Project Project
	// Policy, if set, becomes the base. Without it a new sandbox takes DefaultPolicy.
	Policy, DefaultPolicy *sandboxv1.SandboxPolicy
	// Sockets are added to those remembered, which ForgetSockets empties first.
	Sockets       *openshellv1.HostSockets
	ForgetSockets bool
	// Files are remembered as approved proposals.
	Files *sandboxv1.FileRules
	// Nested is remembered as one too.
	Nested bool
	// User is the key of the user whose layer and decisions the sandbox takes, or empty for nobody's.
	User string
	// Layer and Answered may be nil.
	Layer    *controlv1.UserLayer
	Answered *controlv1.Offer
	// Permit may refuse the name that the sandbox turns out to have.
	Permit func(name string) error
}

// create adds a sandbox. If another call gets there first, the conflict has the transaction tried again.
func create(tx store.Tx, o OpenRequest) (store.Sandbox, error) {
	o.Project = o.Project.shared()
	sandbox := store.Sandbox{
		ID: uuid.NewString(), Name: o.Name, OwnerUID: o.Project.OwnerUID, RefusalsVersion: 1,
		CreatedAtMs: time.Now().UnixMilli(),
	}
	switch {
	case o.Name == "":
		// The caller must be allowed the plain name, or the suffix would tell it whether that name is taken.
		if err := o.Permit(o.Project.names()[0]); err != nil {
			return sandbox, err
		}
		sandbox.ProjectKey = o.Project.key()
		for _, name := range o.Project.names() {
			sandbox.Name = name
			if _, err := tx.Sandbox(store.ByName(name)); errors.Is(err, store.ErrNotFound) {
				break
			} else if err != nil {
				return sandbox, err
			}
		}
	case o.Project.Directory != "" && slices.Contains(o.Project.names(), o.Name):
		// To give the name that the project would have given is the same as to give none.
		if _, err := tx.Sandbox(store.ByProjectKey(o.Project.key())); errors.Is(err, store.ErrNotFound) {
			sandbox.ProjectKey = o.Project.key()
		} else if err != nil {
			return sandbox, err
		}
	}
	return sandbox, tx.InsertSandbox(sandbox)
}

func (c *change) markUsed(project Project) error {
	last, err := c.tx.LastUseMs()
	if err != nil {
		return err
	}
	// Uses keep their order within a millisecond, and when the clock is set back.
	c.sandbox.LastUsedMs = max(c.nowMs, last+1)
	c.sandbox.OwnerUID = project.OwnerUID
	if project.Directory != "" {
		c.sandbox.Directory = path.Clean(project.Directory)
	}
	c.sandbox.ResourceVersion++
	return c.tx.RecordUse(c.sandbox, project.key())
}

// Find returns the name of a project's sandbox. Failing that, with orLastUsed, it returns the sandbox
// that was used last, and ofProject is false. It answers as if those that permit refuses did not exist.
func (s *Service) Find(
	ctx context.Context, project Project, orLastUsed bool, permit func(name string) error,
) (name string, ofProject bool, err error) {
	if project.Directory == "" && !orLastUsed {
		return "", false, invalid("a directory is required")
	}
	if err := project.check(); err != nil {
		return "", false, err
	}
	err = s.store.View(ctx, func(tx store.Tx) error {
		names, err := namesOfProject(tx, project)
		if err != nil {
			return err
		}
		name, err = firstPermitted(names, permit)
		ofProject = err == nil
		if ofProject || !orLastUsed {
			return err
		}
		names, err = tx.NamesLastUsed(project.OwnerUID)
		if err != nil {
			return err
		}
		name, err = firstPermitted(names, permit)
		return err
	})
	switch {
	case !errors.Is(err, store.ErrNotFound):
		return name, ofProject, err
	case orLastUsed:
		return "", false, errorf(NotFound, "there are no sandboxes yet")
	}
	return "", false, errorf(NotFound, "no sandbox has been run from %s", quote(project.Directory))
}

// findSandbox returns the sandbox that was made for a project, or else for its repository, or ErrNotFound.
func (p Project) findSandbox(lookUp func(store.Selector) (store.Sandbox, error)) (store.Sandbox, error) {
	sandbox, err := lookUp(store.ByProjectKey(p.key()))
	if errors.Is(err, store.ErrNotFound) && p.Repository != "" {
		return lookUp(store.ByProjectKey(p.shared().key()))
	}
	return sandbox, err
}

// namesOfProject returns the sandbox that was made for a project, and then those that were run from it.
func namesOfProject(tx store.Tx, project Project) ([]string, error) {
	if project.Directory == "" {
		return nil, nil
	}
	names, err := tx.NamesLastUsedFrom(project.key())
	if err != nil {
		return nil, err
	}
	home, err := project.findSandbox(tx.Sandbox)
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

// Delete deletes a sandbox with its proposals, revisions and history.
func (s *Service) Delete(ctx context.Context, ref Ref) error {
	_, err := s.update(ctx, ref, "", func(c *change) error {
		c.topics |= watch.Records | watch.Policy | watch.Agents
		s.policies.latest.Remove(c.sandbox.ID)
		return c.tx.DeleteSandbox(c.sandbox.ID)
	})
	return err
}
