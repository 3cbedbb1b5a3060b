package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/user"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func (a *app) policyTrustCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "trust FILE",
		Short: "Review a policy file, and accept it",
		Long: `Show what a run has changed in a policy file, and what the file opens, and then accept it.

A file that a run has changed is not put in force until it is accepted. Nor does a policy
open a secret, a socket or a path outside the project until you have confirmed that, or
have your keys put anywhere but in headers. These are confirmed for you, in the project that you are in.`,
		Example: `  openshell policy trust policy.yaml
  openshell policy trust policy.yaml --yes   # in a script`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completePolicyFiles,
		RunE:              func(cmd *cobra.Command, args []string) error { return a.trustPolicy(cmd.Context(), args[0], yes) },
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "accept it without asking")
	return cmd
}

// A trustReview is what a person sees before accepting a policy file.
type trustReview struct {
	File string `json:"file"`
	// ChangedByRun has the file, or links on the way to it.
	ChangedByRun []string `json:"changed_by_run"`
	// Difference is empty if no run has changed the file. It has each line as added if the earlier text is not known.
	Difference string   `json:"difference"`
	Project    string   `json:"project"`
	Network    []string `json:"network"`
	Read       []string `json:"read"`
	Write      []string `json:"write"`
	Sockets    []string `json:"sockets"`
	// Rewrites say where it wants secrets put, outside headers.
	Rewrites []string `json:"credential_rewrites"`
	Accepted bool     `json:"accepted"`

	knowsEarlier bool
}

func (a *app) trustPolicy(ctx context.Context, path string, yes bool) error {
	file, err := a.readPolicy(path)
	if err != nil {
		return fmt.Errorf("read the policy: %w", err)
	}
	parsed, warnings, err := policy.Parse(path, file.data, a.network())
	if err != nil {
		return err
	}
	daemon, err := a.agent()
	if err != nil {
		return err
	}
	verdict, err := daemon.CheckPolicyFile(ctx, &agentv1.CheckPolicyFileRequest{File: file.PolicyFile})
	if err != nil {
		return fmt.Errorf("check %s: %w", path, err)
	}
	for _, warning := range warnings {
		a.notice("%s", warning)
	}
	review := a.newTrustReview(file, parsed, verdict)
	if !a.wantsJSON() {
		a.printTrustReview(review)
	}
	switch {
	case yes:
	case !a.canAsk() || a.wantsJSON():
		err = fmt.Errorf("nothing is accepted, as there is nobody to ask; to accept it, use: %s", a.commandLine("policy", "trust", path, "--yes"))
	case !a.confirm("Accept " + path + "?"):
		err = errors.New("nothing is accepted")
	}
	if err == nil {
		err = a.acceptPolicy(ctx, file, review)
	}
	review.Accepted = err == nil
	if a.wantsJSON() {
		return errors.Join(a.printJSON(review), err)
	}
	if err == nil {
		a.result("accepted %s", path)
	}
	return err
}

func (a *app) acceptPolicy(ctx context.Context, file policyFile, review trustReview) error {
	request := &agentv1.TrustPolicyFileRequest{
		File: file.PolicyFile, Project: []byte(review.Project), Rewrites: review.Rewrites,
		Confirmed: &sandboxv1.FileRules{Read: review.Read, Write: review.Write, Sockets: review.Sockets},
	}
	uid, err := callerUID()
	if err != nil {
		return err
	}
	if int(uid) != os.Getuid() {
		request.SudoUid = &uid
	}
	daemon, err := a.agent()
	if err != nil {
		return err
	}
	if _, err := daemon.TrustPolicyFile(ctx, request); err != nil {
		return fmt.Errorf("accept %s: %w", file.name, err)
	}
	return nil
}

func (a *app) newTrustReview(file policyFile, parsed *sandboxv1.SandboxPolicy, verdict *agentv1.CheckPolicyFileResponse) trustReview {
	at := trustAnchors()
	review := trustReview{
		File: string(file.GetPath()), Project: at.project, knowsEarlier: verdict.EarlierText != nil,
		ChangedByRun: listOf(verdict.GetChanged(), func(path []byte) string { return string(path) }),
		Network:      describeNetwork(parsed), Rewrites: rewritesIn(parsed),
	}
	if len(review.ChangedByRun) > 0 {
		review.Difference = diffLines(wholeLines(verdict.GetEarlierText()), wholeLines(file.data))
	}
	files, listed := parsed.GetFiles(), parsed.GetFilesystem()
	review.Read = a.realPaths(at, slices.Concat(files.GetRead(), listed.GetReadOnly()))
	review.Write = a.realPaths(at, slices.Concat(files.GetWrite(), listed.GetReadWrite()))
	review.Sockets = a.realPaths(at, files.GetSockets())
	return review
}

// trustAnchors returns those of the caller's runs. Under sudo, they run as the user who called it.
func trustAnchors() anchors {
	at := callerAnchors()
	if account, err := user.LookupId(sudoUser()); err == nil {
		directory, _ := os.Getwd() // without one there is no project
		at = anchors{realPath(account.HomeDir), project.Find(directory, at.home, account.HomeDir).Root}
	}
	return at
}

// realPaths returns where a policy's paths lead now, which is what gets confirmed.
func (a *app) realPaths(at anchors, written []string) []string {
	paths := []string{}
	for _, entry := range written {
		path := at.resolve(entry)
		if path == "" {
			a.notice("%s is left out, because there is no project or no home folder here", entry)
			continue
		}
		real, err := confine.RealPath(path, func(folder string) bool { return project.Holds(at.project, folder) })
		if err == nil && !utf8.ValidString(real) {
			err = errors.New("its path is not UTF-8")
		}
		if err != nil {
			a.notice("%s is left out: %v", entry, err)
			continue
		}
		paths = append(paths, real)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// describeNetwork returns a line for each endpoint of each rule.
func describeNetwork(p *sandboxv1.SandboxPolicy) []string {
	lines := []string{}
	for _, key := range slices.Sorted(maps.Keys(p.GetNetworkPolicies())) {
		rule := p.GetNetworkPolicies()[key]
		programs := listOf(rule.GetBinaries(), (*sandboxv1.NetworkBinary).GetPath)
		for _, endpoint := range rule.GetEndpoints() {
			lines = append(lines, strings.Join(destinationsOf(endpoint), ", ")+" for "+text.Abridged(programs))
		}
	}
	return lines
}

func rewritesIn(p *sandboxv1.SandboxPolicy) []string {
	places := []string{}
	for _, rule := range p.GetNetworkPolicies() {
		for _, endpoint := range rule.GetEndpoints() {
			for _, rewrite := range credential.RewritesOf(endpoint) {
				places = append(places, rewrite.Text)
			}
		}
	}
	slices.Sort(places)
	return slices.Compact(places)
}

func wholeLines(data []byte) string {
	if len(data) == 0 {
		return ""
	}
	return strings.TrimSuffix(string(data), "\n") + "\n"
}

func (a *app) printTrustReview(review trustReview) {
	switch {
	case len(review.ChangedByRun) == 0:
		a.result("no run has changed %s", review.File)
	case review.knowsEarlier:
		a.result("a run has changed %s:", strings.Join(review.ChangedByRun, ", "))
	default:
		a.result("a run has changed or made %s; what was there before is not known:", strings.Join(review.ChangedByRun, ", "))
	}
	for line := range strings.Lines(review.Difference) {
		a.result("%s", strings.TrimSuffix(line, "\n"))
	}
	if len(review.Network)+len(review.Read)+len(review.Write)+len(review.Sockets) == 0 {
		a.result("it opens no host and no path")
		return
	}
	a.result("it opens:")
	for _, kind := range []struct {
		name  string
		items []string
	}{{"network", review.Network}, {"read", review.Read}, {"write", review.Write}, {"socket", review.Sockets}, {"secrets", review.Rewrites}} {
		for _, item := range kind.items {
			a.result("  %-8s %s", kind.name, item)
		}
	}
}
