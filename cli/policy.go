package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const shortHashLength = 12

func (a *app) policyCommand() *cobra.Command {
	return parent(&cobra.Command{
		Use:     "policy",
		Aliases: []string{"pol"},
		Short:   "Show, set and test policies",
		Long: `A sandbox's active policy is its base policy plus its approved proposals. Each change
makes a new revision.`,
		Example: `  openshell policy export > policy.yaml
  openshell policy lint policy.yaml
  openshell policy set --policy policy.yaml`,
	},
		a.policyGetCommand(),
		a.policyListCommand(),
		a.policySetCommand(),
		a.policyUpdateCommand(),
		a.policyExportCommand(),
		a.policyDiffCommand(),
		a.policyRollbackCommand(),
		a.policyTrustCommand(),
		a.policyLintCommand(),
		a.policyCheckCommand(),
		a.policySchemaCommand(),
	)
}

type revisionJSON struct {
	Version     uint32 `json:"version"`
	Hash        string `json:"hash"`
	Status      string `json:"status"`
	LoadError   string `json:"load_error"`
	CreatedAtMs int64  `json:"created_at_ms"`
	LoadedAtMs  int64  `json:"loaded_at_ms"`
}

func toRevisionJSON(r *openshellv1.SandboxPolicyRevision) revisionJSON {
	return revisionJSON{
		r.GetVersion(), r.GetPolicyHash(), revisionStatus(r), r.GetLoadError(), r.GetCreatedAtMs(), r.GetLoadedAtMs(),
	}
}

func revisionStatus(r *openshellv1.SandboxPolicyRevision) string {
	return strings.ToLower(strings.TrimPrefix(r.GetStatus().String(), "POLICY_STATUS_"))
}

// revision returns one revision with its policy. Version 0 is the latest.
func (t target) revision(ctx context.Context, version uint32) (*openshellv1.GetSandboxPolicyStatusResponse, error) {
	return t.GetSandboxPolicyStatus(ctx, &openshellv1.GetSandboxPolicyStatusRequest{Name: t.name, Version: version})
}

func (a *app) policyGetCommand() *cobra.Command {
	var version uint32
	var full, base bool
	cmd := &cobra.Command{
		Use:   "get [NAME]",
		Short: "Show a revision of the policy",
		Example: `  openshell policy get
  openshell policy get myproject --rev 3 --full
  openshell policy get -o json`,
	}
	cmd.Flags().Uint32Var(&version, "rev", 0, "show revision `N` instead of the latest")
	cmd.Flags().BoolVar(&full, "full", false, "show the policy too, with the approved proposals")
	cmd.Flags().BoolVar(&base, "base", false, "show the policy too, without the approved proposals")
	cmd.MarkFlagsMutuallyExclusive("full", "base")
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		response, err := sandbox.revision(ctx, version)
		if err != nil {
			return err
		}
		revision := response.GetRevision()
		if a.wantsJSON() {
			result := struct {
				Sandbox string `json:"sandbox"`
				revisionJSON
				Policy     json.RawMessage `json:"policy"`
				BasePolicy json.RawMessage `json:"base_policy,omitempty"`
			}{
				Sandbox: sandbox.name, revisionJSON: toRevisionJSON(revision),
				Policy: policy.EncodeJSON(revision.GetPolicy()),
			}
			if base {
				result.BasePolicy = policy.EncodeJSON(response.GetBasePolicy())
			}
			return a.printJSON(result)
		}
		a.write(revisionFields(revision).String())
		if !full && !base {
			return nil
		}
		a.write("---\n")
		if base {
			return a.printYAML(response.GetBasePolicy())
		}
		return a.printYAML(revision.GetPolicy())
	})
}

func revisionFields(revision *openshellv1.SandboxPolicyRevision) *table {
	t := &table{}
	t.field("Version", fmt.Sprint(revision.GetVersion()))
	t.field("Hash", revision.GetPolicyHash())
	t.field("Status", revisionStatus(revision))
	t.field("Error", revision.GetLoadError())
	t.field("Rules", fmt.Sprint(len(revision.GetPolicy().GetNetworkPolicies())))
	if count := len(grantsIn(revision.GetPolicy().GetFiles())); count > 0 {
		t.field("Files", fmt.Sprint(count))
	}
	t.field("Created", present.Timestamp(revision.GetCreatedAtMs()))
	t.field("Loaded", present.Timestamp(revision.GetLoadedAtMs()))
	return t
}

func (a *app) policyListCommand() *cobra.Command {
	var limit uint32
	cmd := &cobra.Command{
		Use:     "list [NAME]",
		Aliases: []string{"ls"},
		Short:   "List the revisions of the policy, newest first",
		Example: `  openshell policy list
  openshell policy list myproject --limit 5`,
	}
	cmd.Flags().Uint32Var(&limit, "limit", 20, "list at most `N` revisions; 0 lists all")
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		list, err := sandbox.ListSandboxPolicies(ctx, &openshellv1.ListSandboxPoliciesRequest{Name: sandbox.name, Limit: limit})
		if err != nil {
			return err
		}
		revisions := list.GetRevisions()
		if a.wantsJSON() {
			return a.printJSON(struct {
				Sandbox   string         `json:"sandbox"`
				Revisions []revisionJSON `json:"revisions"`
			}{sandbox.name, listOf(revisions, toRevisionJSON)})
		}
		t := newTable("VERSION", "HASH", "STATUS", "CREATED")
		for _, r := range revisions {
			t.add(fmt.Sprint(r.GetVersion()), prefix(r.GetPolicyHash(), shortHashLength), revisionStatus(r),
				present.Timestamp(r.GetCreatedAtMs()))
			if r.GetLoadError() != "" {
				t.remark("! " + r.GetLoadError())
			}
		}
		a.write(t.String())
		return nil
	})
}

func (a *app) policySchemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the JSON Schema of policy files, for editors",
		Example: `  openshell policy schema > policy.schema.json
  # then start a policy file with:  # yaml-language-server: $schema=policy.schema.json`,
		Args: cobra.NoArgs,
		Run:  func(*cobra.Command, []string) { a.write(policy.Schema()) },
	}
}
