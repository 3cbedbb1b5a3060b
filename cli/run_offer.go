package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	projectPolicyName = "openshell.yaml"
	// maxOfferBytes is the most that is shown. A person cannot have read what is longer, so it is not offered.
	maxOfferBytes = 24 << 10
)

// offerProjectPolicy asks whether the project's policy file is to be the base, unless the user has answered for these
// very bytes. A yes stores them, so a later change of the file allows nothing until the next yes.
func (r *runner) offerProjectPolicy(ctx context.Context, o opening, opened *controlv1.OpenSandboxResponse) error {
	if r.locked || len(r.policies) > 0 || opened.GetAsAgent() {
		return nil
	}
	file, err := readProjectPolicy(filepath.Join(o.GetPlace().GetDirectory(), projectPolicyName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		r.inform("%s is not used: %v", file.name, err)
		return nil
	}
	offer := &controlv1.Offer{Name: projectPolicyName, Digest: hex.EncodeToString(file.GetSha256())}
	isAnswer := func(past *controlv1.Offer) bool {
		return past.GetName() == offer.Name && past.GetDigest() == offer.Digest
	}
	if slices.ContainsFunc(opened.GetOffers(), isAnswer) {
		return nil
	}
	parsed, _, err := policy.Parse(file.name, file.data, r.network())
	base := opened.GetSandbox().GetSpec().GetPolicy()
	switch {
	case err != nil:
		r.inform("%s is not used, as it has mistakes; see them with: %s", file.name, r.commandLine("policy", "lint", file.name))
		return nil //nolint:nilerr // a file that nobody asked for must not stop the run
	case policy.Hash(parsed) == policy.Hash(base):
		return nil
	case !r.hasKeyboard():
		r.inform("%s is not in use as it is now; a run on a terminal offers it, or give --policy", file.name)
		return nil
	}
	return r.askAboutProjectPolicy(ctx, o, opened, projectPolicy{file, parsed, offer})
}

// A projectPolicy is a project's policy file that is valid, and has not been answered for.
type projectPolicy struct {
	file   policyFile
	parsed *sandboxv1.SandboxPolicy
	offer  *controlv1.Offer
}

// readProjectPolicy follows no link and waits for no FIFO, since a run or a checkout may have left anything there.
func readProjectPolicy(path string) (policyFile, error) {
	file := policyFile{PolicyFile: &agentv1.PolicyFile{Path: []byte(path)}, name: path}
	opened, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ELOOP) {
		return file, errors.New("it is a symbolic link")
	} else if err != nil {
		return file, err
	}
	defer opened.Close()
	if info, err := opened.Stat(); err != nil || !info.Mode().IsRegular() {
		return file, errors.New("it is not a regular file")
	}
	file.data, err = io.ReadAll(io.LimitReader(opened, policy.MaxBytes+1))
	digest := sha256.Sum256(file.data)
	file.Sha256 = digest[:]
	return file, err
}

// askAboutProjectPolicy stores the answer, and brings opened up to date.
func (r *runner) askAboutProjectPolicy(ctx context.Context, o opening, opened *controlv1.OpenSandboxResponse, p projectPolicy) error {
	verdict, err := r.checkPolicyFile(ctx, p.file)
	if err != nil {
		return fmt.Errorf("find out whether a run has changed %s: %w", p.file.name, err)
	}
	review := r.newTrustReview(p.file, p.parsed, cmp.Or(verdict, &agentv1.CheckPolicyFileResponse{}))
	lines := describeOffer(p.parsed, review, r.network())
	if len(strings.Join(lines, "\n")) > maxOfferBytes {
		r.inform("%s allows too much to show here; read it, and then give --policy", p.file.name)
		return nil
	}
	r.notice("this project's %s allows:", projectPolicyName)
	for _, line := range lines {
		fmt.Fprintln(r.stderr, "  "+text.Printable(line))
	}
	if len(review.ChangedByRun) > 0 {
		r.notice("warning: a run has made or changed this file, so the command may have chosen what it allows")
	}
	sandbox := opened.GetSandbox().GetMetadata().GetName()
	if base := opened.GetSandbox().GetSpec().GetPolicy(); policy.Hash(base) != policy.Hash(&sandboxv1.SandboxPolicy{Version: 1}) {
		r.notice("it would replace the base policy that sandbox %q has; approvals stay", sandbox)
	}
	if err := unix.IoctlSetInt(int(r.stdin.Fd()), unix.TCFLSH, unix.TCIFLUSH); err != nil {
		return fmt.Errorf("drop what was typed before the question: %w", err)
	}
	answer := &controlv1.OpenSandboxRequest{Name: sandbox, Place: o.GetPlace(), Answered: p.offer}
	if r.confirm("Use it?") {
		if err := r.acceptPolicy(ctx, p.file, review); err != nil {
			return err
		}
		answer.Policy = p.parsed
	} else {
		r.inform("it is not offered again until it changes; to use it after all, give --policy %s", p.file.name)
	}
	again, err := r.open(ctx, opening{OpenSandboxRequest: answer})
	if err == nil {
		opened.Sandbox = again.GetSandbox()
	}
	return err
}

// describeOffer lists all that a policy allows. What reaches furthest comes last, where no long list can push it off the screen.
func describeOffer(p *sandboxv1.SandboxPolicy, review trustReview, network policy.Network) (lines []string) {
	add := func(label string, items ...string) {
		for _, item := range items {
			lines = append(lines, fmt.Sprintf("%-8s %s", label, item))
		}
	}
	var warnings []string
	for _, key := range slices.Sorted(maps.Keys(p.GetNetworkPolicies())) {
		rule := p.GetNetworkPolicies()[key]
		for _, endpoint := range rule.GetEndpoints() {
			one := &sandboxv1.NetworkPolicyRule{Endpoints: []*sandboxv1.NetworkEndpoint{endpoint}, Binaries: rule.GetBinaries()}
			line := ruletext.Summary(one)
			if addresses := endpoint.GetAllowedIps(); len(addresses) > 0 {
				line += " at " + strings.Join(addresses, ", ")
			}
			add("network", line+ruletext.Inspection(one))
			for _, finding := range policy.Findings(one, network) {
				warnings = append(warnings, strings.Join(ruletext.Endpoints(one), ", ")+": "+finding.Text)
			}
		}
	}
	add("!", warnings...)
	add("read", review.Read...)
	add("write", review.Write...)
	add("socket", review.Sockets...)
	if process := p.GetProcess(); process.GetRunAsUser()+process.GetRunAsGroup() != "" {
		add("user", strings.TrimSuffix(process.GetRunAsUser()+":"+process.GetRunAsGroup(), ":"))
	}
	if p.GetNested() {
		add("nested", "inner sandboxes, which open more of the kernel")
	}
	if len(lines) == 0 {
		return []string{"no host and no path"}
	}
	return lines
}
