package review

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A file or a socket has one proposal for each access, with no rule, follow-up or group.

// readFileAccess gives a candidate for a file or a socket its key. Every error is a badProposal.
func readFileAccess(candidate *store.Proposal, sent *openshellv1.PolicyChunk) error {
	file := access.FileOf(sent.GetKind(), sent.GetAccess(), sent.GetPath())
	switch {
	case candidate.Origin != store.FromDenial:
		return badProposalf("only a denial can propose a file or a socket")
	case !file.IsSet() || (sent.GetAccess() != "" && sent.GetAccess() != file.Access()):
		return badProposalf("unknown access %s; want read or write for a file, and write for a socket", quote(sent.GetAccess()))
	case sent.GetProposedRule() != nil || sent.GetHost() != "" || sent.GetPort() != 0:
		return badProposalf("a proposal for a file or a socket has no rule, host or port")
	}
	if why := access.WhyNotGrantable(file.Path); why != "" {
		return badProposalf("%s cannot be proposed: %s", quote(file.Path), why)
	}
	candidate.Key = store.Key{Kind: store.Kind(file.Kind()), Access: file.Access(), Path: file.Path}
	candidate.Rule, candidate.FileProgram, candidate.GroupTitle = &sandboxv1.NetworkPolicyRule{}, sent.GetBinary(), ""
	return checkProposalText("the program's path", candidate.FileProgram, maxBinaryBytes)
}

// readGivenFiles checks the paths of a caller's flags, and returns their keys.
func readGivenFiles(given *sandboxv1.FileRules) ([]store.Key, error) {
	if err := policy.CheckLimits(&sandboxv1.SandboxPolicy{Files: given}); err != nil {
		return nil, invalid("%v", err)
	}
	var keys []store.Key
	add := func(kind store.Kind, access string, paths []string) {
		for _, p := range paths {
			keys = append(keys, store.Key{Kind: kind, Access: access, Path: path.Clean(p)})
		}
	}
	add(store.File, apiconst.Write, given.GetWrite())
	add(store.File, apiconst.Read, given.GetRead())
	add(store.File, apiconst.Hide, given.GetHide())
	add(store.Socket, apiconst.Write, given.GetSockets())
	for _, key := range keys {
		if why := access.WhyNotGrantable(key.Path); why != "" {
			return nil, invalid("%s cannot be remembered: %s", quote(key.Path), why)
		}
		if slices.ContainsFunc(opposites(key), func(other store.Key) bool { return slices.Contains(keys, other) }) {
			return nil, invalid("%s cannot be both hidden and shared", quote(key.Path))
		}
	}
	return keys, nil
}

// opposites returns the keys that say the opposite of the same path.
func opposites(key store.Key) []store.Key {
	with := func(access string) store.Key { return store.Key{Kind: store.File, Access: access, Path: key.Path} }
	switch {
	case key.Kind != store.File:
		return nil
	case key.Access == apiconst.Hide:
		return []store.Key{with(apiconst.Read), with(apiconst.Write)}
	}
	return []store.Key{with(apiconst.Hide)}
}

// rememberFiles approves a proposal for each key, for good and in one revision.
func (d *decisionTx) rememberFiles(keys []store.Key) error {
	for _, key := range keys {
		proposal, err := d.findOrAddGiven(key)
		if err != nil {
			return err
		}
		if err := d.revokeOpposites(proposal); err != nil {
			return err
		}
		if err := d.approve(proposal, 0); err != nil {
			return err
		}
	}
	return d.putInForce()
}

func (d *decisionTx) findOrAddGiven(key store.Key) (*store.Proposal, error) {
	known, err := d.tx.ProposalsWithKey(d.sandbox.ID, key)
	if err != nil {
		return nil, err
	}
	for _, proposal := range known {
		if !proposal.Everywhere {
			return proposal, nil
		}
	}
	proposal := &store.Proposal{
		ID: uuid.NewString(), Key: key, Rule: &sandboxv1.NetworkPolicyRule{}, Status: store.Pending, Origin: store.FromFlag,
		Rationale: "The caller of a run asked for it.",
	}
	setFindings(proposal, d.network)
	return proposal, d.insert(proposal)
}

// approveFile approves a proposal by its id. A hide revokes what opens its path. What opens a path leaves
// its hide approved, and only overrides it, so that the path is hidden again after a revoke or an expiry.
func (d *decisionTx) approveFile(proposal *store.Proposal, expiresAtMs int64) error {
	if proposal.Access != apiconst.Hide {
		return d.approve(proposal, expiresAtMs)
	}
	if expiresAtMs > 0 {
		return errorf(WrongState, "proposal %s hides a path, so its end would widen access; approve it for good",
			shortID(proposal.ID))
	}
	if err := d.revokeOpposites(proposal); err != nil {
		return err
	}
	return d.approve(proposal, 0)
}

func (d *decisionTx) revokeOpposites(proposal *store.Proposal) error {
	for _, key := range opposites(proposal.Key) {
		others, err := d.tx.ProposalsWithKey(d.sandbox.ID, key)
		if err != nil {
			return err
		}
		for _, other := range others {
			if other.Status != store.Approved {
				continue
			}
			if d.seen[other.ID] {
				return invalid("%s cannot be both hidden and shared", quote(key.Path))
			}
			if err := d.reject(other, "replaced by proposal "+shortID(proposal.ID)); err != nil {
				return err
			}
		}
	}
	return nil
}

func fileGrant(key store.Key, expiresAtMs int64) *sandboxv1.FileGrant {
	return &sandboxv1.FileGrant{Kind: string(key.Kind), Path: key.Path, Access: key.Access, ExpiresAtMs: expiresAtMs}
}

// fileGrantsOf returns those of some grants that are for files and sockets, by path.
func fileGrantsOf(grants []store.Grant) []*sandboxv1.FileGrant {
	var files []*sandboxv1.FileGrant
	for _, grant := range grants {
		if grant.IsFile() {
			files = append(files, fileGrant(grant.Key, grant.ExpiresAtMs))
		}
	}
	slices.SortFunc(files, func(a, b *sandboxv1.FileGrant) int {
		return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Access, b.Access))
	})
	return files
}

// hasFilesOf reports whether two revisions would tell an agent the same about files.
func (p Parts) hasFilesOf(other Parts) bool {
	hash := func(files *sandboxv1.FileRules) string { return policy.Hash(&sandboxv1.SandboxPolicy{Files: files}) }
	equal := func(a, b *sandboxv1.FileGrant) bool { return proto.Equal(a, b) }
	return hash(p.BaseFiles) == hash(other.BaseFiles) && hash(p.UserFiles) == hash(other.UserFiles) &&
		slices.EqualFunc(p.FileGrants, other.FileGrants, equal)
}

// grantCovering describes a grant that gives what a key asks for, or returns "". A shared folder covers the
// writes below it, but shows no secret there. The base covers nothing, as its caller may not have confirmed it.
func (p Parts) grantCovering(key store.Key) string {
	if key == nestedKey && p.Whole.GetNested() {
		return ruletext.Capability(key.Access)
	}
	for _, grant := range p.FileGrants {
		if store.Kind(grant.Kind) != key.Kind || key.Access == apiconst.Hide {
			continue
		}
		isSame := grant.Path == key.Path && (grant.Access == key.Access || grant.Access == apiconst.Write)
		isBelow := key.Kind == store.File && key.Access == apiconst.Write && grant.Access == apiconst.Write &&
			strings.HasPrefix(key.Path, grant.Path) && strings.HasPrefix(key.Path[len(grant.Path):], "/")
		if isSame || isBelow {
			return ruletext.File(grant.Kind, grant.Access, grant.Path)
		}
	}
	return ""
}

// dropCoveredFiles deletes the pending proposals for files and capabilities that a grant now covers.
func (c *change) dropCoveredFiles(active *activePolicy) error {
	pending, err := c.tx.Proposals(c.sandbox.ID, store.Pending)
	if err != nil {
		return err
	}
	for _, proposal := range slices.Backward(pending) {
		grant := active.grantCovering(proposal.Key)
		if grant == "" {
			continue
		}
		if err := c.drop(proposal, store.EventCovered, ": the grant for "+grant+" allows it"); err != nil {
			return err
		}
	}
	return nil
}
