package cli

import (
	"cmp"
	"context"
	"fmt"
	"os/user"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) sandboxCommand() *cobra.Command {
	return parent(&cobra.Command{
		Use:   "sandbox",
		Short: "Manage sandboxes",
		Long: `A sandbox is a name with a base policy, proposals and history. It outlives its commands,
so what was approved for one run serves the next.`,
		Example: `  openshell sandbox list
  openshell sandbox delete myproject`,
	},
		a.sandboxCreateCommand(),
		a.sandboxListCommand(),
		a.sandboxGetCommand(),
		a.sandboxDeleteCommand(),
		a.sandboxAttachCommand(),
		a.sandboxCgroupCommand(),
		a.sandboxDetachCommand(),
	)
}

type sandboxJSON struct {
	ID             string `json:"id"`
	Name           string `json:"name"`
	Directory      string `json:"directory"`
	OwnerUID       uint32 `json:"owner_uid"`
	PolicyVersion  uint32 `json:"policy_version"`
	PendingChunks  uint32 `json:"pending_chunks"`
	ApprovedChunks uint32 `json:"approved_chunks"`
	CreatedAtMs    int64  `json:"created_at_ms"`
	LastUsedMs     int64  `json:"last_used_ms"`
}

func toSandboxJSON(sandbox *openshellv1.Sandbox) sandboxJSON {
	meta, status := sandbox.GetMetadata(), sandbox.GetStatus()
	return sandboxJSON{
		ID:             meta.GetId(),
		Name:           meta.GetName(),
		Directory:      status.GetDirectory(),
		OwnerUID:       status.GetOwnerUid(),
		PolicyVersion:  status.GetCurrentPolicyVersion(),
		PendingChunks:  status.GetPendingChunks(),
		ApprovedChunks: status.GetApprovedChunks(),
		CreatedAtMs:    meta.GetCreatedAtMs(),
		LastUsedMs:     status.GetLastUsedMs(),
	}
}

func (a *app) allSandboxes(ctx context.Context) ([]*openshellv1.Sandbox, error) {
	gateway, err := a.gateway()
	if err != nil {
		return nil, err
	}
	list, err := gateway.ListSandboxes(ctx, &openshellv1.ListSandboxesRequest{})
	return list.GetSandboxes(), err
}

func (a *app) sandboxListCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the sandboxes",
		Example: `  openshell sandbox list
  openshell sandbox list -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			all, err := a.allSandboxes(cmd.Context())
			sandboxes := listOf(all, toSandboxJSON)
			switch {
			case err != nil:
				return err
			case a.wantsJSON():
				return a.printJSON(struct {
					Sandboxes []sandboxJSON `json:"sandboxes"`
				}{sandboxes})
			case len(sandboxes) == 0:
				a.notice("%s", errNoSandbox)
				return nil
			}
			t, now := newTable("NAME", "VERSION", "PENDING", "APPROVED", "LAST USED", "DIRECTORY"), time.Now()
			for _, s := range sandboxes {
				t.add(s.Name, fmt.Sprint(s.PolicyVersion), fmt.Sprint(s.PendingChunks), fmt.Sprint(s.ApprovedChunks),
					present.Ago(s.LastUsedMs, now), s.Directory)
			}
			a.write(t.String())
			return nil
		},
	}
}

func (a *app) sandboxGetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get [NAME]",
		Short: "Show one sandbox",
		Example: `  openshell sandbox get
  openshell sandbox get myproject -o json`,
	}
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		response, err := sandbox.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: sandbox.name})
		if err != nil {
			return err
		}
		s, sockets := toSandboxJSON(response.GetSandbox()), response.GetSandbox().GetSpec().GetSockets()
		usage, err := a.measureCopy(ctx, s.ID, false)
		if err != nil {
			a.notice("warning: the private copy cannot be measured: %s", a.explain(err))
		}
		attached := a.attachmentsOf(ctx, s.Name)
		if a.wantsJSON() {
			return a.printJSON(struct {
				sandboxJSON
				Attachments    []attachmentJSON `json:"attachments"`
				PrivateCopy    *copyJSON        `json:"private_copy"`
				AllowedSockets []string         `json:"allowed_sockets"`
				SSHAgent       bool             `json:"ssh_agent"`
			}{s, attached, toCopyJSON(usage), orEmpty(sockets.GetPaths()), sockets.GetSshAgent()})
		}
		t := &table{}
		t.field("Name", s.Name)
		t.field("ID", s.ID)
		t.field("Directory", s.Directory)
		t.field("Owner", userName(s.OwnerUID))
		t.field("Policy version", fmt.Sprint(s.PolicyVersion))
		t.field("Pending proposals", fmt.Sprint(s.PendingChunks))
		t.field("Approved proposals", fmt.Sprint(s.ApprovedChunks))
		t.field("Host sockets", present.Sockets(sockets))
		t.field("Private copy", describeCopy(usage))
		for _, attachment := range attached {
			t.field("Attached", attachment.String())
		}
		t.field("Created", present.Timestamp(s.CreatedAtMs))
		t.field("Last used", present.Timestamp(s.LastUsedMs))
		a.write(t.String())
		return nil
	})
}

func userName(uid uint32) string {
	if account, err := user.LookupId(fmt.Sprint(uid)); err == nil {
		return account.Username
	}
	return fmt.Sprint("uid ", uid)
}

func (a *app) sandboxDeleteCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:     "delete NAME...",
		Aliases: []string{"rm"},
		Short:   "Delete sandboxes with their policies, proposals and history",
		Long: `Delete sandboxes with their policies, proposals and history, and end their running
commands. This cannot be undone, so NAME has no default.

Their private copies are discarded too, on every machine. If one on this machine holds
more than caches, it says what, and asks.`,
		Example:           "  openshell sandbox delete myproject",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: a.completeSandboxes,
		RunE: func(cmd *cobra.Command, names []string) error {
			deleted, err := a.deleteSandboxes(cmd, slices.Compact(slices.Sorted(slices.Values(names))), yes)
			if a.wantsJSON() && len(deleted) > 0 {
				printErr := a.printJSON(struct {
					Deleted []string `json:"deleted"`
				}{deleted})
				return cmp.Or(err, printErr)
			}
			for _, name := range deleted {
				a.result("deleted sandbox %q", name)
			}
			return err
		},
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "discard the private copies without asking")
	return cmd
}

// deleteSandboxes looks up every name first, so that one typo deletes nothing.
func (a *app) deleteSandboxes(cmd *cobra.Command, names []string, yes bool) (deleted []string, err error) {
	gateway, err := a.gateway()
	if err != nil {
		return nil, err
	}
	ids := make([]string, len(names))
	for i, name := range names {
		found, err := gateway.GetSandbox(cmd.Context(), &openshellv1.GetSandboxRequest{Name: name})
		if err != nil {
			return nil, a.whereToLook(cmd, target{gateway, name}, err)
		}
		ids[i] = found.GetSandbox().GetMetadata().GetId()
	}
	mustAsk := false
	for i, name := range names {
		losesFiles, err := a.tellOfCopy(cmd.Context(), target{gateway, name}, ids[i])
		if err != nil {
			a.complain(err)
		}
		mustAsk = mustAsk || losesFiles
	}
	if mustAsk && !yes {
		if err := a.confirmOrRefuse("Discard those files for good?", "nothing was deleted"); err != nil {
			return nil, err
		}
	}
	defer a.removeDeletedCopies(cmd.Context())
	for i, name := range names {
		if _, err := gateway.DeleteSandbox(cmd.Context(), &controlv1.DeleteSandboxRequest{Name: name}); err != nil {
			return names[:i], err
		}
	}
	return names, nil
}
