package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"slices"
	"strconv"
	"syscall"

	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/changes"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/secretfiles"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A privateCopy is the selected part of one user's copy in one sandbox.
type privateCopy struct {
	changes.Copy
	agent   *client.Agent
	sandbox target
	named   *agentv1.PrivateCopy
	flags   copyFlags
	// forms has, for each --path, what it may mean.
	forms [][]string
}

// copyUser is whose private copy a command is about.
type copyUser struct {
	uid  uint32
	home string
	// account is nil if that is this process's own user.
	account *user.User
}

// findCopyUser returns the user that run would choose: the named one, or else the one who called sudo, or else this one.
func findCopyUser(name string) (copyUser, error) {
	if name == "" {
		uid, err := callerUID()
		if err != nil {
			return copyUser{}, err
		}
		name = fmt.Sprint(uid)
	}
	account, err := user.Lookup(name)
	if _, notNumber := strconv.ParseUint(name, 10, 32); notNumber == nil {
		if account, err = user.LookupId(name); err != nil { // a number needs no account
			account, err = &user.User{Uid: name, Gid: name}, nil
		}
	}
	if err != nil {
		return copyUser{}, fmt.Errorf("this host has no user %q", name)
	}
	uid, err := strconv.ParseUint(account.Uid, 10, 32)
	switch {
	case err != nil, uid == 1<<32-1: // the largest id means "leave it as it is" to the kernel
		return copyUser{}, fmt.Errorf("%q is not a user id", account.Uid)
	case int(uid) == os.Getuid():
		return copyUser{uid: uint32(uid), home: os.Getenv("HOME")}, nil
	case os.Getuid() != 0:
		return copyUser{}, errors.New("only root may choose the user; leave out --user, or use sudo")
	}
	return copyUser{uint32(uid), account.HomeDir, account}, nil
}

func (u copyUser) copyIn(sandboxID string) *agentv1.PrivateCopy {
	named := &agentv1.PrivateCopy{SandboxId: sandboxID, Uid: u.uid}
	if u.home != "" {
		named.Home = []byte(realPath(u.home))
	}
	return named
}

// as calls do while all of this process has only the user's rights.
func (u copyUser) as(do func() error) (err error) {
	if u.account == nil {
		return do()
	}
	names, _ := u.account.GroupIds() // an id with no account has none
	var groups []int
	for _, name := range append(names, u.account.Gid) {
		id, err := strconv.Atoi(name)
		if err != nil {
			return fmt.Errorf("%q is not a group id", name)
		}
		groups = append(groups, id)
	}
	ownGroups, err := syscall.Getgroups()
	if err != nil {
		return err
	}
	ownGroup := os.Getegid()
	defer func() {
		err = errors.Join(err, syscall.Seteuid(0), syscall.Setegid(ownGroup), syscall.Setgroups(ownGroups))
	}()
	if err := errors.Join(syscall.Setgroups(groups), syscall.Setegid(groups[len(groups)-1]), syscall.Seteuid(int(u.uid))); err != nil {
		return fmt.Errorf("become %s: %w", userName(u.uid), err)
	}
	return do()
}

// withCopy lists a copy, and calls use with the rights of its user.
func (a *app) withCopy(ctx context.Context, sandbox target, f copyFlags, use func(*privateCopy) error) error {
	owner, err := findCopyUser(f.user)
	if err != nil {
		return err
	}
	found, err := sandbox.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: sandbox.name})
	if err != nil {
		return err
	}
	id := found.GetSandbox().GetMetadata().GetId()
	config, err := sandbox.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: id})
	if err != nil {
		return err
	}
	c := &privateCopy{sandbox: sandbox, named: owner.copyIn(id), flags: f}
	if c.agent, err = a.agent(); err != nil {
		return err
	}
	if c.forms, err = selectedPaths(f.paths); err != nil {
		return err
	}
	c.Source, c.Paths = c, slices.Concat(c.forms...)
	if err := c.list(ctx, &c.Copy); err != nil {
		return err
	}
	secrets, err := secretsOf(owner, config.GetPolicy().GetFiles().GetHide(), found.GetSandbox().GetStatus().GetDirectory())
	if err != nil {
		return err
	}
	return owner.as(func() error {
		c.Hides = secretfiles.Matcher(secrets)
		return use(c)
	})
}

// secretsOf returns what a user's runs do not see, with the paths that their sandbox hides.
func secretsOf(owner copyUser, hidden []string, project string) ([]secretfiles.Secret, error) {
	more, err := readUpTo(configPath(secretfiles.UsersList), secretfiles.MaxBytes+1)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		return nil, fmt.Errorf("read your list of secrets: %w", err)
	}
	list, err := secretfiles.Load(more)
	if err != nil {
		return nil, err
	}
	homes := []string{owner.home}
	if account, err := user.LookupId(fmt.Sprint(owner.uid)); err == nil {
		homes = append(homes, account.HomeDir)
	}
	secrets := list.Expand(homes, absolutePath("."), os.Getenv)
	for _, written := range hidden {
		if path := policy.ResolvePath(written, owner.home, project); path != "" {
			secrets = append(secrets, secretfiles.Secret{Path: path})
		}
	}
	return secrets, nil
}

func asBytes(paths []string) [][]byte {
	return listOf(paths, func(path string) []byte { return []byte(path) })
}

func (c *privateCopy) list(ctx context.Context, into *changes.Copy) error {
	stream, err := c.agent.ListEntries(ctx, &agentv1.ListEntriesRequest{Copy: c.named, Paths: asBytes(into.Paths)})
	for err == nil {
		var part *agentv1.ListEntriesResponse
		if part, err = stream.Recv(); err == nil {
			err = into.Add(part)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// compareWhole is like Compare with no --path.
func (c *privateCopy) compareWhole(ctx context.Context) (*changes.Set, error) {
	whole := &changes.Copy{Source: c, Hides: c.Hides}
	if err := c.list(ctx, whole); err != nil {
		return nil, err
	}
	return whole.Compare(ctx)
}

// Read implements [changes.Source].
func (c *privateCopy) Read(ctx context.Context, entry *agentv1.EntryVersion, receive func(offset int64, data []byte) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.agent.ReadEntry(ctx, &agentv1.ReadEntryRequest{Copy: c.named, Entry: entry})
	for err == nil {
		var piece *agentv1.ReadEntryResponse
		if piece, err = stream.Recv(); err == nil {
			err = receive(piece.GetOffset(), piece.GetData())
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// release removes entries that the host now has. It reports whether that must wait for a running command.
func (c *privateCopy) release(ctx context.Context, entries []*agentv1.EntryVersion) (isPostponed bool, _ error) {
	const entriesPerMessage = 128
	if len(entries) == 0 {
		return false, nil
	}
	stream, err := c.agent.ReleaseEntries(ctx)
	if err != nil {
		return false, err
	}
	for some := range slices.Chunk(entries, entriesPerMessage) {
		if stream.Send(&agentv1.ReleaseEntriesRequest{Copy: c.named, Entries: some}) != nil {
			break // the answer says why
		}
	}
	response, err := stream.CloseAndRecv()
	return response.GetPostponed(), err
}

// isUnnamedCache reports whether a change is in a cache that no --path leads into.
func (c *privateCopy) isUnnamedCache(change changes.Change) bool {
	return change.Cache != "" && !c.LeadsToSelected(change.Cache)
}

// checkPaths returns an error for a --path at which the copy has nothing, so that a typo does not look like success.
func (a *app) checkPaths(c *privateCopy, set *changes.Set) error {
	for _, forms := range c.forms {
		isFound := slices.ContainsFunc(forms, func(path string) bool {
			return c.Has(path) || slices.ContainsFunc(set.Changes, func(change changes.Change) bool { return changes.IsWithin(change.Path, path) })
		})
		if !isFound {
			return fmt.Errorf("the private copy has nothing at %s; see: %s", text.Printable(forms[0]), a.filesLine(c, "list"))
		}
	}
	return nil
}

// filesLine writes a files command for the same copy.
func (a *app) filesLine(c *privateCopy, command string, more ...string) string {
	if c.flags.user != "" {
		more = append(more, "--user", c.flags.user)
	}
	return a.commandLine(append([]string{"files", command, c.sandbox.name}, more...)...)
}

// messageOf leaves out gRPC's own words.
func messageOf(err error) string { return status.Convert(err).Message() }
